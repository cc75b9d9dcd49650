import json
import re
from pathlib import Path

import paddle
import pytest

from paddle_lr import create_dataloader, load_checkpoint

from ..support import launch_two_ranks
from .small import CursorStream, config, on_whole_windows, token_rows

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    launch_two_ranks(path := tmp_path_factory.mktemp("ranks"), Path(__file__).with_name("two_ranks.py"))
    return path


@pytest.fixture(scope="module")
def results(folder):
    """For each name, the results of the two ranks."""
    first, second = (json.loads((folder / f"{rank}.json").read_text()) for rank in range(2))
    return {name: [first[name], second[name]] for name in first}


def test_unequal_token_counts_end_where_the_whole_batch_does_with_one_all_reduce_an_update(results):
    first, second = results["tokens"]
    assert first == second and (first["all_reduces"], first["updates"], first["syncs"]) == (4, 4, True)
    assert first["weights"] == pytest.approx(on_whole_windows(config(), token_rows(), 8, 2), rel=1e-5)


def test_one_ranks_nan_unused_weight_and_stop_hold_for_both(results):
    assert results["troubles"] == [[3, -1, -1, -3, 0.5, True]] * 2


def test_streams_of_their_own_end_with_the_shortest(results):
    first, second = results["own_streams"]
    assert first == second and first[0] == 3


def test_what_would_let_the_ranks_drift_apart_is_refused_on_both(results):
    causes = [
        "DataParallel",
        "seed: rank 0 has 42, and rank 1 has 43",
        "rank 0 has 6, and rank 1 has 7",
        "learning_rate",
        "accumulate",
    ]
    for messages in results["refusals"]:
        assert len(messages) == len(causes) and all(map(re.search, causes, messages))


def test_a_save_warns_of_that_and_keeps_each_ranks_state(results):
    for rank, own in enumerate(results["saved"]):
        assert own["own"] == 10 + rank
        assert len(own["warnings"]) == 2 and all(map(re.search, ("learning rates", "loader's seed"), own["warnings"]))


def test_a_slow_save_does_not_time_out_the_other_rank(results):
    assert results["slow"] == [True, True]


def test_a_stream_is_split_and_goes_on_under_another_rank_count_or_is_refused(results, folder):
    (first, first_rest), (second, second_rest) = results["stream"]
    assert len(first_rest) == len(second_rest) == 3
    assert sorted([*first, *second, *(sample for batch in first_rest + second_rest for sample in batch)]) == list(
        range(23)
    )
    model, loader = paddle.nn.Linear(1, 1), create_dataloader(CursorStream(list(range(23))), "train", 4, seed=0)
    load_checkpoint(folder / "stream", model=model, optimizer=None, loader=loader)
    assert [sample for batch in loader for sample in batch.tolist()] == list(range(12, 23))
    with pytest.raises(ValueError, match="2 streams, and now there are 1"):
        load_checkpoint(folder / "unsharded", model=model, optimizer=None, loader=loader)
