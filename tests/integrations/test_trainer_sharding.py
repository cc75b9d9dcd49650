"""The real trainer on two ranks that divide the optimizer."""

import warnings

import paddle
import pytest

from .trainers import IS_FORMERS, IS_NLP_2, SECTIONS, arguments, assert_same, halves, llama, only_formers, trained

pytestmark = [pytest.mark.nlp, pytest.mark.trainers]
SHARDING = {"sharding": "stage1"} | (
    {"sharding_parallel_size": 2, "split_param": False} if IS_FORMERS else {"sharding_parallel_degree": 2}
)
CLIPS = {
    "none": None,
    "global_norm": {"name": "ClipGradByGlobalNorm", "value": 0.01},
    "value": {"name": "ClipGradByValue", "value": 0.001},
}
RESUMED = [("mixed", "plain"), ("SGD", "unified_checkpoint")]
RESUMED += [] if IS_NLP_2 else [("AdamW", "unified_checkpoint"), ("mixed", "unified_checkpoint")]
REFUSED = ["flex_checkpoint", "sharding_io"]
# PaddleFormers logs the gradients' norm only under these. At the level O1, the weights stay in float32.
MASTER_GRADIENTS = {"bf16": True, "amp_master_grad": True}


def clipped(clip):
    """SGD, unlike AdamW, shows the size of the gradient."""
    return SECTIONS["SGD"] | {"grad_clip": CLIPS[clip]}


def train_sharded(_):
    found = {clip: trained(llama, arguments("out", save_strategy="no", **SHARDING), clipped(clip)) for clip in CLIPS}
    for name, checkpoint_format in RESUMED:
        folder = f"{name}_{checkpoint_format}"
        whole = trained(llama, arguments(folder, checkpoint_format, **SHARDING), SECTIONS[name])
        paddle.distributed.barrier()
        args = arguments("out", checkpoint_format, save_strategy="no", **SHARDING)
        found[name, checkpoint_format] = whole, trained(llama, args, SECTIONS[name], f"{folder}/checkpoint-3")
    if IS_NLP_2:
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", ".*cannot resume a section")
            trained(llama, arguments("out", "unified_checkpoint", **SHARDING), SECTIONS["AdamW"])
        found["warnings"] = [str(warning.message) for warning in caught]
    if IS_FORMERS:
        for clip in CLIPS:
            args = arguments("out", save_strategy="no", **SHARDING, **MASTER_GRADIENTS)
            found[clip, "master gradients"] = trained(lambda: halves("float32"), args, clipped(clip))
        for checkpoint_format in REFUSED:
            try:
                trained(llama, arguments("out", checkpoint_format, save_steps=100, **SHARDING), SECTIONS["LARS"])
            except ValueError as error:
                found[checkpoint_format] = str(error)
    return found


@pytest.fixture(scope="module")
def ranks(on_two_ranks):
    return on_two_ranks(train_sharded)


@pytest.mark.parametrize("clip", CLIPS)
def test_the_sections_clip_gives_the_weights_of_one_process(ranks, tmp_path, clip):
    expected = trained(llama, arguments(tmp_path, save_strategy="no"), clipped(clip))
    for rank in ranks:
        assert_same(rank[clip], expected, atol=1e-7)


@pytest.mark.parametrize("case", RESUMED, ids="-".join)
def test_a_resumed_run_ends_where_the_whole_one_does(ranks, case):
    for rank in ranks:
        assert_same(*rank[case])


@only_formers
@pytest.mark.parametrize("name", REFUSED)
def test_a_format_that_cannot_hold_the_state_is_refused_before_any_save(ranks, name):
    assert all(f"{name} holds only the state of one AdamW" in rank[name] for rank in ranks)


@only_formers
@pytest.mark.parametrize("clip", CLIPS)
def test_a_clip_of_master_gradients_gives_the_weights_of_one_process(ranks, tmp_path, clip):
    expected = trained(lambda: halves("float32"), arguments(tmp_path, save_strategy="no"), clipped(clip))
    for rank in ranks:
        assert_same(rank[clip, "master gradients"], expected, atol=1e-6)


@pytest.mark.skipif(not IS_NLP_2, reason="needs PaddleNLP 2")
def test_a_checkpoint_that_will_not_load_is_reported_at_the_start(ranks):
    assert any("cannot resume a section with a frozen group" in text for text in ranks[0]["warnings"])
