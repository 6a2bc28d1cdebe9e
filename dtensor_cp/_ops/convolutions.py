"""Convolutions. Along the sequence, only a halo travels: see Note [Halos]."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dtensor_cp._core.calls import functional, ops
from dtensor_cp._ops.windows import (
    Footprint,
    TransposedFootprint,
    output_count,
    per_dim,
    slide,
    without_entry,
)
from dtensor_cp._tensor.rule_table import OpCall, Route, axis, rule
from dtensor_cp._tensor.sharded import Sharded
from dtensor_cp._tensor.views import copied_view


def spatial_axis(call: OpCall, x: Tensor, dims: int) -> int | None:
    """Which of the last ``dims`` dimensions has the tokens: -1 for channels, -2 for the batch."""
    if len(call.sharded) > 1 or x is not call.sharded[0] or x.ndim - dims not in (1, 2):
        return None
    return call.sharded[0]._split.dim - (x.ndim - dims) if x.numel() else None


def _for_own_tokens(x: Sharded, *weights: Tensor | None) -> list[Tensor | None]:
    return [None if w is None else x._context.all_reduce_grad(w) for w in weights]


@rule(ops("conv1d conv2d conv3d", torch))
def convolution(
    call: OpCall,
    input: Sharded,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Route:
    dims = int(call.name[-2])
    at = spatial_axis(call, input, dims)
    if at is None or at == -1 or weight.ndim != dims + 2 or not weight.numel():
        return None
    if at == -2:
        return call.local(input)
    strides, dilations = per_dim(stride, dims, 1), per_dim(dilation, dims, 1)
    if strides is None or dilations is None:
        return None
    spans = [(size - 1) * gap + 1 for size, gap in zip(weight.shape[2:], dilations, strict=True)]
    if padding == "same" and max(strides) == 1:
        before, after = [(span - 1) // 2 for span in spans], [span // 2 for span in spans]
    elif (both := per_dim(0 if padding == "valid" else padding, dims, 0)) is not None:
        before = after = both
    else:
        return None
    length = input._split.layout.length
    outputs = output_count(length, spans[at], strides[at], before[at] + after[at])
    if outputs < 1:
        return None
    # With "same", an even kernel has one more zero behind than in front.
    surplus = without_entry([b - a for a, b in zip(before, after, strict=True)], at)

    def convolve(tokens: Tensor) -> Tensor:
        if any(surplus):
            tokens = F.pad(tokens, [n for extra in reversed(surplus) for n in (0, extra)])
        weights = _for_own_tokens(input, weight, bias)
        return call.func(tokens, *weights, strides, without_entry(before, at), dilations, groups)

    return lambda: slide(input, Footprint(spans[at], strides[at], before[at], outputs), convolve)


@rule(ops("conv_transpose1d conv_transpose2d conv_transpose3d", torch))
def transposed_convolution(
    call: OpCall,
    input: Sharded,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Route:
    dims = int(call.name[-2])
    at = spatial_axis(call, input, dims)
    if at is None or at == -1 or weight.ndim != dims + 2 or not weight.numel():
        return None
    if at == -2:
        return call.local(input)
    strides, dilations = per_dim(stride, dims, 1), per_dim(dilation, dims, 1)
    cut, added = per_dim(padding, dims, 0), per_dim(output_padding, dims, 0)
    if strides is None or dilations is None or cut is None or added is None:
        return None
    span = (weight.size(2 + at) - 1) * dilations[at] + 1
    outputs = (input._split.layout.length - 1) * strides[at] + span - 2 * cut[at] + added[at]
    if outputs < 1 or added[at] >= max(strides[at], dilations[at]):
        return None
    options = strides, without_entry(cut, at), without_entry(added, at), groups, dilations

    def convolve(tokens: Tensor) -> Tensor:
        return call.func(tokens, *_for_own_tokens(input, weight, bias), *options)

    return lambda: slide(input, TransposedFootprint(span, strides[at], cut[at], outputs), convolve)


@rule(ops("unfold", Tensor))
def unfold(call: OpCall, x: Sharded, dimension: int, size: int, step: int) -> Route:
    dim = axis(dimension, x.ndim)
    if dim is None or per_dim([size, step], 2, 1) is None or size > x.size(dim):
        return None
    if dim != x._split.dim:
        meta = torch.empty_strided(x.shape, x.stride(), device="meta").unfold(dim, size, step)
        return call.local(x, meta_views=[meta])
    shape = Footprint(size, step, 0, output_count(x.size(dim), size, step, 0))

    def windows(tokens: Tensor) -> Tensor:
        return tokens.clone().unfold(dim, size, step)  # or some ranks' results would be views

    return lambda: copied_view(slide(x, shape, windows), x, call.name)


@rule(functional("unfold"))
def patches(
    call: OpCall,
    input: Sharded,
    kernel_size: Any,
    dilation: Any = 1,
    padding: Any = 0,
    stride: Any = 1,
) -> Route:
    at = spatial_axis(call, input, 2)
    sizes, dilations, strides = (per_dim(value, 2, 1) for value in (kernel_size, dilation, stride))
    pads = per_dim(padding, 2, 0)
    if at is None or at < 0 or not (sizes and dilations and strides and pads):
        return None
    spans = [(size - 1) * gap + 1 for size, gap in zip(sizes, dilations, strict=True)]
    grid = [output_count(input.size(i - 2), spans[i], strides[i], 2 * pads[i]) for i in range(2)]
    if min(grid) < 1:
        return None

    def on_grid(tokens: Tensor) -> Tensor:
        columns = F.unfold(tokens, sizes, dilations, without_entry(pads, at), strides)  # type: ignore[arg-type]
        return columns.unflatten(-1, (grid[0], -1) if at else (-1, grid[1]))

    shape = Footprint(spans[at], strides[at], pads[at], grid[at])
    return lambda: slide(input, shape, on_grid).flatten(-2)
