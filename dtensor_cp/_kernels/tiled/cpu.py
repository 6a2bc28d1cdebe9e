"""torch's fused flash kernel for the CPU."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._core.states import acc_dtype
from dtensor_cp._kernels.interface import Upstream, additive
from dtensor_cp._kernels.tiled.kernel import (
    Kernel,
    Part,
    Scoring,
    TileGradients,
    TileState,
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

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> TileState:
        inputs, bias = _prepared(scoring, q, k, v)
        options = {"attn_mask": bias, "scale": scoring.scale}
        out, lse = _compat.cpu_flash(*inputs, 0.0, scoring.causal, **options)
        return with_empty_rows(out[..., : v.size(-1)], lse, bias)

    def backward(
        self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, upstream: Upstream, saved: Any
    ) -> TileGradients:
        inputs, bias = _prepared(scoring, upstream.grad_out, q, k, v, upstream.out)
        options = {"attn_mask": bias, "scale": scoring.scale}
        grads = _compat.cpu_flash_backward(*inputs, upstream.lse, 0.0, scoring.causal, **options)
        return trimmed(grads, q, v)

    def parts(self, scoring: Scoring, rows: list[Tensor], keys: list[Tensor]) -> Iterator[Part]:
        batch, _, side, _ = keys[0].shape
        if not scoring.causal or side <= LARGEST_TRIANGLE:
            yield scoring, rows, keys
            return
        # Once, not for each part. The sums have this dtype already, and stay views.
        rows, keys = ([x.to(acc_dtype(x.dtype)) for x in own] for own in (rows, keys))
        square = replace(scoring, causal=False)
        for blocks in _triangle(side):
            for i in range(min(blocks.number, batch)):
                of_rows = [blocks.view(x, i, blocks.top, blocks.height) for x in rows]
                of_keys = [blocks.view(x, i, blocks.left, blocks.width) for x in keys]
                yield scoring if blocks.top == blocks.left else square, of_rows, of_keys


class _Diagonal(NamedTuple):
    """Equal blocks along the diagonal, each ``step`` tokens after the one before."""

    top: int
    left: int
    height: int
    width: int
    number: int = 1
    step: int = 0

    def view(self, x: Tensor, i: int, start: int, size: int) -> Tensor:
        """Block i of all batch rows or, if that takes fewer calls, all blocks of batch row i."""
        if self.number <= len(x):
            return x.narrow(2, start + i * self.step, size)
        strides, shape = x.stride(), (self.number, x.size(1), size, *x.shape[3:])
        offset = x.storage_offset() + i * strides[0] + start * strides[2]
        return x.as_strided(shape, (self.step * strides[2], *strides[1:]), offset)


@lru_cache(maxsize=1024)
def _triangle(side: int) -> list[_Diagonal]:
    """Small triangles on the diagonal, and below them squares whose sides double.

    The kernel skips hidden keys only in steps of 512, so a triangle of up to that size costs as
    much as its square.
    """
    leaves, rest = divmod(side, _LEAF)
    blocks = [
        _Diagonal(0, 0, _LEAF, _LEAF, leaves, _LEAF),
        _Diagonal(*(side - rest,) * 2, rest, rest),
    ]
    size = _LEAF
    while size < side:
        pairs, rest = divmod(side, 2 * size)
        blocks.append(_Diagonal(size, 0, size, size, pairs, 2 * size))
        blocks.append(_Diagonal(side - rest + size, side - rest, rest - size, size))
        size *= 2
    return [one for one in blocks if one.number and one.height > 0]


def _prepared(scoring: Scoring, *tensors: Tensor) -> tuple[list[Tensor], Tensor | None]:
    # The kernel is silently wrong if the mask's dtype differs, or a last stride is not 1.
    dtype, head_size = acc_dtype(tensors[0].dtype), max(tensor.size(-1) for tensor in tensors)
    bias = None if scoring.bias is None else additive(scoring.bias, dtype).contiguous()
    return [widened(tensor.to(dtype), head_size) for tensor in tensors], bias


CPU_FLASH = CpuFlash()
