"""The real trainer on two ranks that divide the optimizer."""

import os
import pickle

import pytest

from ..support import ROOT, launch_two_ranks
from . import trainer_ranks
from .trainers import IS_NLP_2, arguments, assert_same, halves, llama, only_formers, trained

pytestmark = [pytest.mark.nlp, pytest.mark.trainers]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        launch_two_ranks(folder, trainer_ranks.__file__)
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(2)]


@pytest.mark.parametrize("clip", trainer_ranks.CLIPS)
def test_the_sections_clip_gives_the_weights_of_one_process(ranks, tmp_path, clip):
    expected = trained(llama, arguments(tmp_path, save_strategy="no"), trainer_ranks.clipped(clip))
    for rank in ranks:
        assert_same(rank[clip], expected, atol=1e-7)


@pytest.mark.parametrize("case", trainer_ranks.RESUMED, ids="-".join)
def test_a_resumed_run_ends_where_the_whole_one_does(ranks, case):
    for rank in ranks:
        assert_same(*rank[case])


@only_formers
@pytest.mark.parametrize("name", trainer_ranks.REFUSED)
def test_a_format_that_cannot_hold_the_state_is_refused_before_any_save(ranks, name):
    assert all(f"{name} holds only the state of one AdamW" in rank[name] for rank in ranks)


@only_formers
@pytest.mark.parametrize("clip", trainer_ranks.CLIPS)
def test_a_clip_of_master_gradients_gives_the_weights_of_one_process(ranks, tmp_path, clip):
    expected = trained(lambda: halves("float32"), arguments(tmp_path, save_strategy="no"), trainer_ranks.clipped(clip))
    for rank in ranks:
        assert_same(rank[clip, "master gradients"], expected, atol=1e-6)


@pytest.mark.skipif(not IS_NLP_2, reason="needs PaddleNLP 2")
def test_a_checkpoint_that_will_not_load_is_reported_at_the_start(ranks):
    assert any("cannot resume a section with a frozen group" in text for text in ranks[0]["warnings"])
