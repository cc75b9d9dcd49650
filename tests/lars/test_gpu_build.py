"""What can be checked about the GPU without one. `make test-gpu-build` installs what these tests need."""

import ctypes
import re
from pathlib import Path

import paddle
import pytest

from paddle_lr import LARS
from paddle_lr.optim.kernels.arguments import DTYPES
from paddle_lr.optim.lars import tensor_ops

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


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("masters", [False, True])
def test_every_op_of_a_step_has_a_gpu_kernel(dtype, masters, monkeypatch):
    monkeypatch.setattr(tensor_ops, "cpu_truncates_to_bfloat16", lambda: False)  # Only the ops matter here.
    parameters = [parameter([[1, 2]], dtype), parameter([1, 2], dtype)]
    backward(parameters, [[[1, 1]], [1, 1]])
    called = kernels_called(LARS(0.1, 0.9, parameters, 0.1, trust_clip=True, multi_precision=masters).step)
    assert {"squared_l2_norm", "sgd", "scale", "where"} <= {name for name, _ in called}
    assert [kernel for kernel in called if not has_gpu_kernel(*kernel)] == []


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
def test_the_kernels_compile_with_nvrtc(layout, architecture):
    import nvidia.cuda_nvrtc

    from paddle_lr.optim.kernels.cuda import OPTIONS, source

    nvrtc = ctypes.CDLL(str(Path(nvidia.cuda_nvrtc.__path__[0], "lib", "libnvrtc.so.12")))
    program, size, log = ctypes.c_void_p(), ctypes.c_size_t(), ctypes.create_string_buffer(2**20)
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source(layout).encode(), b"lars.cu", 0, None, None)
    options = [option.encode() for option in (*OPTIONS, f"--gpu-architecture={architecture}")]
    status = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcGetCUBINSize(program, ctypes.byref(size))
    assert (status, log.value.decode()) == (0, "")
    assert size.value > 0
