"""Our Triton kernel for decoding, as a backend."""

import torch
from torch import Tensor

from dtensor_cp._kernels.interface import Backend, Scores
from dtensor_cp._kernels.tiled.kernel import additive
from dtensor_cp._kernels.triton import decode, launching

_LARGEST_HEAD = 256


class Triton(Backend):
    name = "triton"

    def declines_decoding(self, q: Tensor, k: Tensor, v: Tensor, scores: Scores) -> str | None:
        if not launching.runs_on(q):
            return "it needs Triton, and a GPU of compute capability 8.0 or more"
        if q.dtype == torch.float64 or not 0 < q.size(3) <= _LARGEST_HEAD >= v.size(3):
            return f"it takes no fp64, and heads of up to {_LARGEST_HEAD}"
        return None

    def decode(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, cap: float | None
    ) -> tuple[Tensor, Tensor]:
        bias = None if mask is None else additive(mask, torch.float32)
        return decode.split_states(q, k, v, bias, scale, cap)
