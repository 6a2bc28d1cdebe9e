"""Our Triton kernels as a backend. They read tokens where they lie, and add up in place."""

import torch
from torch import Tensor

from dtensor_cp._kernels.interface import (
    Backend,
    Launch,
    Pairs,
    Scores,
)
from dtensor_cp._kernels.request import Request, declined_by_fused_kernels
from dtensor_cp._kernels.tiled.kernel import additive
from dtensor_cp._kernels.triton import attention, decode, launching
from dtensor_cp._uploads import Upload

_LARGEST_HEAD, _LARGEST_DECODED_HEAD = 128, 256


class Triton(Backend):
    name = "triton"

    def declines(self, request: Request, pairs: Pairs) -> str | None:
        if reason := declined_by_fused_kernels(request):
            return reason
        if request.hardware.capability[0] != 9 or request.hardware.flash_version:
            return "it is known to be faster only on Hopper, and only than torch's own flash kernel"
        if request.dtype == torch.float32:
            return "it takes only fp16 and bf16"
        if not request.is_plain:
            return "it takes no score_mod or dropout"
        if max(request.head_dim, request.value_dim) > _LARGEST_HEAD:
            return f"it takes heads of up to {_LARGEST_HEAD}"
        if not request.positive_scale:
            return "it needs a positive scale"
        if pairs.spans is None or pairs.key_spans is None:
            return "a row may see several runs of keys, or a key be seen by several runs of rows"
        return None

    def prepare(self, request: Request, pairs: Pairs, upload: Upload) -> list[Launch]:
        assert pairs.spans is not None and pairs.key_spans is not None
        return attention.launches_of(request, pairs.spans, pairs.key_spans, upload)

    def declines_decoding(self, q: Tensor, k: Tensor, v: Tensor, scores: Scores) -> str | None:
        if not launching.runs_on(q):
            return "it needs Triton, and a GPU of compute capability 8.0 or more"
        if q.dtype == torch.float64 or not 0 < q.size(3) <= _LARGEST_DECODED_HEAD >= v.size(3):
            return f"it takes no fp64, and heads of up to {_LARGEST_DECODED_HEAD}"
        return None

    def decode(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, cap: float | None
    ) -> tuple[Tensor, Tensor]:
        bias = None if mask is None else additive(mask, torch.float32)
        return decode.split_states(q, k, v, bias, scale, cap)
