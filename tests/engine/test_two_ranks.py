import json

import pytest

from ..support import launch_two_ranks
from . import two_ranks

pytestmark = pytest.mark.slow


def test_two_half_batches_end_where_the_whole_batch_does(tmp_path):
    launch_two_ranks(tmp_path, two_ranks.__file__)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    whole = pytest.approx(two_ranks.train(two_ranks.BATCHES, fused=False), abs=1e-5)
    assert first == second
    assert list(first.values()) == [whole] * 4
