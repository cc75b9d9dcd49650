"""Runs of 16 updates in 4 epochs."""

import json
import logging
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from paddle_lr.config.timeline import Timeline
from paddle_lr.integrations.suite_scripts.guard import Takeovers
from paddle_lr.integrations.suite_scripts.takeover import Host, Takeover

SCRIPTS = Path(__file__).with_name("scripts")
OURS = ("-m", "paddle_lr", "run")
# The head has three times the rate 0.016, 0.015, ... 0.001.
SECTION = {
    "name": "SGD",
    "learning_rate": {"name": "WarmupLinear", "learning_rate": 0.016},
    "groups": {"head": {"params": "head.*", "learning_rate": {"ref": "default", "scale": 3}}},
}
RATES = np.arange(16, 0, -1)[:, None] * [0.001, 0.003]
LARS = {**SECTION, "name": "LARS", "eta": 0.5, "weight_decay": 0.1}


class Result(NamedTuple):
    weights: np.ndarray
    log: str

    @property
    def moves(self):
        return -np.diff(self.weights, axis=0)


def about(expected):
    return pytest.approx(np.asarray(expected), abs=3e-7)


def started(folder, *words):
    """PaddleVideo ends its whole process group on a signal."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    return subprocess.run([sys.executable, *map(str, words)], cwd=folder, timeout=300, **options)


def trained(folder, suite, config, *arguments, done=0, prefix=OURS):
    (folder / "config.yml").write_text(json.dumps(config))
    result = started(folder, *prefix, SCRIPTS / f"train_{suite}.py", "config.yml", done, *arguments)
    assert result.returncode == 0, result.stdout
    return Result(np.array(json.loads((folder / "weights0.json").read_text())), result.stdout)


def taken_over(section, model, batches, epochs=1):
    """The optimizer and the scheduler that a script in this process would get."""
    host = Host(Timeline.given(batches, epochs), 1, logging.getLogger("suite"), None)
    takeover = Takeover(Takeovers(), {"OPTIMIZER": section}, host)
    return takeover.build(model), takeover.scheduler


def options_in(log, code):
    """The options that the log offers for the finding with this code."""
    line = next(line for line in log.splitlines() if f"[{code}]" in line)
    return shlex.split(line.partition("add after `paddle-lr run`: ")[2])
