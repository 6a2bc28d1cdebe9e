"""torch's fused flash kernel for the CPU."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._core.states import acc_dtype, merge_into
from dtensor_cp._kernels.interface import Upstream
from dtensor_cp._kernels.tiled.kernel import (
    Gradients,
    Kernel,
    Scoring,
    State,
    additive,
    trimmed,
    widened,
    with_empty_rows,
)

_LEAF = 128
LARGEST_TRIANGLE = 192  # up to here, a square costs less than its parts


class CpuFlash(Kernel):
    """Runs half precision in fp32, so that no partial result is rounded."""

    def accepts(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> bool:
        # It scales after it has put -inf above the diagonal, so the scale must be positive.
        return not scoring.dropout_p and scoring.scale > 0

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> State:
        scoring = scoring.without_documents(q.device)
        inputs, bias = _prepared(scoring, q, k, v)
        options = {"attn_mask": bias, "scale": scoring.scale}
        out, lse = _compat.cpu_flash(*inputs, 0.0, scoring.causal, **options)
        return with_empty_rows(_cut(out, v), lse, bias)

    def backward(
        self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, upstream: Upstream, saved: Any
    ) -> Gradients:
        scoring = scoring.without_documents(q.device)
        inputs, bias = _prepared(scoring, upstream.grad_out, q, k, v, upstream.out)
        options = {"attn_mask": bias, "scale": scoring.scale}
        grads = _compat.cpu_flash_backward(*inputs, upstream.lse, 0.0, scoring.causal, **options)
        return trimmed(grads, q, v)

    def add_state(
        self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, out: Tensor, lse: Tensor
    ) -> Any:
        if not _is_large_triangle(q, scoring):
            return super().add_state(q, k, v, scoring, out, lse)
        (wide_q, *kv), _ = _prepared(scoring, q, k, v)
        for causal, (q_i, out_i, lse_i), kv_i in _parts([wide_q, out, lse], kv):
            part, part_lse = _compat.cpu_flash(q_i, *kv_i, 0.0, causal, scale=scoring.scale)
            merge_into(out_i, lse_i, _cut(part, v), part_lse)
        return None

    def add_gradients(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scoring: Scoring,
        upstream: Upstream,
        saved: Any,
        totals: Sequence[Tensor],
    ) -> Gradients | None:
        if not _is_large_triangle(q, scoring):
            return super().add_gradients(q, k, v, scoring, upstream, saved, totals)
        inputs, _ = _prepared(scoring, upstream.grad_out, q, upstream.out, k, v)
        of_rows, of_keys = [*inputs[:3], upstream.lse, totals[0]], [*inputs[3:], *totals[1:]]
        for causal, (grad_out, q_i, out, lse, dq), (k_i, v_i, dk, dv) in _parts(of_rows, of_keys):
            grads = _compat.cpu_flash_backward(
                grad_out, q_i, k_i, v_i, out, lse, 0.0, causal, scale=scoring.scale
            )
            for total, part in zip((dq, dk, dv), grads, strict=True):
                total.add_(_cut(part, total))
        return None


def _is_large_triangle(q: Tensor, scoring: Scoring) -> bool:
    return scoring.causal and not scoring.documents and q.size(2) > LARGEST_TRIANGLE


class _Blocks(NamedTuple):
    """Equal blocks along the diagonal, each ``step`` tokens after the one before."""

    top: int
    left: int
    height: int
    width: int
    number: int = 1
    step: int = 0


@lru_cache(maxsize=1024)
def _triangle(side: int) -> list[_Blocks]:
    """Small triangles on the diagonal, and below them squares whose sides double.

    The kernel skips hidden keys only in steps of 512, so a triangle of up to that size costs as
    much as its square.
    """
    leaves, rest = divmod(side, _LEAF)
    blocks = [_Blocks(0, 0, _LEAF, _LEAF, leaves, _LEAF), _Blocks(*(side - rest,) * 2, rest, rest)]
    size = _LEAF
    while size < side:
        pairs, rest = divmod(side, 2 * size)
        blocks.append(_Blocks(size, 0, size, size, pairs, 2 * size))
        blocks.append(_Blocks(side - rest + size, side - rest, rest - size, size))
        size *= 2
    return [one for one in blocks if one.number and one.height > 0]


def _parts(
    of_rows: Sequence[Tensor], of_keys: Sequence[Tensor]
) -> Iterator[tuple[bool, list[Tensor], list[Tensor]]]:
    """Whether a part of a causal tile is causal, and its views. Equal parts go in one batch."""
    batch, _, side, _ = of_keys[0].shape

    def stacked(x: Tensor, row: int, start: int, size: int) -> Tensor:
        strides, shape = x.stride(), (number, x.size(1), size, *x.shape[3:])
        offset = x.storage_offset() + row * strides[0] + start * strides[2]
        return x.as_strided(shape, (step * strides[2], *strides[1:]), offset)

    for top, left, height, width, number, step in _triangle(side):
        for i in range(min(number, batch)):
            if number > batch:
                rows = [stacked(x, i, top, height) for x in of_rows]
                keys = [stacked(x, i, left, width) for x in of_keys]
            else:
                rows = [x.narrow(2, top + i * step, height) for x in of_rows]
                keys = [x.narrow(2, left + i * step, width) for x in of_keys]
            yield top == left, rows, keys


def _cut(tensor: Tensor, like: Tensor) -> Tensor:
    return tensor if tensor.size(-1) == like.size(-1) else tensor[..., : like.size(-1)]


def _prepared(scoring: Scoring, *tensors: Tensor) -> tuple[list[Tensor], Tensor | None]:
    # The kernel is silently wrong if the mask's dtype differs, or a last stride is not 1.
    dtype, head_size = acc_dtype(tensors[0].dtype), max(tensor.size(-1) for tensor in tensors)
    bias = None if scoring.bias is None else additive(scoring.bias, dtype).contiguous()
    return [widened(tensor.to(dtype), head_size) for tensor in tensors], bias


CPU_FLASH = CpuFlash()
