"""A second device, which needs no hardware. Import this before Paddle, which looks for devices as it is imported."""

import os
import shutil
import subprocess
import sys
import tempfile
import warnings
import zlib  # noqa: F401  Paddle 2.6 breaks a zlib that is loaded after it.
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest

SECOND = "host"


def build(folder):
    """Compile the plugin, and give the environment in which Paddle takes it. Without a compiler that is empty."""
    if sys.platform != "linux" or not shutil.which("c++"):
        return {}
    headers = Path(find_spec("paddle").origin).with_name("include")
    source, library = Path(__file__).with_name("host_device.cc"), Path(folder, "libhost.so")
    subprocess.run(["c++", "-shared", "-fPIC", "-std=c++17", f"-I{headers}", source, "-o", library], check=True)
    return {"CUSTOM_DEVICE_ROOT": str(folder)}


# The processes that tests start do not inherit it.
with tempfile.TemporaryDirectory() as _folder, mock.patch.dict(os.environ, build(_folder)), warnings.catch_warnings():
    warnings.simplefilter("ignore")
    import paddle

paddle.set_device("cpu")
DEVICES = ["cpu", SECOND, *(["gpu"] if paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count() else [])]


@contextmanager
def on(device):
    if device == SECOND and SECOND not in (paddle.device.get_all_custom_device_type() or ()):
        pytest.skip("the second device needs Linux and a C++ compiler")
    before = paddle.get_device()
    flags = paddle.get_flags("FLAGS_use_stride_kernel")
    paddle.set_device(device)
    if device == SECOND:  # The gradient of a view has no fallback to the CPU.
        paddle.set_flags(dict.fromkeys(flags, False))
    # A trainer of an earlier test may have named generators there, which exist only on its device.
    tracker = paddle.distributed.fleet.meta_parallel.get_rng_state_tracker()
    try:
        with mock.patch.multiple(tracker, states_={}, seeds_=set()):
            yield
    finally:
        paddle.set_flags(flags)
        paddle.set_device(before)


def enabled_scaler(**options):
    """A GradScaler that is on. One that is made on the CPU turns itself off, and so does one after bfloat16."""
    with on(SECOND if paddle.get_device() == "cpu" else paddle.get_device()):
        paddle.amp.grad_scaler.amp_global_state().amp_dtype = "float16"
        scaler = paddle.amp.GradScaler(**options)
    # Its tensors would draw a CPU test's gradients onto the second device.
    vars(scaler).update(
        {key: paddle.to_tensor(value.numpy()) for key, value in vars(scaler).items() if paddle.is_tensor(value)}
    )
    return scaler


def skip_if_second(lacks):
    if paddle.get_device().startswith(SECOND):
        pytest.skip(f"the second device has no {lacks}")
