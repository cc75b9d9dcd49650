"""Windows, macOS and a full disk, all simulated on this system."""

import errno
import fcntl
import io
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

import paddle_lr
from paddle_lr.checkpoint import disk

from .run.small import config, finished, names_in, started
from .support import ROOT, run


@pytest.fixture
def system(monkeypatch):
    monkeypatch.setattr(disk.time, "sleep", lambda _: None)
    return lambda name: monkeypatch.setattr(disk, "sys", SimpleNamespace(platform=name))


def held_by_a_scanner(function, times):
    refusals = {}

    def call(path, *others, **options):
        refusals[path] = refusals.get(path, 0) + 1
        if refusals[path] <= times and Path(path).name in ("checkpoint.json", ".config.yaml"):
            raise PermissionError(errno.EACCES, "Access is denied", str(path))
        return function(path, *others, **options)

    return call


def test_a_save_waits_for_a_scanner_on_windows(tmp_path, system, monkeypatch):
    system("win32")
    monkeypatch.setattr(os, "replace", held_by_a_scanner(os.replace, 3))
    monkeypatch.setattr(Path, "unlink", held_by_a_scanner(Path.unlink, 3))
    finished(*started(output_dir=tmp_path, keep=1))
    assert names_in(tmp_path) == ["step-12"] and (tmp_path / "config.yaml").exists()


def test_it_does_not_wait_for_ever(tmp_path, system, monkeypatch):
    system("win32")
    monkeypatch.setattr(os, "replace", held_by_a_scanner(os.replace, 100))
    with pytest.raises(PermissionError, match="checkpoint"):
        disk.replace(tmp_path / "checkpoint.json", tmp_path / "other")


@pytest.mark.parametrize("is_supported", [True, False])
def test_macos_flushes_the_drives_cache(tmp_path, system, monkeypatch, is_supported):
    system("darwin")
    run, model = started()
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", full := mock.Mock(side_effect=None if is_supported else OSError))
    monkeypatch.setattr(os, "fsync", plain := mock.Mock())
    paddle_lr.save_checkpoint(tmp_path, model=model, optimizer=run.optimizer)
    assert {call.args[1] for call in full.call_args_list} == {51}
    assert plain.call_count == (0 if is_supported else full.call_count)


@pytest.mark.parametrize("failing", [(Path, "write_text"), (os, "fsync")])
def test_a_full_disk_names_the_path_and_keeps_the_checkpoint(tmp_path, failing):
    run, model = started()
    parts = {"model": model, "optimizer": run.optimizer}
    paddle_lr.save_checkpoint(tmp_path, **parts, extra="first")
    full = OSError(errno.ENOSPC, "No space left on device")
    with mock.patch.object(*failing, side_effect=full), pytest.raises(OSError, match=f"{tmp_path}.*No space left"):
        paddle_lr.save_checkpoint(tmp_path, **parts, extra="second")
    assert paddle_lr.load_checkpoint(tmp_path, **parts) == "first"


def test_a_run_prints_to_a_gbk_console(monkeypatch):
    monkeypatch.setattr(sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), "gbk"))
    started(config(groups={"偏置ß": {"params": "bias"}}))
    assert "偏置\\xdf" in console.buffer.getvalue().decode("gbk")


# Paddle and the lock's library have chosen their ways by now. All of ours is imported afterwards.
AS_ON_WINDOWS = """
import mmap, os, signal, sys, types, fasteners, matplotlib.figure, paddle
sys.modules.update(fcntl=None, termios=None, pwd=None, resource=None)
signal.SIGBREAK = signal.SIGUSR2
for module, names in [(signal, "pthread_sigmask siginterrupt SIGKILL SIGHUP"), (os, "fork killpg getuid setsid execv")]:
    for name in names.split():
        delattr(module, name)
from paddle_lr.checkpoint import disk
disk.sys = types.SimpleNamespace(platform="win32")
"""
BREAK = """
from tests.run.small import finished, loss_of, started
run, model = started(output_dir=sys.argv[1])
try:
    for batch in run:
        run.backward(loss_of(model, batch))
        if run.step == 2:
            signal.raise_signal(signal.SIGBREAK)
except SystemExit:
    print("stopped at", run.step, finished(*started(output_dir=sys.argv[1])) == finished(*started()))
"""
COMMANDS = """
from paddle_lr.cli.main import main
for words in ([sys.argv[1]], ["examples/quickstart.yaml", "--iters-per-epoch", "10"]):
    assert main(["show", *words]) == 0
open(script := sys.argv[1] + "/train.py", "w").write("print('in the script'); raise SystemExit(7)")
try:
    main(["run", script])
except SystemExit as stop:
    print("code", stop.code)
"""


@pytest.mark.slow
@pytest.mark.once
def test_ctrl_break_the_lock_and_the_commands_need_nothing_from_posix(tmp_path):
    options = {"cwd": ROOT, "env": os.environ | {"PYTHONIOENCODING": "gbk"}, "encoding": "gbk"}
    output = run(sys.executable, "-c", AS_ON_WINDOWS + BREAK + COMMANDS, tmp_path, **options)
    assert "stopped at 2 True" in output and "At step 12 of 12" in output and "in the script\ncode 7" in output
    assert "\\u" not in output
