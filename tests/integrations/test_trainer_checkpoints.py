"""A resumed trainer ends with the weights of an unbroken one, in each of its formats."""

from functools import partial

import paddle
import pytest

from .trainers import (
    ADAMW,
    FORMATS,
    IS_FORMERS,
    SECTIONS,
    STOCK,
    STOCK_SECTION,
    arguments,
    assert_same,
    halves,
    llama,
    lora,
    only_formers,
    trained,
)

pytestmark = [pytest.mark.nlp, pytest.mark.trainers]


@pytest.fixture(scope="module", autouse=True)
def fleet():
    if IS_FORMERS:  # It needs this to load a flex checkpoint.
        paddle.distributed.fleet.init(is_collective=True)


@pytest.fixture(params=FORMATS)
def checkpoint_format(request):
    return request.param


def check_resume(folder, make_model, section, checkpoint_format, **changes):
    whole = trained(make_model, arguments(folder / "whole", checkpoint_format, **changes), section)
    args = arguments(folder / "resumed", checkpoint_format, save_strategy="no", **changes)
    assert_same(trained(make_model, args, section, folder / "whole/checkpoint-3"), whole)
    return whole


@pytest.mark.parametrize("name", SECTIONS)
def test_full_tuning(tmp_path, checkpoint_format, name):
    check_resume(tmp_path, llama, SECTIONS[name], checkpoint_format)


@pytest.mark.parametrize("name", ["AdamW", "mixed"])
def test_lora(tmp_path, checkpoint_format, name):
    check_resume(tmp_path, lora, SECTIONS[name], checkpoint_format)


def test_tied_weights(tmp_path, checkpoint_format):
    check_resume(tmp_path, lambda: llama(tie_word_embeddings=True), SECTIONS["mixed"], checkpoint_format)


@pytest.mark.parametrize("master_gradients", [False, True])
def test_master_weights(tmp_path, checkpoint_format, master_gradients):
    changes = {"bf16": True, "fp16_opt_level": "O2", "amp_master_grad": master_gradients}
    whole = check_resume(tmp_path, halves, SECTIONS["LARS"], checkpoint_format, **changes)
    without_masters = trained(
        halves, arguments(tmp_path, save_strategy="no"), SECTIONS["LARS"] | {"multi_precision": False}
    )
    assert (whole["q_proj.weight"] != without_masters["q_proj.weight"]).any()


def test_a_section_continues_the_stock_trainers_checkpoint(tmp_path, checkpoint_format):
    whole = trained(llama, arguments(tmp_path, checkpoint_format, **STOCK))
    args = arguments(tmp_path, checkpoint_format, save_strategy="no")
    assert_same(trained(llama, args, STOCK_SECTION, tmp_path / "checkpoint-3"), whole, atol=1e-7)


@only_formers
@pytest.mark.parametrize(
    ("saved", "resumed", "message"),
    [
        ("LARS", "AdamW", "another optimizer than AdamW"),
        ("AdamW", "LARS", "but this optimizer keeps"),
        ("AdamW", "RMSProp", "but RMSProp keeps"),
    ],
)
def test_a_flex_checkpoint_of_another_optimizer_is_refused(tmp_path, saved, resumed, message):
    trained(llama, arguments(tmp_path, "flex_checkpoint", max_steps=3), ADAMW | {"name": saved})
    with pytest.warns(UserWarning, match=f"name: {saved} -> {resumed}"), pytest.raises(ValueError, match=message):
        trained(llama, arguments(tmp_path, "flex_checkpoint"), ADAMW | {"name": resumed}, tmp_path / "checkpoint-3")


def test_a_new_run_may_take_only_the_weights(tmp_path, checkpoint_format):
    first = trained(llama, arguments(tmp_path, checkpoint_format, max_steps=3), SECTIONS["AdamW"])

    def from_first():
        (model := llama()).set_state_dict(first)
        return model

    args = arguments(tmp_path, checkpoint_format, save_strategy="no", ignore_load_lr_and_optim=True)
    expected = trained(from_first, args, SECTIONS["LARS"])
    assert_same(trained(llama, args, SECTIONS["LARS"], tmp_path / "checkpoint-3"), expected)


@pytest.mark.parametrize("make_model", [llama, halves])
def test_a_resume_across_a_thaw(tmp_path, checkpoint_format, make_model):
    section = {"groups": {"keys": {"params": "*k_proj*", "frozen": "4 steps"}}}
    check_resume(tmp_path, make_model, section, checkpoint_format, **STOCK)


@pytest.mark.parametrize("make_model", [llama, halves])
def test_a_group_that_was_frozen_trains_on_and_the_change_is_told(tmp_path, checkpoint_format, make_model):
    def section(frozen):
        return {"groups": {"keys": {"params": "*k_proj*", "frozen": frozen}}}

    args = partial(arguments, tmp_path, checkpoint_format, **STOCK)
    staged = trained(make_model, args(save_strategy="no"), section("3 steps"))
    trained(make_model, args(), section(True))
    with pytest.warns(UserWarning, match="(?s)another OPTIMIZER section.*groups.keys.frozen: True -> False"):
        assert_same(trained(make_model, args(), section(False), tmp_path / "checkpoint-3"), staged)
