"""Attention over one tile, on one device. Needs no process group."""

import math

from torch import Tensor

from dtensor_cp._kernels import cuda
from dtensor_cp._kernels.chunked import CHUNKED
from dtensor_cp._kernels.cpu import CPU_FLASH, LARGEST_TRIANGLE
from dtensor_cp._kernels.flex import FLEX
from dtensor_cp._kernels.interface import Kernel, Scoring
from dtensor_cp.masks._base import LONGEST_JOINED_DOCUMENT

_CPU_CALL = 2_600_000  # what a call costs, in pairs times batch, heads and head size


def choose_kernel(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Kernel:
    """The fastest kernel that takes these inputs."""
    return next(kernel for kernel in _candidates(q, scoring) if kernel.accepts(q, k, v, scoring))


def joining_limits(q: Tensor, k: Tensor, v: Tensor) -> tuple[int, int]:
    """The longest document that should share a call with its neighbours, and their most tokens."""
    if q.device.type == "cuda" and cuda.VARLEN.accepts(q, k, v, Scoring(1.0)):
        return LONGEST_JOINED_DOCUMENT, q.size(2)
    if q.device.type != "cpu":
        return 0, 0
    # The hidden pairs between the documents are computed too, and must cost less than a call.
    side = min(math.isqrt(_CPU_CALL // max(q[:, :, :1].numel(), 1)), LARGEST_TRIANGLE)
    return side, side


def _candidates(q: Tensor, scoring: Scoring) -> list[Kernel]:
    if scoring.fusable and q.device.type == "cpu":
        return [CPU_FLASH, CHUNKED]
    if q.device.type == "cuda" and scoring.documents:
        return [cuda.VARLEN, CHUNKED]
    if q.device.type == "cuda":
        return [*(cuda.fastest_first(q.device) if scoring.fusable else [FLEX]), CHUNKED]
    return [CHUNKED]
