"""Compiles our CPU kernels on first use. They need no header of torch's."""

import ctypes
from functools import cache
from pathlib import Path

import torch

from dtensor_cp._kernels.native import compiling

_SOURCE = Path(__file__).with_name("kernels.cpp")
_FLAGS = "-std=c++17 -O2 -fopenmp -fno-exceptions -ffp-contract=fast -mfma -mf16c"
# Never -march=native: machines of several kinds may share a home directory.
_TARGETS = {"AVX2": "-mavx2 -DLANES=8", "AVX512": "-mavx512f -mavx512dq -DLANES=16"}


@cache
def kernels() -> ctypes.CDLL | None:
    """None where there is no compiler, or no kernel for the processor."""
    target, compiler = _TARGETS.get(torch.backends.cpu.get_cpu_capability()), compiling.compiler()
    if target is None or compiler is None:
        return None
    return recipe(compiler, target).built_or_warning("CPU kernels")


def recipe(compiler: str, target: str) -> compiling.Recipe:
    return compiling.Recipe(compiler, _SOURCE, f"{_FLAGS} {target}".split())
