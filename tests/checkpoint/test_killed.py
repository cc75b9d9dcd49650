import json
import sys
from itertools import islice

import pytest

from ..support import launch_two_ranks, run
from . import killed_saves, runs, signalled_wait

pytestmark = pytest.mark.slow


def on_one_rank(folder, script, stage):
    run(sys.executable, script, stage, cwd=folder)


def killed_and_resumed(folder, launch, ranks):
    with pytest.raises(AssertionError):
        launch(folder, runs.__file__, "doomed")
    launch(folder, runs.__file__, "resumed")
    read = [
        json.loads((folder / f"{stage}-{rank}.json").read_text()) for stage in ("whole", "resumed") for rank in ranks
    ]
    return read[: len(ranks)], read[len(ranks) :]


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("killed")
    return folder, *killed_and_resumed(folder, launch_two_ranks, [0, 1])


def test_one_rank_ends_as_if_it_was_never_killed(tmp_path):
    (whole,), (resumed,) = killed_and_resumed(tmp_path, on_one_rank, [0])
    assert resumed["AdamW"] == whole["AdamW"] != whole["LARS"] == resumed["LARS"]


@pytest.mark.parametrize("name", ["AdamW", "LARS"])
def test_two_ranks_end_as_if_they_were_never_killed(two_ranks, name):
    _, whole, resumed = two_ranks
    assert resumed[0][name] == whole[0][name] != whole[1][name] == resumed[1][name]


def test_one_rank_finishes_the_epoch_and_the_schedule_of_two(two_ranks):
    folder, whole, _ = two_ranks
    alone = runs.Run()
    with pytest.warns(UserWarning, match=r"epoch 1\.5 continues at step 12|changes the learning rate"):
        alone.load(folder / "AdamW")
    assert alone.scheduler.last_epoch == 12
    list(islice(alone.updates(), 4))
    assert sorted(alone.seen + [sample for rank in whole for sample in rank["AdamW seen"][12:]]) == list(range(23))


def test_a_kill_while_saving_leaves_a_checkpoint_and_no_litter(tmp_path):
    kills, interrupted, files = map(int, run(sys.executable, killed_saves.__file__, tmp_path / "run", 100).split())
    assert (kills, files) == (100, 2)
    assert interrupted > 0


def test_signals_do_not_break_the_wait_for_other_ranks(tmp_path):
    launch_two_ranks(tmp_path, signalled_wait.__file__)
    assert all(int((tmp_path / f"signals-{rank}").read_text()) > 1 for rank in (0, 1))
