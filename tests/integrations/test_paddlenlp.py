"""The real trainers, on a tiny model."""

import re

import numpy as np
import paddle
import pytest

from paddle_lr import configure_trainer, from_config, group_lrs, load_config, set_seed
from paddle_lr.config.errors import ConfigWarning

from ..devices import enabled_scaler
from ..suites.samples import WHOLE_FILES
from ..support import ROOT
from ..tiny_bert import write_tiny_bert

pytestmark = pytest.mark.nlp
ROWS = [{"text": "up", "labels": 1}] * 5  # Equal rows make the trainer's order, which it does not save, irrelevant.
CARRIED = 1.5  # The trainer adds the gradient of an epoch's fifth batch to the next epoch's first update.
SECTION = {
    "name": "AdamW",
    "grad_clip": None,
    "learning_rate": {"name": "WarmupLinear", "learning_rate": 0.01, "warmup": "25%"},
    "groups": {"prompt": {"params": "template.*", "learning_rate": {"ref": "default", "scale": 10}}},
}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    write_tiny_bert(folder, layers=2)
    return str(folder)


def prompt_model(bert):
    from soft_prompt import prompt_model

    set_seed(0)
    return prompt_model(bert)


def weights(model):
    return {name: parameter.numpy().copy() for name, parameter in model.named_parameters()}


def options(folder, **changes):
    defaults = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "num_train_epochs": 4}
    return {"output_dir": str(folder), "device": "cpu", "report_to": ["none"], "save_steps": 3, **defaults, **changes}


def prompt_trainer(bert, folder, **changes):
    from paddlenlp.datasets import MapDataset
    from paddlenlp.prompt import PromptTrainer, PromptTuningArguments

    model, args = prompt_model(bert), PromptTuningArguments(**options(folder, **changes))
    rows = MapDataset([dict(row) for row in ROWS])
    return PromptTrainer(model, model.template.tokenizer, paddle.nn.CrossEntropyLoss(), args, train_dataset=rows)


def test_a_suites_file_runs_for_the_trainers_length(bert, tmp_path, write):
    trainer = plain_trainer(bert, tmp_path, max_grad_norm=0)
    configure_trainer(trainer, write(WHOLE_FILES["PaddleClas"]))
    with pytest.warns(ConfigWarning, match="the trainer runs for 4 epochs"):
        trainer.train()
    assert [trainer.lr_scheduler.lr_at(step) for step in (4, 6)] == pytest.approx([0.1, 0.05])


class Line(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.template = paddle.nn.Linear(1, 1, paddle.nn.initializer.Constant(1))

    def forward(self, x, labels):
        output = self.template(x)
        return paddle.nn.functional.l1_loss(output, labels), output


def plain_trainer(bert, folder, **changes):
    from paddlenlp.trainer import Trainer, TrainingArguments

    rows = [{"x": np.ones(1, "float32"), "labels": np.full(1, 99, "float32")}] * 5
    return Trainer(Line(), args=TrainingArguments(**options(folder, **changes)), train_dataset=rows, eval_dataset=rows)


def test_the_recipe_moves_each_group_of_the_prompt_model_at_its_rate(bert, write):
    from paddlenlp.prompt import SoftVerbalizer

    page = (ROOT / "docs/reference/groups.md").read_text(encoding="utf-8")
    config, model = load_config(write(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])), prompt_model(bert)
    model.verbalizer = SoftVerbalizer({0: "terrible", 1: "great"}, model.template.tokenizer, model.plm)
    optimizer, scheduler = from_config(config, model, num_iters=100, global_batch_size=512)

    def moves_at(step):
        """Under a constant gradient, AdamW moves a weight at 0 by its rate."""
        scheduler.step(step)
        for parameter in model.parameters():
            parameter.set_value(paddle.zeros_like(parameter))
        sum(parameter.sum() for _, parameter in model.named_parameters() if not parameter.stop_gradient).backward()
        optimizer.step()
        optimizer.clear_grad()
        return {name: -float(value.mean()) for name, value in weights(model).items() if "pooler" not in name}

    for step, prompt, encoder in ((10, 1.2e-3, 0), (45, 5.4e-3, 3e-5), (900, 3.3e-3, 4.134348e-5)):
        depths = {"embeddings": 3, "layers.0": 2, "layers.1": 1}
        for name, moved in moves_at(step).items():
            depth = (
                None
                if name.startswith(("template.", "verbalizer."))
                else next(d for part, d in depths.items() if part in name)
            )
            assert moved == pytest.approx(prompt if depth is None else encoder * 0.9**depth, rel=1e-3), name
        assert group_lrs(optimizer) == pytest.approx({"default": prompt / 10, "encoder": encoder, "prompt": prompt})


def test_the_run_comes_from_the_trainer(tmp_path):
    trainer = plain_trainer(None, tmp_path, save_strategy="no", max_steps=4)
    section = SECTION | {"name": "SGD", "scale_lr": {"reference_batch_size": 1}}
    with pytest.warns(ConfigWarning, match="epochs: has no effect: the trainer runs for 2 epochs"):
        configure_trainer(trainer, {"epochs": 9, "OPTIMIZER": section})
        trainer.train()
    assert (trainer.lr_scheduler.num_iters, trainer.lr_scheduler.last_epoch) == (2, 4)
    assert trainer.model.template.bias.item() == pytest.approx(2 * 10 * 0.01 * (0 + 1 + 2 / 3 * CARRIED + 1 / 3))


@pytest.mark.parametrize("make", [plain_trainer, prompt_trainer])
@pytest.mark.parametrize("name", ["AdamW", "LARS"])
def test_a_resumed_run_ends_where_the_whole_one_does(bert, tmp_path, make, name):
    config = {"OPTIMIZER": SECTION | {"name": name}}
    checkpoint = tmp_path / "whole/checkpoint-3"
    configure_trainer(whole := make(bert, tmp_path / "whole"), config)
    whole.train()
    configure_trainer(resumed := make(bert, tmp_path / "resumed", resume_from_checkpoint=str(checkpoint)), config)
    resumed.train(str(checkpoint))

    saved, final = paddle.load(str(checkpoint / "model_state.pdparams"), return_numpy=True), weights(resumed.model)
    assert resumed.lr_scheduler.last_epoch == 8
    assert all((saved[name] != value).any() for name, value in final.items() if name.startswith("template."))
    for name, value in weights(whole.model).items():
        np.testing.assert_array_equal(final[name], value, name)


def test_evaluations_feed_the_plateau(tmp_path):
    trainer = plain_trainer(None, tmp_path, evaluation_strategy="epoch", save_strategy="no")
    plateau = {"name": "ReduceOnPlateau", "learning_rate": 1, "mode": "max", "patience": 0, "factor": 0.5}
    configure_trainer(trainer, {"OPTIMIZER": {"name": "SGD", "grad_clip": None, "learning_rate": plateau}})
    with pytest.warns(UserWarning, match="while eval_loss falls; give it `mode: min`"):
        trainer.train()
    trainer.evaluate()
    assert (trainer.lr_scheduler(), trainer.model.template.bias.item()) == (0.125, 2 + (1 + CARRIED) * 1.75)


def test_ignored_arguments_are_reported(bert, tmp_path, recwarn):
    configure_trainer(prompt_trainer(bert, tmp_path), {"OPTIMIZER": SECTION})
    assert [warning for warning in recwarn if "replaces" in str(warning.message)] == []
    trainer = prompt_trainer(bert, tmp_path, ppt_learning_rate=0.3, lr_scheduler_type="cosine", freeze_plm=True)
    with pytest.warns(UserWarning, match="trainer: lr_scheduler_type=cosine, ppt_learning_rate=0.3, freeze_plm"):
        configure_trainer(trainer, {"OPTIMIZER": SECTION})
    with pytest.raises(ValueError, match="already has a config"):
        configure_trainer(trainer, {"OPTIMIZER": SECTION})


@pytest.mark.parametrize("monitor", ["a_loss", "eval_a_loss"])
def test_a_plateau_follows_one_of_several_evaluation_sets(tmp_path, monitor):
    trainer = plain_trainer(None, tmp_path, evaluation_strategy="epoch", save_strategy="no")
    trainer.eval_dataset = dict.fromkeys("ab", trainer.eval_dataset)
    plateau = {"name": "ReduceOnPlateau", "learning_rate": 1, "mode": "max", "patience": 0, "factor": 0.5}
    section = {"name": "SGD", "grad_clip": None, "learning_rate": plateau}
    configure_trainer(trainer, {"OPTIMIZER": section}, monitor=monitor)
    with pytest.warns(UserWarning, match=f"while {monitor} falls"):
        trainer.train()
    assert trainer.lr_scheduler() == 0.125


def rates_in_training(trainer, config, checkpoint=None):
    """Of each update, by how far the bias rises under a gradient of -1."""
    from paddlenlp.trainer import TrainerCallback

    biases = []

    class Recorder(TrainerCallback):
        def on_step_begin(self, *_, **__):
            biases.append(trainer.model.template.bias.item())

    trainer.add_callback(Recorder())
    configure_trainer(trainer, config)
    trainer.train(checkpoint and str(checkpoint))
    return np.diff([*biases, trainer.model.template.bias.item()]).tolist()


FALLING = {
    "OPTIMIZER": {"name": "SGD", "grad_clip": None, "learning_rate": {"name": "WarmupLinear", "learning_rate": 1}}
}


@pytest.mark.parametrize(("changes", "length"), [({"max_steps": 18}, 18), ({}, 10)])
def test_a_resumed_schedule_stands_at_the_trainers_step(tmp_path, changes, length):
    options = {"gradient_accumulation_steps": 1, "num_train_epochs": 2}
    rates_in_training(plain_trainer(None, tmp_path, per_device_train_batch_size=2, **options), FALLING)
    resumed = rates_in_training(plain_trainer(None, tmp_path, **options, **changes), FALLING, tmp_path / "checkpoint-3")
    assert resumed == pytest.approx([1 - step / length for step in range(3, length)], rel=1e-4)


def test_the_schedule_follows_the_trainer_past_an_update_that_amp_skips(tmp_path):
    trainer = plain_trainer(None, tmp_path, gradient_accumulation_steps=1, max_steps=4, save_strategy="no")
    trainer.do_grad_scaling, trainer.scaler = True, enabled_scaler(init_loss_scaling=1, use_dynamic_loss_scaling=False)
    trainer.amp_dtype, factors = "float16", iter([1, np.inf, 1, 1])
    trainer.model.template.bias.register_hook(lambda gradient: gradient * next(factors))
    assert rates_in_training(trainer, FALLING) == pytest.approx([1, 0, 0.5, 0.25])


def test_following_the_trainer_reports_no_metric(tmp_path):
    trainer = plain_trainer(None, tmp_path, evaluation_strategy="epoch")
    plateau = {"name": "ReduceOnPlateau", "iter_step": True, "learning_rate": 1}
    configure_trainer(trainer, {"OPTIMIZER": FALLING["OPTIMIZER"] | {"learning_rate": plateau}})
    trainer.create_optimizer_and_scheduler(num_training_steps=8)
    trainer.state.global_step = 5
    trainer.callback_handler.callbacks[-1].on_train_begin()
    assert (trainer.lr_scheduler.last_epoch, trainer.lr_scheduler.state_dict()["plateaus"][0]["best"]) == (5, None)


def test_a_rank_that_reads_no_data_takes_num_iters_from_another(tmp_path, monkeypatch):
    class WithoutLength:
        def __len__(self):
            raise ValueError

    trainer = plain_trainer(None, tmp_path)
    configure_trainer(trainer, FALLING)
    trainer.get_train_dataloader = WithoutLength
    monkeypatch.setattr("paddle_lr.integrations.paddlenlp.from_every_rank", lambda value: [value, 7])
    trainer.create_optimizer_and_scheduler(num_training_steps=21)
    assert trainer.lr_scheduler.num_iters == 7


def test_the_files_max_steps_yields_to_the_trainer(tmp_path):
    configure_trainer(trainer := plain_trainer(None, tmp_path), {"max_steps": 100, **FALLING})
    with pytest.warns(ConfigWarning, match="max_steps: has no effect: .* 8 updates"):
        trainer.create_optimizer_and_scheduler(num_training_steps=8)
    assert trainer.lr_scheduler.lr_at(4) == 0.5
