"""A section beside the real trainer's own arguments, subclasses and callbacks."""

import dataclasses
from functools import partial

import paddle
import pytest

from paddle_lr import configure_trainer

from .trainers import (
    ADAMW,
    IS_FORMERS,
    SECTIONS,
    STOCK,
    STOCK_SECTION,
    arguments,
    assert_same,
    halves,
    library,
    llama,
    lora,
    new_trainer,
    only_formers,
    trained,
    weights,
)

pytestmark = [pytest.mark.nlp, pytest.mark.trainers]


@pytest.mark.parametrize("make_model", [llama, lora])
def test_a_section_equal_to_the_arguments_gives_the_stock_weights(tmp_path, make_model):
    # To accumulate, PaddleFormers needs a GPU.
    run = {"save_strategy": "no", "gradient_accumulation_steps": 1 if IS_FORMERS else 2}
    stock = trained(make_model, arguments(tmp_path, **run, **STOCK))
    assert_same(trained(make_model, arguments(tmp_path, **run), STOCK_SECTION), stock, atol=1e-7)


def test_a_group_of_lora_weights_can_be_frozen(tmp_path):
    trainer = new_trainer(lora, arguments(tmp_path, save_strategy="no"), SECTIONS["mixed"])
    before = weights(trainer.model)
    trainer.train()
    moved = {name for name, value in weights(trainer.model).items() if (value != before[name]).any()}
    assert moved == {name for name in before if "lora_" in name and "k_proj" not in name}


def test_a_model_that_was_loaded_in_half_precision_gets_master_weights(tmp_path):
    args = arguments(tmp_path, save_strategy="no", fp16_opt_level="O2")
    trainer = new_trainer(halves, args, SECTIONS["LARS"])
    trainer.train()
    assert trainer.model.q_proj.weight.name in trainer.optimizer.state_dict()["master_weights"]


def test_default_arguments_are_not_reported(tmp_path, recwarn):
    new_trainer(llama, arguments(tmp_path), ADAMW)
    assert [warning for warning in recwarn if "replaces" in str(warning.message)] == []


@only_formers
@pytest.mark.parametrize(
    ("name", "value"),
    [("min_lr", 1e-6), ("optim", "adamw_mini"), ("muon_momentum", 0.5), ("use_lowprecision_moment", True)],
)
def test_replaced_arguments_are_reported(tmp_path, name, value):
    with pytest.warns(UserWarning, match=f"replaces these arguments of the trainer: {name}={value}. Remove them$"):
        new_trainer(llama, arguments(tmp_path, **{name: value}), ADAMW)


def test_what_subclasses_add_is_reported(tmp_path):
    @dataclasses.dataclass
    class Arguments(library("trainer").TrainingArguments):
        min_learning_rate: float = 1e-5
        lorapro: bool = False

    class Pretrainer(library("trainer").Trainer):
        def create_scheduler(self, num_training_steps):
            raise NotImplementedError

    given = {"device": "cpu", "report_to": ["none"], "amp_master_grad": False}
    trainer = Pretrainer(llama(), args=Arguments(str(tmp_path), **given, min_learning_rate=0.1, lorapro=True))
    with pytest.warns(UserWarning, match="replaces") as caught:
        configure_trainer(trainer, {"OPTIMIZER": ADAMW})
    found = [str(warning.message).partition("of the trainer: ")[2] for warning in caught]
    assert found == ["min_learning_rate=0.1, lorapro=True. Remove them", "Pretrainer.create_scheduler. Remove them"]


@only_formers
@pytest.mark.parametrize("name", ["freeze_training", "tensorwise_offload_optimizer"])
def test_arguments_that_contradict_a_section_are_refused(tmp_path, name):
    with pytest.raises(ValueError, match=f"turn off the trainer's {name}"):
        new_trainer(llama, arguments(tmp_path, **{name: True}), ADAMW)


@only_formers
@pytest.mark.parametrize(("name", "value"), [("zcc_save_ema_coef", 0.9), ("ckpt_quant_stage", "O1")])
def test_arguments_that_need_adamw_are_refused_with_lars(tmp_path, name, value):
    with pytest.raises(ValueError, match=f"{name} works only with one AdamW"):
        trained(llama, arguments(tmp_path, **{name: value}), SECTIONS["LARS"])


def test_another_kind_of_trainer_is_refused():
    with pytest.raises(TypeError, match="must be a Trainer of PaddleNLP or PaddleFormers"):
        configure_trainer(paddle.Model(paddle.nn.Linear(1, 1)), {"OPTIMIZER": ADAMW})


def before_each_step(action):
    class Callback(library("trainer").TrainerCallback):
        def on_step_begin(self, *_, optimizer, lr_scheduler, **__):
            action(optimizer, lr_scheduler)

    return [Callback()]


def test_a_callback_that_steps_the_scheduler_is_reported_and_changes_nothing(tmp_path):
    args = arguments(tmp_path, save_strategy="no")
    with pytest.warns(UserWarning, match="something besides the trainer steps the scheduler"):
        found = trained(llama, args, ADAMW, callbacks=before_each_step(lambda _, scheduler: scheduler.step()))
    assert_same(found, trained(llama, args, ADAMW))


def test_a_callback_that_replaces_the_scheduler_is_refused(tmp_path):
    callbacks = before_each_step(lambda optimizer, _: optimizer.set_lr_scheduler(paddle.optimizer.lr.StepDecay(1.0, 1)))
    with pytest.raises(RuntimeError, match="was replaced during training"):
        trained(llama, arguments(tmp_path), ADAMW, callbacks=callbacks)


def test_a_section_without_a_name_adds_to_the_arguments(tmp_path):
    args = partial(arguments, tmp_path, save_strategy="no")
    stock = trained(llama, args(**STOCK))
    assert_same(trained(llama, args(**STOCK), {"multi_precision": True}), stock, atol=1e-6)
    others = {key: value for key, value in STOCK.items() if key not in ("learning_rate", "weight_decay")}
    assert_same(trained(llama, args(**others), {"learning_rate": 0.02, "weight_decay": 0.1}), stock, atol=1e-6)
    with pytest.warns(UserWarning, match=r"of the trainer: learning_rate=0.02\. Remove"):
        new_trainer(llama, args(**STOCK), {"learning_rate": 0.01})


def test_accumulate_must_be_the_trainers(tmp_path):
    with pytest.raises(ValueError, match="gradient_accumulation_steps makes it 1"):
        new_trainer(llama, arguments(tmp_path), {"accumulate": 2})


def test_the_log_has_the_rate_of_each_group(tmp_path):
    lines = []

    class Listener(library("trainer").TrainerCallback):
        def on_log(self, *_, logs, **__):
            lines.append(logs)

    args = arguments(tmp_path, save_strategy="no", logging_steps=1)
    new_trainer(llama, args, SECTIONS["AdamW"], callbacks=[Listener()]).train()
    line = lines[1]
    assert [line[f"learning_rate{group}"] for group in ("", "/default", "/queries", "/keys")] == pytest.approx(
        [0.02, 0.02, 0.06, 0]
    )


def test_arguments_beside_such_a_section_yield_to_those_that_the_trainer_was_given(tmp_path):
    trainer = new_trainer(llama, arguments(tmp_path, save_strategy="no", learning_rate=0.02))
    configure_trainer(trainer, {"learning_rate": 0.5, "lr_scheduler_type": "constant", "OPTIMIZER": {}})
    trainer.train()
    assert trainer.lr_scheduler.lr_at(3) == 0.02
