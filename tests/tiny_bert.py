import json

import numpy as np

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "it", "was", ".", "terrible", "great", "up", "down"]


def write_tiny_bert(folder, width=16, layers=1, dropout=0.0):
    """A random checkpoint in Hugging Face's layout."""
    from safetensors.numpy import save_file

    linears, norms = {}, ["bert.embeddings", "cls.predictions.transform"]
    for layer in (f"bert.encoder.layer.{index}" for index in range(layers)):
        for name in ("self.query", "self.key", "self.value", "output.dense"):
            linears[f"{layer}.attention.{name}"] = (width, width)
        linears |= {f"{layer}.intermediate.dense": (32, width), f"{layer}.output.dense": (width, 32)}
        norms += [f"{layer}.attention.output", f"{layer}.output"]
    linears |= {"cls.predictions.transform.dense": (width, width)}
    tables = {"word": len(WORDS), "position": 128, "token_type": 2}
    shapes = linears | {f"bert.embeddings.{name}_embeddings": (rows, width) for name, rows in tables.items()}
    random = np.random.default_rng(0)
    weights = {f"{name}.weight": random.normal(0, 0.1, shape) for name, shape in shapes.items()}
    weights |= {f"{name}.bias": np.zeros(shape[0]) for name, shape in linears.items()}
    weights["cls.predictions.bias"] = np.zeros(len(WORDS))
    for name in norms:
        weights |= {f"{name}.LayerNorm.gamma": np.ones(width), f"{name}.LayerNorm.beta": np.zeros(width)}
    save_file(weights, folder / "model.safetensors")
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    config = {"model_type": "bert", "vocab_size": len(WORDS), "hidden_size": width, "hidden_act": "gelu"}
    config |= {"num_hidden_layers": layers, "num_attention_heads": 2, "intermediate_size": 32, "type_vocab_size": 2}
    config |= {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": 0.0, "max_position_embeddings": 128}
    (folder / "config.json").write_text(json.dumps(config))
