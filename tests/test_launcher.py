"""Paddle's real launcher, on two nodes. Each rank is a new interpreter, with a hash seed of its own."""

import json
from itertools import chain

import pytest

from . import launched
from .support import launch_two_nodes

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    launch_two_nodes(folder, launched.__file__)
    return [json.loads((folder / "out" / f"{rank}.json").read_text()) for rank in range(2)]


def test_shards_are_disjoint_and_complete_despite_different_seeds_and_a_peek(ranks):
    for first, second in zip(*(rank["epochs"] + [rank["early"]] for rank in ranks)):
        assert sorted(chain(*first, *second)) == list(range(14))


def test_each_epoch_has_another_order(ranks):
    assert len(set(map(str, ranks[0]["epochs"]))) == 3


def test_an_odd_count_is_padded_to_equal_batches(ranks):
    assert [list(map(len, rank["odd"])) for rank in ranks] == [[2, 1], [2, 1]]
    assert set(chain(*ranks[0]["odd"], *ranks[1]["odd"])) == set(range(5))


def test_evaluation_is_not_sharded(ranks):
    assert ranks[0]["eval"] == ranks[1]["eval"] == [[0, 1], [2, 3], [4]]


def test_ranks_end_with_the_weights_of_one_process_on_whole_batches(ranks):
    whole = [first + second for first, second in zip(*(chain(*rank["epochs"]) for rank in ranks))]
    with pytest.warns(UserWarning, match="'layers' is in no parameter's name"):
        expected = launched.train(launched.new_model(), whole)
    assert ranks[0]["weights"] == ranks[1]["weights"] == pytest.approx(expected, rel=1e-4)


def test_sharded_evaluation_gives_every_rank_each_result_once(ranks):
    assert ranks[0]["gathered"] == ranks[1]["gathered"] == [list(range(0, 10 * count, 10)) for count in (1, 5, 9)]


def test_columns_are_gathered_by_their_keys(ranks):
    assert ranks[0]["columns"] == ranks[1]["columns"] == {"a": ["a0", "a1"], "b": ["b0", "b1"]}


def test_all_ranks_find_the_same_rate(ranks):
    assert ranks[0]["range_test"] == ranks[1]["range_test"]
    assert 1e-3 < ranks[0]["range_test"][1] < 0.3


def test_if_one_rank_fails_all_raise_and_none_changes(ranks):
    expected = [["ValueError", 7], ["FileNotFoundError", 7], ["ValueError", 7]]
    assert ranks[0]["failures"] == ranks[1]["failures"] == expected


def test_ranks_that_share_a_model_under_fleet_read_the_same_data(ranks):
    assert ranks[0]["tensor_parallel"] == ranks[1]["tensor_parallel"] == [[0, 1], [2, 3]]
