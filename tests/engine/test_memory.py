"""Peak memory is read from the kernel, in a process of its own."""

import sys

import pytest

from ..support import run

PROBE = """
import re, sys, paddle
from pathlib import Path
from paddle_lr import LARS

def megabytes(field):
    return int(re.search(field + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) / 1024

paddle.set_device("cpu")
model = paddle.nn.LayerList(paddle.nn.Linear(4096, 2560, bias_attr=False) for _ in range(4))
model.to(dtype=sys.argv[1])
for tensor in model.parameters():
    tensor.astype("float32").sum().backward()
optimizer = LARS(0.1, 0.9, model.parameters(), 0.1, multi_precision=sys.argv[2] == "True")
optimizer.step()
Path("/proc/self/clear_refs").write_text("5")
before = megabytes("VmRSS")
optimizer.step()
print(megabytes("VmHWM") - before)
"""
LARGEST = 40  # Megabytes, in float32.


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("dtype", "masters", "tensors"), [("float32", False, 0), ("float16", True, 1), ("float16", False, 1.5)]
)
def test_a_step_needs_less_than_twice_the_largest_tensor(dtype, masters, tensors):
    assert float(run(sys.executable, "-c", PROBE, dtype, masters)) < tensors * LARGEST + 4
