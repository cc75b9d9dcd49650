import json
import re
import shutil
import sys

import paddle
import pytest

from ..support import ROOT, launch_two_ranks, run, run_isolated
from ..tiny_bert import write_tiny_bert

pytestmark = pytest.mark.slow


def test_quickstart_learns():
    losses = list(map(float, re.findall(r"loss (\S+)", run(sys.executable, ROOT / "examples/quickstart.py"))))
    assert len(losses) == 10
    assert losses[-1] < losses[0] / 2


@pytest.fixture
def data(write):
    rows = [f"{word} {number}\t{label}\n" for label, word in enumerate(["down", "up"]) for number in range(20)]
    return write("".join(rows), "data.tsv")


@pytest.mark.nlp
def test_the_soft_prompt_learns(tmp_path, write, data):
    write_tiny_bert(tmp_path)
    script = ROOT / "examples/prompt_tuning/soft_prompt.py"
    config = write(script.with_suffix(".yaml").read_text().replace("2e-5", "1e-2"))
    options = ["--model", tmp_path, "--data", data, "--config", config, "--epochs", 15]
    before, after = map(
        float, re.findall(r"accuracy \w+ ([\d.]+)", run(sys.executable, script, *options, cwd=tmp_path))
    )
    assert before < after == 1


@pytest.mark.nlp
def test_prompt_tuning_learns_on_two_ranks(tmp_path, write, data):
    write_tiny_bert(tmp_path)
    config = write("epochs: 20\nOPTIMIZER: {name: Adam, learning_rate: 1e-2}")
    options = ["--model", tmp_path, "--data", data, "--config", config, "--shots", 8, "--output-dir", "out"]
    output = launch_two_ranks(tmp_path, ROOT / "examples/prompt_tuning/train.py", *options)
    before, after = map(float, re.findall(r"accuracy \w+ ([\d.]+)", output))
    assert before < after == 1
    assert (tmp_path / "out/seed-0.pdparams").exists()


@pytest.mark.nlp
def test_prompt_tuning_resumes_in_mid_epoch_and_ends_with_the_same_weights(tmp_path, write, data):
    write_tiny_bert(tmp_path)
    config = write("epochs: 3\nOPTIMIZER: {name: Adam, learning_rate: {name: WarmupLinear, learning_rate: 1e-2}}")
    options = ["--model", tmp_path, "--data", data, "--config", config, "--output-dir", tmp_path / "out"]
    outputs, weights = [], []
    for _ in range(2):
        outputs.append(
            run(sys.executable, ROOT / "examples/prompt_tuning/train.py", *options, "--save-every", 7, "--resume")
        )
        weights.append({name: value.tolist() for name, value in paddle.load(f"{tmp_path}/out/seed-0.pdparams").items()})
        shutil.rmtree(tmp_path / "out/checkpoints-0/step-12")
    assert ["after 7 updates" in output for output in outputs] == [False, True]
    assert weights[0] == weights[1]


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


def test_each_optimizer_trains_the_language_model(tmp_path):
    pytest.importorskip("matplotlib")
    options = ["--seeds", 0, "--max-steps", 20, "--most-rates", 1]
    output = run(sys.executable, ROOT / "examples/language_model/compare_optimizers.py", *options, cwd=tmp_path)
    losses = list(map(float, re.findall(r"final loss ([\d.]+)", output)))
    assert len(losses) == 5 and max(losses) < 4  # Guessing gives 5.5.
    assert (tmp_path / "language_model.png").exists()


def test_the_language_model_ends_alike_when_sharded(tmp_path):
    script = ROOT / "examples/language_model/train_model.py"
    for options in (["--output-dir", "alone"], ["--sharded", "--output-dir", "out"]):
        run_isolated(tmp_path, sys.executable, script, "-o", "max_steps=20", *options)
    last_lines = ((tmp_path / name / "metrics.jsonl").read_text().splitlines()[-1] for name in ("alone", "out"))
    alone, sharded = (json.loads(line)["eval/loss"] for line in last_lines)
    assert sharded == pytest.approx(alone, abs=2e-3)
    assert len(list(tmp_path.glob("out/step-20/*/tensors-*"))) == 2
