"""What can be checked about the GPU without one. `make test-gpu-build` installs what these tests need."""

import re
from contextlib import nullcontext
from unittest import mock

import paddle
import pytest

from paddle_lr.optim.engine import backends, tensor_ops
from paddle_lr.optim.kernels.arguments import DTYPES
from paddle_lr.optim.kernels.formula import AVERAGE

from .rules import each_case
from .tensors import backward, parameter
from .test_kernels import LAYOUTS

pytestmark = pytest.mark.skipif(not paddle.is_compiled_with_cuda(), reason="needs Paddle's GPU build")
COUNTED_DTYPES = ("float16", "bfloat16", "float32", "float64")
KERNEL_OF_OP = {
    "assign_out": "assign",
    "elementwise_add": "add",
    "elementwise_div": "divide",
    "elementwise_min": "minimum",
    "elementwise_mul": "multiply",
    "fill_constant": "full",
    "reshape2": "reshape",
    "matmul_v2": "matmul",
    "reduce_sum": "sum",
    "elementwise_sub": "subtract",
    "elementwise_max": "maximum",
    "transfer_dtype": "cast",
}


def kernels_called(action):
    """Each kernel that `action` calls, with its dtype, from Paddle's own count."""
    paddle.base.core.clear_low_precision_op_list()
    paddle.set_flags({"FLAGS_low_precision_op_list": 1})
    try:
        action()
    finally:
        paddle.set_flags({"FLAGS_low_precision_op_list": 0})
    return {
        (KERNEL_OF_OP.get(op.rstrip("_"), op.rstrip("_")), dtype)
        for op, counts in paddle.base.core.get_low_precision_op_list().items()
        for dtype, count in zip(COUNTED_DTYPES, counts.split(","))
        if int(count)
    }


def has_gpu_kernel(name, dtype):
    keys = paddle.base.core._get_registered_phi_kernels("all")[name]
    return any(re.fullmatch(rf"\(GPU, .*, {dtype}\)", key) for key in keys)


@each_case
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("masters", [False, True])
def test_every_op_of_a_step_has_a_gpu_kernel(case, dtype, masters, monkeypatch):
    monkeypatch.setattr(tensor_ops, "cpu_truncates_to_bfloat16", lambda: False)  # Only the ops matter here.
    parameters = [parameter([1, 2], dtype), *(parameter([[1, 2]], dtype) for _ in range(4))]
    backward(parameters, [[1, 1], *[[[1, 1]]] * 4])
    optimizer = case.built(0.1, parameters, False, multi_precision=masters)
    optimizer._multi_precision |= optimizer.updater.first_member.keeps_average  # That rule needs them.
    called = kernels_called(optimizer.step)
    assert {"concat", "sgd", "scale"} <= {name for name, _ in called}
    assert [kernel for kernel in called if not has_gpu_kernel(*kernel)] == []


def test_a_compiler_that_is_missing_shows_at_once(monkeypatch):
    launcher = mock.MagicMock(**{"compile.side_effect": OSError("no libnvrtc"), "active.return_value": nullcontext()})
    monkeypatch.setattr(backends, "backend_for", lambda _: launcher)
    with pytest.raises(RuntimeError, match=r"no libnvrtc\. Install the CUDA toolkit"):
        backends.require_kernel(mock.Mock(), AVERAGE, LAYOUTS[0])
