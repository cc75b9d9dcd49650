"""Hugging Face's BERT checkpoints as PaddleNLP models.

PaddleNLP's own conversion leaves some weights random, so the keys are mapped here and none may be missing. The class
is ERNIE's, which without task embeddings is BERT, and unlike PaddleNLP's BERT also takes soft prompts.
"""

import json
from pathlib import Path

import paddle
from huggingface_hub import hf_hub_download
from paddlenlp.transformers import BertTokenizer, ErnieConfig, ErnieForMaskedLM
from safetensors.numpy import load_file

_SIZES = (
    "vocab_size",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "intermediate_size",
    "hidden_act",
    "hidden_dropout_prob",
    "attention_probs_dropout_prob",
    "max_position_embeddings",
    "type_vocab_size",
)
_RENAMED = (
    (".gamma", ".weight"),
    (".beta", ".bias"),
    ("bert.", "ernie."),
    ("encoder.layer.", "encoder.layers."),
    ("attention.self.query", "self_attn.q_proj"),
    ("attention.self.key", "self_attn.k_proj"),
    ("attention.self.value", "self_attn.v_proj"),
    ("attention.output.dense", "self_attn.out_proj"),
    ("attention.output.LayerNorm", "norm1"),
    ("intermediate.dense", "linear1"),
    ("output.dense", "linear2"),
    ("output.LayerNorm", "norm2"),
    ("transform.dense", "transform"),
    ("transform.LayerNorm", "layer_norm"),
    ("LayerNorm", "layer_norm"),
    ("predictions.bias", "predictions.decoder_bias"),
)


def _file(model: str, name: str) -> Path:
    is_folder = model.startswith((".", "/")) or Path(model).is_dir()
    return Path(model, name) if is_folder else Path(hf_hub_download(model, name))


def _paddle_name(name: str) -> str:
    for old, new in _RENAMED:
        name = name.replace(old, new)
    return name


def load_tokenizer(model: str) -> BertTokenizer:
    vocabulary = _file(model, "vocab.txt")
    is_cased = "The" in vocabulary.read_text(encoding="utf-8").split()
    tokenizer = BertTokenizer(str(vocabulary), do_lower_case=not is_cased)
    tokenizer.sanitize_special_tokens()  # Keeps [MASK] whole next to other text.
    return tokenizer


def load_masked_lm(model: str) -> ErnieForMaskedLM:
    """Load `model`: a name on Hugging Face, or a folder with config.json, vocab.txt and model.safetensors."""
    config = json.loads(_file(model, "config.json").read_text(encoding="utf-8"))
    if config.get("model_type") != "bert":
        raise ValueError(f"{model} is a {config.get('model_type')!r} model; this example loads BERT only")
    network = ErnieForMaskedLM(ErnieConfig(**{key: config[key] for key in _SIZES}, use_task_id=False))
    for layer in network.sublayers():
        if isinstance(layer, paddle.nn.LayerNorm):
            layer._epsilon = config.get("layer_norm_eps", 1e-12)  # ErnieConfig has no setting for it.  # noqa: SLF001  ErnieConfig has no setting for it.
    # The masked-LM head does not read the pooler, and DataParallel waits for every trainable weight's gradient.
    for parameter in network.ernie.pooler.parameters():
        parameter.stop_gradient = True

    weights = {_paddle_name(name): value for name, value in load_file(_file(model, "model.safetensors")).items()}
    for name, parameter in network.named_parameters():
        if parameter.stop_gradient:
            continue
        if name not in weights:
            raise ValueError(f"{model} has no weights for {name}; it must include the masked-LM head")
        value = weights[name].astype("float32")
        # PyTorch stores a linear layer's weight as (out, in), and Paddle as (in, out).
        parameter.set_value(value.T.copy() if value.ndim == 2 and "embeddings" not in name else value)
    return network
