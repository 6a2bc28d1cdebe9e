"""The two operators under ``flex_attention``. Unlike it, they let backward take a merged state."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch._higher_order_ops.flex_attention import flex_attention, flex_attention_backward
from torch.nn.attention.flex_attention import BlockMask

_OPTIONS = {
    "BACKEND": "TRITON",  # the decoding template fails with grouped heads and a score_mod
    "PRESCALE_QK": False,
    "ROWS_GUARANTEED_SAFE": False,
    "BLOCKS_ARE_CONTIGUOUS": False,
    "WRITE_DQ": True,
    "OUTPUT_LOGSUMEXP": True,
    "OUTPUT_MAX": False,
}


class FlexScores(NamedTuple):
    """How flex computes scores. Each function takes its tensors as further arguments."""

    score_mod: Callable[..., Tensor]
    score_tensors: Sequence[Tensor]
    block_mask: BlockMask
    mask_tensors: Sequence[Tensor]
    scale: float

    @property
    def arguments(self) -> tuple[Any, ...]:
        tensors = tuple(self.score_tensors), tuple(self.mask_tensors)
        return self.block_mask.as_tuple(), self.scale, dict(_OPTIONS), *tensors


def forward(q: Tensor, k: Tensor, v: Tensor, scores: FlexScores) -> tuple[Tensor, Tensor]:
    """Returns ``(out, lse)``, with the lse in base 2."""
    with TransformGetItemToIndex():
        return flex_attention(q, k, v, scores.score_mod, *scores.arguments)[:2]


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    scores: FlexScores,
) -> tuple[Tensor, Tensor, Tensor]:
    def joint(score: Tensor, *rest: Tensor) -> list[Tensor | None]:
        indices, grad, tensors = rest[:4], rest[4], rest[5:]
        result, pull = torch.func.vjp(lambda s: scores.score_mod(s, *indices, *tensors), score)[:2]
        return [pull(grad.to(result.dtype))[0], *[None] * (len(indices) + len(tensors))]

    tensors = q, k, v, out, lse, grad_out, grad_lse
    with TransformGetItemToIndex():
        return flex_attention_backward(*tensors, scores.score_mod, joint, *scores.arguments)[:3]  # type: ignore[arg-type]
