"""torch's memory-efficient CUDA kernel, for the tiles that no faster backend takes."""

import math
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda as backends

from dtensor_cp import _compat
from dtensor_cp._core.seeds import seeded
from dtensor_cp._kernels.interface import Upstream, additive
from dtensor_cp._kernels.request import switched_on_for_dropout
from dtensor_cp._kernels.tiled.kernel import (
    Kernel,
    Scoring,
    TileGradients,
    TileState,
    trimmed,
    widened,
    with_empty_rows,
)


class Efficient(Kernel):
    """Takes fp32 and a bias, but no grouped heads: K/V heads are repeated for it."""

    def accepts(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> bool:
        if scoring.bias is not None and scoring.bias.dtype not in (torch.bool, q.dtype):
            return False  # it would round the bias
        if scoring.dropout_p and scoring.bias is not None and scoring.bias.dtype != torch.bool:
            return False  # a recomputation may find that it is learned, and must drop alike
        if scoring.scale <= 0:
            return False
        # torch is asked about the inputs as the kernel will get them, and about backward too.
        with torch.inference_mode(False), torch.enable_grad():
            size = _common_head_size(q, v)
            q, k, v = (_probe(t, (*q.shape[:2], t.size(2), size)) for t in (q, k, v))
            call = backends.SDPAParams(q, k, v, None, scoring.dropout_p, scoring.causal, False)
            with switched_on_for_dropout(scoring.dropout_p):
                return backends.can_use_efficient_attention(call)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> TileState:
        inputs, bias = _prepared(q, k, v, scoring)
        with seeded(q.device, scoring.seed) if scoring.dropout_p else nullcontext():
            out, lse, seed, offset = _compat.efficient_attention(
                *inputs, bias, True, scoring.dropout_p, scoring.causal, scale=scoring.scale
            )
        saved = (lse.size(-1), seed, offset)  # the lse comes padded
        return with_empty_rows(out[..., : v.size(-1)], lse[..., : q.size(2)], bias, saved)

    def backward(
        self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, upstream: Upstream, saved: Any
    ) -> TileGradients:
        padded_rows, seed, offset = saved
        inputs, bias = _prepared(q, k, v, scoring)
        # It assumes that the output lies in memory as [batch, rows, heads, head_dim].
        grad_out, out = (
            widened(t, inputs[0].size(-1)).transpose(1, 2).contiguous().transpose(1, 2)
            for t in (upstream.grad_out, upstream.out)
        )
        lse = F.pad(upstream.lse, (0, padded_rows - q.size(2)), value=math.inf).contiguous()
        options = (seed, offset, scoring.dropout_p, [True, True, True, False], scoring.causal)
        dq, dk, dv, _ = _compat.efficient_attention_backward(
            grad_out, *inputs, bias, out, lse, *options, scale=scoring.scale
        )
        if k.size(1) != q.size(1):
            dk, dv = (g.unflatten(1, (k.size(1), -1)).sum(2, dtype=torch.float32) for g in (dk, dv))
        return trimmed((dq, dk, dv), q, v)


EFFICIENT = Efficient()


def _prepared(
    q: Tensor, k: Tensor, v: Tensor, scoring: Scoring
) -> tuple[list[Tensor], Tensor | None]:
    if (group := q.size(1) // k.size(1)) > 1:
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    inputs = [_aligned(tensor, _common_head_size(q, v)) for tensor in (q, k, v)]
    if scoring.bias is None:
        return inputs, None
    keys = k.size(2)
    bias = additive(scoring.bias, q.dtype).expand(-1, -1, -1, keys)
    # Each row of the bias must start at an aligned address.
    rows = bias.new_empty((*bias.shape[:-1], keys + -keys % 16))[..., :keys].copy_(bias)
    return inputs, rows.expand(*q.shape[:-1], keys)


def _common_head_size(q: Tensor, v: Tensor) -> int:
    size = max(q.size(-1), v.size(-1))
    return size + -size % 8


def _aligned(tensor: Tensor, head_size: int) -> Tensor:
    tensor = widened(tensor, head_size)
    if any(step % 8 for step in (tensor.storage_offset(), *tensor.stride()[:-1])):
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor


def _probe(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    return like.new_empty(shape[-1]).expand(shape).requires_grad_()
