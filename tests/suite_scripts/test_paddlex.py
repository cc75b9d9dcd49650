"""PaddleX's real engine and runner. Its checkout of PaddleDetection is a stand-in around the real trainer."""

import importlib.util
import json
import sys
from pathlib import Path

import numpy as np
import pytest

from ..support import run_isolated
from .running import OURS, RATES, SCRIPTS, SECTION, about, options_in, started

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("paddlex"), reason="run `make test-suites`")
TRAIN = f"""
import json, os, runpy, sys, yaml
with open(sys.argv[sys.argv.index("--config") + 1]) as file:
    config = yaml.safe_load(file)
name = f"config{{os.getpid()}}.yml"
with open(name, "w") as file:
    json.dump({{key: config[key] for key in ("epoch", "LearningRate", "OptimizerBuilder")}}, file)
sys.argv[1:] = [name, "0"]
sys.path.insert(0, {str(SCRIPTS)!r})
runpy.run_path({str(SCRIPTS / "train_detection.py")!r}, run_name="__main__")
"""
MAIN = """
import paddlex.repo_apis.PaddleDetection_api
from paddlex.engine import Engine
Engine().run()
"""
SUITES_CONFIG = {
    "epoch": 300,
    "LearningRate": {
        "base_lr": 1,
        "schedulers": [
            {"name": "PiecewiseDecay", "milestones": [1], "gamma": [1]},
            {"name": "LinearWarmup", "start_factor": 1, "steps": 1},
        ],
    },
    "OptimizerBuilder": {"optimizer": {"type": "SGD"}, "regularizer": False},
    **{key: {} for key in ("TrainReader", "EvalReader", "TrainDataset", "EvalDataset", "TestDataset")},
}
FILE = {
    "Global": {"model": "PicoDet-S", "mode": "train", "dataset_dir": ".", "device": "gpu:0,1,2,3", "output": "output"},
    "Train": {
        **{"num_classes": 1, "epochs_iters": 4, "batch_size": 1, "learning_rate": 0.02},
        **dict.fromkeys(("warmup_steps", "pretrain_weight_path", "resume_path", "log_interval", "eval_interval")),
        "basic_config_path": "suite.yaml",
    },
    "Evaluate": {},
}


@pytest.fixture
def paddlex(tmp_path, monkeypatch):
    """Run PaddleX's `main.py` under our command, and give the process."""
    (tmp_path / "suite/tools").mkdir(parents=True)
    for name, text in {"suite/tools/train.py": TRAIN, "main.py": MAIN, "suite.yaml": json.dumps(SUITES_CONFIG)}.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setenv("PADDLE_PDX_PADDLEDETECTION_PATH", str(tmp_path / "suite"))
    monkeypatch.setenv("PADDLE_PDX_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PADDLE_PDX_DISABLE_MODEL_SOURCE_CHECK", "True")

    def start(ours=OURS, theirs=(), name="model.yaml", **keys):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(json.dumps(FILE | keys))
        return started(tmp_path, *ours, "main.py", "-c", name, "-o", "Global.device=cpu", *theirs)

    return start


def moves(folder, rank=0):
    return -np.diff(json.loads(Path(folder, f"suite/weights{rank}.json").read_text()), axis=0)


def test_its_file_and_both_kinds_of_option_reach_the_suite(tmp_path, paddlex):
    ours = (*OURS, "-o", "OPTIMIZER.groups.body={params: body.*, frozen: 1 epoch}")
    result = paddlex(ours, ["-o", "Train.learning_rate=0.01"], OPTIMIZER={"groups": SECTION["groups"]})
    assert result.returncode == 0, result.stdout
    assert moves(tmp_path) == about([[0, 0.03]] * 4 + [[0.01, 0.03]] * 12)


def test_a_section_with_a_name_replaces_its_rate(tmp_path, paddlex):
    result = paddlex(OPTIMIZER=SECTION)
    assert moves(tmp_path) == about(RATES) and "Train.learning_rate: has no effect" in result.stdout


def test_a_dry_run_of_a_shipped_file_offers_options_and_leaves_the_output_alone(tmp_path, paddlex):
    name = "paddlex/configs/modules/object_detection/PicoDet-S.yaml"
    result = paddlex((*OURS, "--dry-run"), name=f"checkout/{name}")
    assert result.returncode == 0 and "This was a dry run" in result.stdout, result.stdout
    assert options_in(result.stdout, "small-batch") == ["-o", "OPTIMIZER.learning_rate=0.005"]
    assert len(moves(tmp_path)) == 0 and not (tmp_path / "output").exists()


def test_find(tmp_path, paddlex, monkeypatch):
    monkeypatch.setenv("BATCH_SIZE", "4")
    result = paddlex(("-m", "paddle_lr", "find"))
    assert result.returncode == 0 and "-o OPTIMIZER.learning_rate=0." in result.stdout, result.stdout
    assert not (tmp_path / "output").exists()


def test_our_error_in_the_child_is_the_last_line(paddlex):
    result = paddlex(OPTIMIZER={"fussed": True})
    assert result.returncode == 1 and "OPTIMIZER.fussed" in result.stdout.splitlines()[-1]


def test_another_mode_is_refused(paddlex):
    result = paddlex(theirs=["-o", "Global.mode=check_dataset"])
    assert result.returncode == 1 and "-o Global.mode=train" in result.stdout and "Traceback" not in result.stdout


def test_a_time_series_is_refused_before_it_trains(tmp_path, paddlex):
    (tmp_path / "main.py").write_text(
        "from paddlex.repo_apis.PaddleTS_api.ts_base.runner import TSRunner\n"
        "TSRunner('suite').train('suite.yaml', [], 'cpu', None, 'output')"
    )
    result = paddlex()
    assert result.returncode == 1 and "PaddleTS (time series)" in result.stdout, result.stdout
    assert not list(tmp_path.glob("suite/config*"))


def test_accumulate_sets_the_key_of_paddleclas(tmp_path, paddlex):
    (tmp_path / "suite/tools/train.py").write_text("import sys; print('got', *sys.argv[-2:]); sys.exit(3)")
    (tmp_path / "main.py").write_text(
        "from paddlex.repo_apis.PaddleClas_api.cls.runner import ClsRunner\n"
        "ClsRunner('suite').train('suite.yaml', [], 'cpu', None, 'output')"
    )
    assert "got -o Global.update_freq=4" in paddlex((*OURS, "-o", "OPTIMIZER.accumulate=4")).stdout


@pytest.mark.usefixtures("paddlex")
def test_the_launcher_starts_our_command_on_each_device(tmp_path):
    (tmp_path / "suite.yaml").write_text(json.dumps(SUITES_CONFIG | {"epoch": 4}))
    (tmp_path / "main.py").write_text(
        "from paddlex.repo_apis.PaddleDetection_api.object_det.runner import DetRunner\n"
        "class OnCpus(DetRunner):\n"
        "    def distributed(self, *args, **kwargs):\n"
        "        words, env = super().distributed(*args, **kwargs)\n"
        "        return [*words[:3], '--nproc_per_node', '2', '--host', '127.0.0.1'], env\n"
        "OnCpus('suite').train('../suite.yaml', [], 'gpu:0,1', None, 'output')"
    )
    section = {**SECTION, "scale_lr": {"reference_batch_size": 1}}
    run_isolated(tmp_path, sys.executable, *OURS, "-o", f"OPTIMIZER={json.dumps(section)}", "main.py")
    assert moves(tmp_path, 0) == about(2 * RATES) and moves(tmp_path, 1) == about(2 * RATES)
