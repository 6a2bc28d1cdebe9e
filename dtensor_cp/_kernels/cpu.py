"""torch's fused flash kernel for the CPU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._kernels.interface import (
    Gradients,
    Kernel,
    Scoring,
    State,
    Upstream,
    additive,
    trimmed,
    widened,
    with_empty_rows,
)
from dtensor_cp._states import empty_state, merge_into, wide

_LARGEST_TRIANGLE = 192


class CpuFlash(Kernel):
    """Runs half precision in fp32, so that no partial result is rounded."""

    def accepts(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> bool:
        # It scales after it has put -inf above the diagonal, so the scale must be positive.
        return not scoring.dropout_p and scoring.scale > 0

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> State:
        inputs, bias = _prepared(scoring, q, k, v)

        def run(rows: slice, keys: slice, causal: bool) -> tuple[Tensor, Tensor]:
            parts = (t[:, :, at] for t, at in zip(inputs, (rows, keys, keys), strict=True))
            return _compat.cpu_flash(*parts, 0.0, causal, attn_mask=bias, scale=scoring.scale)

        pieces = _pieces(q.size(2), scoring.causal)
        if len(pieces) == 1:
            out, lse = run(*pieces[0])
        else:
            out, lse = empty_state(inputs[0], inputs[0].size(-1))
            for rows, keys, causal in pieces:
                merge_into(out[:, :, rows], lse[:, :, rows], *run(rows, keys, causal))
        return with_empty_rows(out[..., : v.size(-1)], lse, bias)

    def backward(
        self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, upstream: Upstream, saved: Any
    ) -> Gradients:
        inputs, bias = _prepared(scoring, upstream.grad_out, q, k, v, upstream.out)

        def run(rows: slice, keys: slice, causal: bool) -> Sequence[Tensor]:
            places = rows, rows, keys, keys, rows, rows
            parts = (t[:, :, at] for t, at in zip([*inputs, upstream.lse], places, strict=True))
            return _compat.cpu_flash_backward(
                *parts, 0.0, causal, attn_mask=bias, scale=scoring.scale
            )

        pieces = _pieces(q.size(2), scoring.causal)
        if len(pieces) == 1:
            return trimmed(run(*pieces[0]), q, v)
        grads = [torch.zeros_like(tensor) for tensor in inputs[1:4]]
        for rows, keys, causal in pieces:
            parts = run(rows, keys, causal)
            for total, at, part in zip(grads, (rows, keys, keys), parts, strict=True):
                total[:, :, at].add_(part)
        return trimmed(grads, q, v)


def _pieces(side: int, causal: bool, start: int = 0) -> list[tuple[slice, slice, bool]]:
    """Rows, keys and causality of the calls for a tile.

    The kernel skips hidden keys only in steps of 512, so a triangle of up to that size costs as
    much as its square. Halving it again and again leaves only small ones.
    """
    if not causal:
        return [(slice(None), slice(None), False)]
    half, stop = side // 64 * 32, start + side
    if side <= _LARGEST_TRIANGLE:
        return [(slice(start, stop), slice(start, stop), True)]
    square = slice(start + half, stop), slice(start, start + half), False
    return [*_pieces(half, True, start), *_pieces(side - half, True, start + half), square]


def _prepared(scoring: Scoring, *tensors: Tensor) -> tuple[list[Tensor], Tensor | None]:
    # The kernel is silently wrong if the mask's dtype differs, or a last stride is not 1.
    dtype, head_size = wide(tensors[0].dtype), max(tensor.size(-1) for tensor in tensors)
    bias = None if scoring.bias is None else additive(scoring.bias, dtype).contiguous()
    return [widened(tensor.to(dtype), head_size) for tensor in tensors], bias


CPU_FLASH = CpuFlash()
