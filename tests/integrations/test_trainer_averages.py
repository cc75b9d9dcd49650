"""The real trainers with a section that keeps an average, and with one that names no clip."""

import numpy as np
import paddle
import pytest

from paddle_lr import averaged_weights, configure_trainer

from . import trainers
from .trainers import FORMATS, ROWS, SECTIONS, arguments, assert_same, llama, new_trainer, trained, weights

pytestmark = [pytest.mark.nlp, pytest.mark.trainers]
each_average = pytest.mark.parametrize("name", ["averaged", "ScheduleFree"])
EVALUATING = {"evaluation_strategy": "steps", "eval_steps": 3, "per_device_eval_batch_size": 8}


@pytest.fixture(autouse=True)
def with_fleet():
    if trainers.IS_FORMERS:
        paddle.distributed.fleet.init(is_collective=True)


def recorded_losses(trainer):
    """PaddleFormers keeps no history of its logs."""

    class Recorder(trainers.library("trainer").TrainerCallback):
        def on_evaluate(self, *_, metrics, **__):
            losses.append(metrics["eval_loss"])

    losses = []
    trainer.add_callback(Recorder())
    return losses


def loss_of(model):
    return model(**{key: paddle.to_tensor(value[None]) for key, value in ROWS[0].items()})[0].item()


@each_average
def test_it_evaluates_and_exports_the_average(tmp_path, name):
    trainer = new_trainer(llama, arguments(tmp_path, **EVALUATING), SECTIONS[name], eval_dataset=ROWS)
    losses = recorded_losses(trainer)
    trainer.train()
    last = weights(trainer.model)
    with averaged_weights(trainer.optimizer):
        averaged, loss = weights(trainer.model), loss_of(trainer.model)
    assert loss != pytest.approx(loss_of(trainer.model), rel=1e-3)
    reported = [losses[-1], trainer.evaluate()["eval_loss"], trainer.predict(ROWS).metrics["test_loss"]]
    assert reported == pytest.approx([loss] * 3, rel=1e-5)
    trainer.save_model(str(tmp_path / "final"))
    exported = paddle.load(str(tmp_path / "final/model_state.pdparams"), return_numpy=True)
    assert_same({key: exported[key] for key in averaged}, averaged)
    assert_same(weights(trainer.model), last)


@each_average
def test_evaluations_change_nothing_and_a_resume_is_exact(tmp_path, name):
    def train(folder, checkpoint=None, **changes):
        return trained(llama, arguments(tmp_path / folder, **changes), SECTIONS[name], checkpoint, eval_dataset=ROWS)

    expected = train("plain")
    assert_same(train("first", **EVALUATING), expected)
    assert_same(train("second", tmp_path / "first/checkpoint-3", **EVALUATING), expected)


@each_average
@pytest.mark.parametrize("checkpoint_format", FORMATS)
@pytest.mark.parametrize("changes", [{}, {"ignore_save_lr_and_optim": True}], ids=["whole", "weights only"])
def test_the_best_model_is_the_best_checkpoints_average(tmp_path, name, checkpoint_format, changes):
    # The loss falls, so the highest is not the last.
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    args = arguments(tmp_path, checkpoint_format, **EVALUATING, **best, **changes)
    trainer = new_trainer(llama, args, SECTIONS[name], eval_dataset=ROWS)
    losses = recorded_losses(trainer)
    trainer.train()
    first, last = losses
    assert first > last and trainer.lr_scheduler.last_epoch == 6
    if checkpoint_format == "flex_checkpoint" and changes:  # PaddleFormers cannot load it, and says so.
        assert trainer.evaluate()["eval_loss"] == pytest.approx(last, rel=1e-5)
    else:
        assert [trainer.evaluate()["eval_loss"], loss_of(trainer.model)] == pytest.approx([first] * 2, rel=1e-5)


@pytest.mark.skipif(trainers.IS_FORMERS, reason="PaddleFormers cannot evaluate a LoRA without paddlefleet")
def test_a_lora_that_merges_for_evaluation_keeps_its_base_weights(tmp_path):
    args = arguments(tmp_path, **EVALUATING, save_strategy="no")
    trainer = new_trainer(trainers.lora, args, SECTIONS["averaged"], eval_dataset=ROWS)
    before = weights(trainer.model)
    trainer.train()
    trainer.model.train()
    assert_same(
        *({key: array for key, array in it.items() if "lora" not in key} for it in (weights(trainer.model), before)),
        1e-6,
    )


@pytest.mark.parametrize(
    ("keys", "max_grad_norm", "limit"),
    [({}, 1.0, 1.0), ({}, 0.01, 0.01), ({}, 0, None), ({"grad_clip": None}, 1.0, None)],
)
def test_a_section_without_grad_clip_keeps_the_trainers(tmp_path, keys, max_grad_norm, limit):
    trainer = new_trainer(llama, arguments(tmp_path, max_steps=1, max_grad_norm=max_grad_norm))
    configure_trainer(trainer, {"OPTIMIZER": {"name": "SGD", "learning_rate": 1, **keys}})
    before = weights(trainer.model)
    trainer.train()
    norm = np.sqrt(sum(((value - before[key]) ** 2).sum() for key, value in weights(trainer.model).items()))
    assert norm > 1.01 if limit is None else norm == pytest.approx(limit, rel=1e-3)


def test_a_plateau_follows_the_trainers_direction(tmp_path):
    best = {"metric_for_best_model": "quality", "greater_is_better": True}
    args, scores = arguments(tmp_path, **EVALUATING | {"eval_steps": 1}, **best), iter(range(9))
    trainer = new_trainer(llama, args, eval_dataset=ROWS, compute_metrics=lambda _: {"quality": next(scores)})
    rate = {"name": "ReduceOnPlateau", "learning_rate": 0.1, "patience": 0}
    configure_trainer(trainer, {"OPTIMIZER": {"name": "SGD", "learning_rate": rate}}, monitor="quality")
    trainer.train()
    assert trainer.lr_scheduler() == 0.1
