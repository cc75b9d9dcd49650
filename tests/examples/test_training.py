import json
import re
import sys

import numpy as np
import paddle
import pytest

from ..support import ROOT, launch_two_ranks, run

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "it", "was", ".", "terrible", "great", "up", "down"]


def test_quickstart_learns():
    losses = [float(line.split()[-1]) for line in run(sys.executable, ROOT / "examples/quickstart.py").splitlines()]
    assert len(losses) == 10
    assert losses[-1] < losses[0]


def write_tiny_bert(folder, width=16):
    """A random checkpoint in Hugging Face's layout."""
    from safetensors.numpy import save_file

    layer = "bert.encoder.layer.0"
    linears = {
        f"{layer}.attention.{name}": (width, width) for name in ("self.query", "self.key", "self.value", "output.dense")
    }
    linears |= {f"{layer}.intermediate.dense": (32, width), f"{layer}.output.dense": (width, 32)}
    linears |= {"cls.predictions.transform.dense": (width, width)}
    tables = {"word": len(WORDS), "position": 128, "token_type": 2}
    shapes = linears | {f"bert.embeddings.{name}_embeddings": (rows, width) for name, rows in tables.items()}
    random = np.random.default_rng(0)
    weights = {f"{name}.weight": random.normal(0, 0.1, shape) for name, shape in shapes.items()}
    weights |= {f"{name}.bias": np.zeros(shape[0]) for name, shape in linears.items()}
    weights["cls.predictions.bias"] = np.zeros(len(WORDS))
    for name in ("bert.embeddings", f"{layer}.attention.output", f"{layer}.output", "cls.predictions.transform"):
        weights |= {f"{name}.LayerNorm.gamma": np.ones(width), f"{name}.LayerNorm.beta": np.zeros(width)}
    save_file(weights, folder / "model.safetensors")
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    config = {"model_type": "bert", "vocab_size": len(WORDS), "hidden_size": width, "hidden_act": "gelu"}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32, "type_vocab_size": 2}
    config |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "max_position_embeddings": 128}
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.nlp
def test_prompt_tuning_learns_on_two_ranks(tmp_path, write):
    write_tiny_bert(tmp_path)
    rows = [f"{word} {number}\t{label}\n" for label, word in enumerate(["down", "up"]) for number in range(20)]
    data = write("".join(rows), "data.tsv")
    config = write("epochs: 20\nOPTIMIZER: {name: Adam, learning_rate: 1e-2}")
    options = ["--model", tmp_path, "--data", data, "--config", config, "--shots", 8, "--output-dir", "out"]
    output = launch_two_ranks(tmp_path, ROOT / "examples/prompt_tuning/train.py", *options)
    before, after = map(float, re.findall(r"accuracy \w+ ([\d.]+)", output))
    assert before < after == 1
    assert (tmp_path / "out/seed-0.pdparams").exists()


@pytest.mark.nlp
def test_the_real_bert_loads_whole():
    from bert import load_masked_lm, load_tokenizer

    name = "google-bert/bert-base-uncased"
    tokenizer, model = load_tokenizer(name), load_masked_lm(name)
    model.eval()
    ids = tokenizer("The capital of France is [MASK].")["input_ids"]
    with paddle.no_grad():
        logits = model(paddle.to_tensor([ids]))[0, ids.index(tokenizer.mask_token_id)]
    probability = paddle.nn.functional.softmax(logits)[tokenizer.convert_tokens_to_ids("paris")]
    assert float(probability) == pytest.approx(0.417, abs=0.002)


def test_the_large_batch_comparison_trains_both_and_plots(tmp_path):
    pytest.importorskip("sklearn")
    script = ROOT / "examples/large_batch/compare.py"
    output = run(sys.executable, script, "--batch-sizes", 1024, "--seeds", 0, cwd=tmp_path)
    assert [float(value) > 0.85 for value in re.findall(r"accuracy ([\d.]+)", output)] == [True, True]
    assert (tmp_path / "large_batch.png").read_bytes().startswith(b"\x89PNG")
