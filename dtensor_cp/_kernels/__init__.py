"""Attention over one tile, on one device. Needs no process group."""

from torch import Tensor

from dtensor_cp._kernels import cuda
from dtensor_cp._kernels.chunked import CHUNKED
from dtensor_cp._kernels.cpu import CPU_FLASH
from dtensor_cp._kernels.interface import Kernel, Scoring


def choose_kernel(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Kernel:
    """The fastest kernel that takes these inputs."""
    if scoring.fusable:
        fused = {"cpu": lambda _: [CPU_FLASH], "cuda": cuda.fastest_first}.get(q.device.type)
        for kernel in fused(q.device) if fused else ():
            if kernel.accepts(q, k, v, scoring):
                return kernel
    return CHUNKED
