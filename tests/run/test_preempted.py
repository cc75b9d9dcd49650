import json
import sys

import pytest

from ..support import run_isolated
from . import preempted

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("kind", ["list", pytest.param("stream", marks=pytest.mark.nlp)])
def test_a_run_that_is_killed_again_and_again_ends_with_the_same_bits(tmp_path, kind, ranks):
    report = json.loads(run_isolated(tmp_path, sys.executable, preempted.__file__, kind, ranks).splitlines()[-1])
    assert report["cut"] == report["whole"]
    assert report["whole"][0][1] < preempted.PLATEAU["learning_rate"]
    # Only a signal that came after the loop can have ended it in another way.
    stopped = [(way, codes) for way, codes in report["ends"][:-2] if way != "no signal"]
    assert len({way for way, _ in stopped}) == 3
    assert all(codes == [-9 if "SIGKILL" in way else 143] * ranks for way, codes in stopped)
    assert "best" in report["folders"] and len(report["folders"]) <= 4
