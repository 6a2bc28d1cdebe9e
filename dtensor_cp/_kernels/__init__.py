"""Attention over one tile, on one device. Needs no process group."""

from torch import Tensor

from dtensor_cp._kernels import cuda
from dtensor_cp._kernels.chunked import CHUNKED
from dtensor_cp._kernels.cpu import CPU_FLASH
from dtensor_cp._kernels.interface import Kernel, Scoring


def choose_kernel(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Kernel:
    """The fastest kernel that takes these inputs."""
    return next(kernel for kernel in _candidates(q, scoring) if kernel.accepts(q, k, v, scoring))


def _candidates(q: Tensor, scoring: Scoring) -> list[Kernel]:
    if scoring.fusable and q.device.type == "cpu":
        return [CPU_FLASH, CHUNKED]
    if scoring.fusable and q.device.type == "cuda":
        return [*cuda.fastest_first(q.device), CHUNKED]
    return [CHUNKED]
