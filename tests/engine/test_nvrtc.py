"""The CUDA kernels compile without a warning. That needs only the package `nvidia-cuda-nvrtc-cu12`, and no GPU."""

import ctypes
from pathlib import Path

import pytest

from paddle_lr.optim.kernels.arguments import DTYPES, Layout
from paddle_lr.optim.kernels.cuda_source import OPTIONS, norm_source, step_source
from paddle_lr.optim.kernels.formula import AVERAGE
from paddle_lr.optim.rules import orthogonal

from .test_kernels import ADJUSTED_SGD, COMPACT_LAYOUTS, LAYOUTS, OUTPUT_LAYOUTS, RULES

cuda_nvrtc = pytest.importorskip("nvidia.cuda_nvrtc")
SOURCES = {
    f"{name} {layout}": step_source(rule.formula, layout)
    for name, rule in RULES.items()
    for layout in LAYOUTS + COMPACT_LAYOUTS
}
SOURCES |= {f"direction {layout}": step_source(orthogonal.DIRECTION, layout) for layout in OUTPUT_LAYOUTS}
SOURCES |= {"adjusted": step_source(ADJUSTED_SGD, LAYOUTS[0])}
SOURCES |= {f"average {dtype}": step_source(AVERAGE, Layout(Layout(dtype, dtype).real, dtype)) for dtype in DTYPES}
SOURCES |= {f"norm {dtype}": norm_source(dtype) for dtype in DTYPES}


@pytest.mark.parametrize("kernel", SOURCES)
@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
def test_the_kernels_compile_with_nvrtc(kernel, architecture):
    nvrtc = ctypes.CDLL(str(Path(cuda_nvrtc.__path__[0], "lib", "libnvrtc.so.12")))
    program, size, log = ctypes.c_void_p(), ctypes.c_size_t(), ctypes.create_string_buffer(2**20)
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), SOURCES[kernel].encode(), b"kernel.cu", 0, None, None)
    options = [option.encode() for option in (*OPTIONS, f"--gpu-architecture={architecture}")]
    status = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcGetCUBINSize(program, ctypes.byref(size))
    assert (status, log.value.decode()) == (0, "")
    assert size.value > 0
