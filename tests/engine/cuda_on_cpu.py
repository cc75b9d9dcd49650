"""A stand-in for CuPy that compiles the real CUDA source with g++ and runs it on host memory.

It checks the kernels' indexing and arithmetic and the launcher's arguments. It says nothing about races or speed.
"""

import ctypes
import importlib.util
import re
import subprocess
import sys
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np


class _Array(np.ndarray):
    @property
    def data(self):
        return SimpleNamespace(ptr=self.ctypes.data)


def load_cuda_kernels(folder):
    @cache
    def compiled(source):
        library = folder / f"{abs(hash(source))}.so"
        exports = "".join(
            f"\nEXPORT({name})"
            for name in re.findall(
                r"__global__ void (\w+)",
                source if "ADAPTS 1" in source else re.sub(r"(?s)#if ADAPTS.*?#endif", "", source),
            )
        )
        # A misaligned vector access is a fault on a GPU, and so it is here.
        checks = ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
        header = Path(__file__).with_suffix(".h")
        command = [
            "g++",
            "-std=c++14",
            "-shared",
            "-fPIC",
            *checks,
            "-include",
            header,
            "-x",
            "c++",
            "-",
            "-o",
            library,
        ]
        subprocess.run(command, input=source + exports, text=True, check=True)
        return ctypes.CDLL(str(library))

    def raw_kernel(source, name, options):
        def launch(grid, block, arguments):
            cells = [np.array(value.ctypes.data if isinstance(value, np.ndarray) else value) for value in arguments]
            addresses = (ctypes.c_void_p * len(cells))(*(cell.ctypes.data for cell in cells))
            getattr(compiled(source), f"run_{name}")(*grid, *block, addresses)

        launch.compile = lambda: compiled(source)
        return launch

    cuda = SimpleNamespace(Device=nullcontext, Stream=None, ExternalStream=nullcontext)
    cupy = SimpleNamespace(RawKernel=raw_kernel, asarray=np.array, asnumpy=np.array, empty=np.empty, cuda=cuda)
    cupy.zeros = lambda *arguments: np.zeros(*arguments).view(_Array)
    spec = importlib.util.find_spec("paddle_lr.optim.kernels.cuda")
    module = importlib.util.module_from_spec(spec)
    with mock.patch.dict(sys.modules, cupy=cupy):
        spec.loader.exec_module(module)
    return module
