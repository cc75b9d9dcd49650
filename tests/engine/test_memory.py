"""Peak memory is read from the kernel, in a process of its own."""

import json
import os
import sys

import pytest

from ..support import run

PROBE = """
import json, re, sys, zlib, paddle
from pathlib import Path
import paddle_lr

def megabytes(field):
    return int(re.search(field + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) / 1024

paddle.set_device("cpu")
model = paddle.nn.LayerList(paddle.nn.Linear(4096, 2560, bias_attr=False) for _ in range(4))
model.to(dtype=sys.argv[1])
for tensor in model.parameters():
    tensor.astype("float32").sum().backward()
optimizer, _ = paddle_lr.from_config({"OPTIMIZER": json.loads(sys.argv[2])}, model)
optimizer.step()
Path("/proc/self/clear_refs").write_text("5")
before = megabytes("VmRSS")
optimizer.step()
print(megabytes("VmHWM") - before)
"""
LARGEST = 40  # Megabytes, in float32.
SLACK = LARGEST / 4  # Half of the smallest copy that a step could make: one in float16.
# Left to itself, glibc keeps some freed blocks. They add to the peak, or hide a temporary that reuses them.
RETURN_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**17)}
pytestmark = [pytest.mark.skipif(sys.platform != "linux", reason="reads /proc"), pytest.mark.slow]


def growth(dtype, **section):
    written = json.dumps({"learning_rate": 0.1, "weight_decay": 0.1, **section})
    return float(run(sys.executable, "-c", PROBE, dtype, written, env=os.environ | RETURN_FREED_MEMORY))


@pytest.mark.parametrize(
    ("dtype", "masters", "tensors"), [("float32", False, 0), ("float16", True, 0.5), ("float16", False, 1.5)]
)
def test_a_step_needs_less_than_twice_the_largest_tensor(dtype, masters, tensors):
    assert growth(dtype, name="LARS", multi_precision=masters) < tensors * LARGEST + SLACK


@pytest.mark.parametrize(("name", "dtype"), [("AdamW", "float32"), ("Lamb", "float16")])
def test_a_fused_step_with_a_clip_and_an_average_makes_no_temporary(name, dtype):
    pytest.importorskip("numba")
    clip = {"name": "ClipGradByGlobalNorm", "value": 1}
    assert growth(dtype, name=name, fused=True, multi_precision=True, grad_clip=clip, ema={"decay": 0.9}) < SLACK
