"""What `convert` makes of a trainer's argument file trains as the stock trainer does with that file."""

import json

import pytest

from paddle_lr import configure_trainer
from paddle_lr.cli.main import main

from ..support import any_run_length
from .test_paddlenlp import bert, prompt_model, prompt_trainer  # noqa: F401
from .trainers import IS_FORMERS, arguments, assert_same, library, llama, new_trainer, only_formers, trained, weights

pytestmark = pytest.mark.nlp
COMMON = {"learning_rate": 0.02, "weight_decay": 0.1, "adam_beta2": 0.9, "max_grad_norm": 0.01, "max_steps": 8}
COMMON["adam_epsilon"] = 1e-6  # The gradient of a key's bias is only rounding noise.
PROMPT = {"ppt_learning_rate": 0.05, "ppt_weight_decay": 0.3, "ppt_adam_beta1": 0.5, "ppt_adam_epsilon": 1e-3}
FILES = [
    {"lr_scheduler_type": "linear", "warmup_ratio": 0.3},
    {"lr_scheduler_type": "linear", "warmup_steps": 1, "decay_steps": 5},
    {"lr_scheduler_type": "cosine", "warmup_steps": 2, "num_cycles": 0.8},
    {"lr_scheduler_type": "polynomial", "warmup_steps": 2, "lr_end": 0.001, "power": 2.0},
    {"lr_scheduler_type": "constant_with_warmup", "warmup_ratio": 0.5},
    {"lr_scheduler_type": "constant", "max_grad_norm": 0},
]


@pytest.fixture
def converted(write, capsys):
    def convert(keys):
        capsys.readouterr()
        assert main(["convert", str(write(json.dumps(keys), "arguments.json"))]) == 0
        return write(capsys.readouterr().out)

    return convert


@pytest.mark.trainers
def test_every_type_of_schedule_is_covered():
    types = library("trainer.trainer_utils").SchedulerType
    assert {kind.value for kind in types} == {keys["lr_scheduler_type"] for keys in FILES}


@pytest.mark.trainers
@pytest.mark.parametrize(
    "keys", [*FILES, pytest.param({"lr_scheduler_type": "cosine", "min_lr": 0.005}, marks=only_formers)]
)
@pytest.mark.filterwarnings("ignore:.*'bias' is in no parameter's name")
@any_run_length
def test_the_trainer(tmp_path, converted, keys):
    given = COMMON | keys
    decay_steps, args = given.pop("decay_steps", 0), arguments(tmp_path, save_strategy="no", **given)
    args.decay_steps = decay_steps  # PaddleNLP's trainer reads it, but only a script's subclass has the field.
    stock = trained(llama, args)
    trainer = new_trainer(llama, arguments(tmp_path, save_strategy="no", max_steps=8))
    configure_trainer(trainer, converted(COMMON | keys))
    trainer.train()
    assert_same(weights(trainer.model), stock, atol=1e-7)


@pytest.mark.skipif(IS_FORMERS, reason="PaddleFormers has no PromptTrainer")
@pytest.mark.parametrize("keys", [PROMPT | FILES[2], {"freeze_plm": True, "ppt_learning_rate": 0.05, **FILES[0]}])
@pytest.mark.filterwarnings("ignore:.*with freeze_plm")
def test_the_prompt_trainer(bert, tmp_path, converted, keys):  # noqa: F811
    def weights_after(config=None, **given):
        trainer = prompt_trainer(bert, tmp_path, save_strategy="no", **given)
        for parameter in trainer.pretrained_model.parameters() if keys.get("freeze_plm") else ():
            parameter.stop_gradient = True
        if config:
            configure_trainer(trainer, config)
        trainer.train()
        return weights(trainer.model)

    stock = weights_after(**COMMON | keys)
    assert any((stock[name] != value).any() for name, value in weights(prompt_model(bert)).items())
    assert_same(weights_after(converted(COMMON | keys), max_steps=8), stock, atol=1e-6)
