"""Tiny models for the real trainer of whichever library is installed: PaddleFormers, or else PaddleNLP."""

import importlib
import importlib.metadata
import importlib.util

import numpy as np
import paddle
import pytest

from paddle_lr import configure_trainer
from paddle_lr.paddle_internals.dtypes import numbers_of

IS_FORMERS = importlib.util.find_spec("paddleformers") is not None
IS_NLP_2 = not IS_FORMERS and any(
    package.version < "3" for package in importlib.metadata.distributions(name="paddlenlp")
)
only_formers = pytest.mark.skipif(not IS_FORMERS, reason="needs PaddleFormers")
FORMATS = ["plain", "unified_checkpoint", *(["flex_checkpoint"] if IS_FORMERS else [])]
# Equal rows make the trainer's order irrelevant.
ROWS = [{"input_ids": np.array([1, 5, 2, 7]), "labels": np.array([5, 2, 7, 3])}] * 8
RATE = {"name": "WarmupLinear", "learning_rate": 0.02, "warmup": "2 steps"}
ADAMW = {"name": "AdamW", "grad_clip": None, "learning_rate": RATE}
LARS = ADAMW | {"name": "LARS", "eta": 0.5, "weight_decay": 0.1, "momentum_correction": True}
GROUPS = {
    "queries": {"params": "*q_proj*", "learning_rate": {"ref": "default", "scale": 3}, "weight_decay": 0.3},
    "keys": {"params": "*k_proj*", "frozen": True},
}
SECTIONS = {
    "AdamW": ADAMW | {"groups": GROUPS},
    "LARS": LARS | {"groups": GROUPS},
    "mixed": LARS | {"groups": GROUPS | {"values": {"params": "*v_proj*", "optimizer": {"name": "RMSProp"}}}},
    "Muon": ADAMW | {"name": "Muon", "groups": GROUPS, "ema": {"decay": 0.5}},
    "ScheduleFree": ADAMW | {"name": "ScheduleFreeAdamW", "learning_rate": 0.02},
    "averaged": ADAMW | {"ema": {"decay": 0.5}},
    "RMSProp": ADAMW | {"name": "RMSProp"},
    "SGD": ADAMW | {"name": "SGD"},
}
# The same optimizer, as a trainer's arguments and as a section.
STOCK = {"learning_rate": 0.02, "warmup_steps": 2, "weight_decay": 0.1, "adam_beta2": 0.9, "max_grad_norm": 0.01}
STOCK_SECTION = ADAMW | {
    "weight_decay": 0.1,
    "no_weight_decay_name": "norm",
    "beta2": 0.9,
    "grad_clip": {"name": "ClipGradByGlobalNorm", "value": 0.01},
}


def library(module):
    return importlib.import_module(f"{'paddleformers' if IS_FORMERS else 'paddlenlp'}.{module}")


def llama(tie_word_embeddings=False):
    models = library("transformers")
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    on_cpu = {"_attn_implementation": "eager", "fuse_rms_norm": False} if IS_FORMERS else {}
    return models.LlamaForCausalLM(
        models.LlamaConfig(
            **sizes, num_attention_heads=2, num_key_value_heads=2, **on_cpu, tie_word_embeddings=tie_word_embeddings
        )
    )


def lora():
    peft = library("peft")
    config = peft.LoRAConfig(target_modules=[".*[qkvo]_proj.*"], r=2, lora_plus_scale=2.0, dtype="float32")
    model = peft.LoRAModel(llama(), config)
    model.mark_only_lora_as_trainable()
    return model


def halves(dtype="bfloat16"):
    """As under the level O2, which casts nothing on the CPU. That lacks ops for bfloat16, so it computes in float32."""
    models = library("transformers")

    class Halves(models.PretrainedModel):
        config_class = models.LlamaConfig

        def __init__(self, config):
            super().__init__(config)
            self.q_proj, self.k_proj, self.v_proj = (paddle.nn.Linear(4, 4).to(dtype=dtype) for _ in range(3))
            self.norm = paddle.nn.LayerNorm(4)  # It stays in float32.

        def forward(self, input_ids, labels):
            with paddle.amp.auto_cast(enable=False):
                x = input_ids.astype("float32")
                for layer in (self.q_proj, self.k_proj, self.v_proj):
                    x = x @ layer.weight.astype("float32") + layer.bias.astype("float32")
                return (((self.norm(x) - labels.astype("float32")) ** 2).mean(),)

    return Halves(models.LlamaConfig())


def arguments(folder, checkpoint_format="plain", **changes):
    given = {"output_dir": str(folder), "device": "cpu", "report_to": ["none"], "disable_tqdm": True}
    given |= {"per_device_train_batch_size": 1, "max_steps": 6, "save_steps": 3, "amp_master_grad": False}
    if IS_FORMERS:
        name = None if checkpoint_format == "plain" else checkpoint_format
        given |= {"save_checkpoint_format": name, "load_checkpoint_format": name}
        given |= {"save_to_hf": False, "convert_from_hf": False}
    else:
        given["unified_checkpoint"] = checkpoint_format == "unified_checkpoint"
    return library("trainer").TrainingArguments(**given | changes)


def new_trainer(make_model, args, section=None, **options):
    paddle.seed(0)
    trainer = library("trainer").Trainer(make_model(), args=args, train_dataset=ROWS, **options)
    if section:
        configure_trainer(trainer, {"OPTIMIZER": section})
    return trainer


def trained(make_model, args, section=None, checkpoint=None, **options):
    """The final weights. The generated names start again, as in a new process."""
    with paddle.utils.unique_name.guard():
        trainer = new_trainer(make_model, args, section, **options)
        before = weights(trainer.model)
        trainer.train(checkpoint and str(checkpoint))
    after = weights(trainer.model)
    assert all(np.isfinite(value).all() for value in after.values())
    assert any((after[name] != before[name]).any() for name in after)
    return after


def weights(model):
    return {name: numbers_of(parameter).copy() for name, parameter in model.named_parameters()}


def assert_same(found, expected, atol=0):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, rtol=0, atol=atol, err_msg=name)
