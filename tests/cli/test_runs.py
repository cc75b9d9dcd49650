"""`show`, `plot` and `export`, on the folders of runs."""

import json
import shutil
from xml.etree import ElementTree

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_lr

from ..run.small import config, finished, loss_of, started
from ..run.test_log import STORED

STRANGE = "$\\x{$\x1b[2J"


def train(folder, rate=0.01, scale=1.0, group="bias", stop=None, **options):
    groups = {group: {"params": "bias", "learning_rate": {"ref": "default", "scale": scale}}}
    schedule = {"name": "WarmupLinear", "learning_rate": rate}
    run, model = started(
        config({"max_steps": 200}, learning_rate=schedule, groups=groups), output_dir=folder, save_every=200, **options
    )
    model.bias.set_value(paddle.ones([1]) * 3)
    for batch in run:
        run.backward(loss_of(model, batch), count=0 if (run.step, run.updated) == (7, True) else None)
        if run.every("50 steps"):
            run.observe({group: abs(run.step - 100) + 1})
        if run.step == stop:
            run.stop()


def test_show_ends_with_what_a_user_should_know(command, tmp_path):
    train("a", best="min")
    train("b", rate=0.02, scale=1e-9, stop=150, best="max")
    code, out, err = command("show", "a", "b")
    assert (code, err) == (0, "")
    first, second, differences = out.split("\n\n")[-3:]
    assert first.splitlines()[1:] == [
        "  At step 200 of 200.",
        "  The best bias is 1, at step 100.",
        "  Skipped 1 update (no samples), after step 7.",
    ]
    assert "At step 150 of 200" in second and "is 51, at step 50" in second and "'bias' do not move" in second
    assert differences.splitlines()[1:] == [
        "  learning_rate.learning_rate: 0.01 (a); 0.02 (b)",
        "  groups.bias.learning_rate.scale: 1 (a); 1e-09 (b)",
    ]
    assert all(title in out for title in ("Loss", "Evaluation: bias", "Gradient norm", "its plan", "Update ratio"))


@pytest.mark.filterwarnings("ignore:the current config changes")
def test_rates_that_are_not_those_of_the_plan_are_told(command):
    train("a", stop=50)
    train("a", rate=0.02, allow_changes=True)
    assert "From about step 1 to 50, the group 'default' had other rates" in command("show", "a").out


def test_names_stay_text(command, tmp_path):
    pytest.importorskip("matplotlib")
    train("_$a^$", group=STRANGE)
    train("b")
    assert "\x1b" not in command("show", "_$a^$", "b").out
    assert command("plot", "_$a^$", "b", "--output", "runs.svg") == (0, "", "")
    texts = list(ElementTree.parse(tmp_path / "runs.svg").getroot().itertext())
    assert "_$a^$" in texts and "Evaluation: $\\x{$\\x1b[2J" in texts and "Update ratio: default" in texts


def test_the_log_of_format_1_is_shown_and_drawn(command):
    pytest.importorskip("matplotlib")
    result = command("show", STORED / "log_v1")
    assert "At step 100 of 104" in result.out and "other rates" not in result.out
    assert command("plot", STORED / "log_v1", "--output", "run.png").code == 0


@pytest.mark.parametrize(
    ("change", "code", "message"),
    [
        (lambda data: data[:-20], 0, "At step 100 of"),
        (lambda data: data[:20], 0, "At step 0 of"),
        (lambda data: b"", 0, "At step 0 of"),
        (lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n\r\n"), 0, "At step 100 of"),
        (lambda data: data.replace(b'"step": 50,', b"\xff"), 0, "could not be read"),
        (lambda data: data + b'{"step": 101, "train/loss": "high", "x": [1]}\n[]\n', 0, "At step 101 of"),
        (lambda data: b'{"step": 1, "loss": 2}\n', 1, "is not the log of a paddle_lr.Run"),
        (lambda data: bytes(range(256)) * 9, 1, "is not the log of a paddle_lr.Run"),
    ],
)
def test_a_damaged_log_is_read_as_far_as_it_goes(command, tmp_path, change, code, message):
    log = shutil.copytree(STORED / "log_v1", tmp_path / "run") / "metrics.jsonl"
    log.write_bytes(change(log.read_bytes()))
    result = command("show", "run")
    assert result.code == code and message in result.out + result.err


def test_a_log_without_its_config_is_shown_without_a_plan(command, tmp_path):
    (shutil.copytree(STORED / "log_v1", tmp_path / "run") / "config.yaml").unlink()
    assert "The plan is not drawn" in command("show", "run").out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["."], "without metrics.jsonl"),
        ([STORED / "log_v1", "--epochs", 3], "no effect"),
        ([STORED / "log_v1", "b"], "does not exist"),
    ],
)
def test_a_wrong_call(command, words, message):
    result = command("show", *words)
    assert result.code == 2 and message in result.err


class Tied(nn.Layer):
    def __init__(self, dtype="float32"):
        super().__init__()
        self.norm, self.first = nn.BatchNorm1D(2), nn.Linear(2, 2)
        self.first.to(dtype=dtype)
        self.second = self.first.weight

    def forward(self, x):
        return self.norm(x) @ self.second.astype("float32") + self.first.bias.astype("float32")


def read_back(path):
    if path.endswith(".pdparams"):
        return paddle.load(path)
    with open(path, "rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        data = stream.read()
    dtypes = {"F32": "float32", "BF16": "uint16"}
    return {
        name: np.frombuffer(data[slice(*entry["data_offsets"])], dtypes[entry["dtype"]]).reshape(entry["shape"]).copy()
        for name, entry in header.items()
    }


def bits_of(model):
    return {name: tensor.numpy().tolist() for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize("file", ["model.pdparams", "model.safetensors"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "keys", [{"ema": {"decay": 0.9}}, {"name": "ScheduleFreeAdamW", "learning_rate": 0.1}], ids=["ema", "free"]
)
def test_export_gives_the_evaluated_weights_or_those_that_train(command, file, dtype, keys):
    run, model = started(config(**keys), Tied(dtype), 4, output_dir="out")
    finished(run, model)
    raw = bits_of(model)
    with run.evaluating():
        evaluated = bits_of(model)
    for options, expected, words in (([], evaluated, "the averaged weights"), (["--raw"], raw, "the weights")):
        assert f"Wrote {words} of out/step-6" in command("export", "out", file, *options).out
        new = Tied(dtype)
        assert new.set_state_dict(read_back(file)) == ([], [])
        assert bits_of(new) == expected
    assert raw != evaluated


def test_safetensors_reads_the_file(command):
    reader = pytest.importorskip("safetensors.numpy")
    run, model = started(output_dir="out")
    finished(run, model)
    command("export", "out/step-12", "model.safetensors")
    assert {name: array.tolist() for name, array in reader.load_file("model.safetensors").items()} == bits_of(model)


def test_a_trainable_only_checkpoint_gives_what_there_is_and_says_so(command):
    frozen = {"still": {"params": "weight", "frozen": True}}
    finished(*started(config(groups=frozen), output_dir="out", trainable_only=True))
    assert "lacks 1 tensor: ['weight']" in command("export", "out", "model.pdparams").out
    assert list(paddle.load("model.pdparams")) == ["bias"]
    assert "may hold the frozen weights" in command("export", "out", "model.pdparams").err


def test_a_failed_export_leaves_an_older_file(command, tmp_path):
    (tmp_path / "model.pdparams").write_text("older")
    result = command("export", ".", "model.pdparams")
    assert result.code == 1 and "not a checkpoint's folder" in result.err
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("model.pdparams", "older")]
    assert command("export", ".", "model.bin").code == 2


def test_the_version(command):
    assert command("--version").out == f"paddle-lr {paddle_lr.__version__}\n"
