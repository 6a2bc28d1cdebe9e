"""Pooling. Along the sequence, only a halo travels: see Note [Halos]."""

from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._core.calls import functional, ops
from dtensor_cp._core.collectives import Split
from dtensor_cp._core.halos import fetch
from dtensor_cp._core.layout import Layout
from dtensor_cp._core.runs import Runs, as_index, joined, union
from dtensor_cp._core.states import acc_dtype
from dtensor_cp._ops.convolutions import spatial_axis
from dtensor_cp._ops.windows import (
    Footprint,
    halo_of,
    on_each_token,
    output_count,
    own_outputs,
    per_dim,
    slide,
    without_entry,
)
from dtensor_cp._tensor.meta import CONTIGUOUS
from dtensor_cp._tensor.rule_table import OpCall, Route, rule
from dtensor_cp._tensor.sharded import Sharded, shard_of, wrap


class _Pool(NamedTuple):
    window: Footprint
    dilation: int  # along the tokens
    options: dict[str, Any]  # for the op on a rank's windows

    def covers(self, x: Sharded) -> bool:
        """Whether it is a reduction over the whole sequence, and over nothing else."""
        whole = self.window.span == x._split.layout.length and self.window.outputs == 1
        is_dense = self.dilation == 1 and not self.window.padding
        return whole and is_dense and len(self.options["padding"]) == 1


def _dims(call: OpCall) -> int:
    return int(call.name.removesuffix("_with_indices")[-2])


def _pool(
    call: OpCall, at: int, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil: bool
) -> _Pool | None:
    dims, length = _dims(call), call.sharded[0]._split.layout.length
    stride = kernel_size if stride in (None, (), []) else stride
    sizes, strides, gaps = (per_dim(value, dims, 1) for value in (kernel_size, stride, dilation))
    pads = per_dim(padding, dims, 0)
    if not (sizes and strides and gaps and pads) or 2 * pads[at] > sizes[at]:
        return None
    span, step, pad = (sizes[at] - 1) * gaps[at] + 1, strides[at], pads[at]
    outputs = output_count(length, span, step, 2 * pad + (step - 1) * ceil)
    outputs -= ceil and (outputs - 1) * step >= length + pad  # no window starts in the padding
    options = {"kernel_size": sizes, "stride": strides, "padding": without_entry(pads, at)}
    window = Footprint(span, step, pad, outputs)
    return _Pool(window, gaps[at], {**options, "ceil_mode": ceil}) if outputs > 0 else None


@rule(functional("avg_pool1d avg_pool2d avg_pool3d"))
def average(
    call: OpCall,
    input: Sharded,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Route:
    at = spatial_axis(call, input, _dims(call))
    if at is None or at < 0:
        return None if at is None else partial(on_each_token, call)
    pool = _pool(call, at, kernel_size, stride, padding, 1, ceil_mode)
    if pool is None or not input.is_floating_point():
        return None
    if pool.covers(input) and divisor_override is None:
        return partial(input.mean, -1, keepdim=True)
    options = {**pool.options, "count_include_pad": count_include_pad}
    if divisor_override is not None:
        options["divisor_override"] = divisor_override
    (dim, layout), window = input._split, pool.window
    margin = window.padding * count_include_pad
    low, high = -margin, layout.length + margin  # the positions that count
    last = (window.outputs - 1) * window.stride - window.padding + window.span
    has_short_windows = divisor_override is None and (-window.padding < low or last > high)

    def pooled() -> Tensor:
        halo = halo_of(input, window)
        tokens = fetch(shard_of(input), input._split, halo.reads, input._context.ranks)
        means = own_outputs(input, halo, call.func(tokens, **options))
        if not has_short_windows:
            return means
        starts = torch.arange(window.outputs, device=input.device) * window.stride - window.padding
        counts = (starts + window.span).clamp(max=high) - starts.clamp(min=low)
        factors = window.span / counts.to(acc_dtype(means.dtype))
        return (means * factors.view(-1, *[1] * (input.ndim - 1 - dim))).to(means.dtype)

    return pooled


@rule(*(functional(f"max_pool{n}d max_pool{n}d_with_indices") for n in (1, 2, 3)))
def maximum(
    call: OpCall,
    input: Sharded,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Route:
    at = spatial_axis(call, input, _dims(call))
    if at is None or at < 0:
        return None if at is None else partial(on_each_token, call)
    pool = _pool(call, at, kernel_size, stride, padding, dilation, ceil_mode)
    length, with_indices = input._split.layout.length, call.name.endswith("indices")
    if pool is None or pool.dilation > length:
        return None
    if pool.covers(input) and input.is_floating_point() and not with_indices:
        return lambda: input.max(-1, keepdim=True).values

    def pooled() -> Any:
        halo, ranks = halo_of(input, pool.window), input._context.ranks
        reads = tuple(_repeating_edges(runs, length, pool.dilation) for runs in halo.reads)
        tokens = fetch(shard_of(input), input._split, reads, ranks)
        result = call.func(tokens, **pool.options, dilation=dilation, return_indices=with_indices)
        if not with_indices:
            return own_outputs(input, halo, result)
        indices = _in_sequence(result[1], tokens, input, as_index(reads[ranks.rank], input.device))
        return own_outputs(input, halo, result[0]), own_outputs(input, halo, indices)

    return pooled


def _repeating_edges(runs: Runs, length: int, dilation: int) -> Runs:
    """Stands the nearest token of the same window in for padding, which changes no maximum."""
    result = []
    for start, stop in runs:
        before = [p % dilation for p in range(start, min(stop, 0))]
        after = [length - 1 - (length - 1 - p) % dilation for p in range(max(start, length), stop)]
        result += [(p, p + 1) for p in before]
        result += [(max(start, 0), min(stop, length)), *((p, p + 1) for p in after)]
    return joined(result)


def _in_sequence(indices: Tensor, tokens: Tensor, x: Sharded, positions: Tensor) -> Tensor:
    """Flat indices into ``x``, from those into the ``tokens`` at ``positions``."""
    dim, layout = x._split
    inner, rows = x.shape[dim + 1 :].numel(), tokens.size(dim)
    outer, row = indices // (inner * rows), indices // inner % rows
    return (outer * layout.length + positions[row]) * inner + indices % inner


@rule(functional("lp_pool1d lp_pool2d lp_pool3d"))
def power_average(call: OpCall, *args: Any, **kwargs: Any) -> Route:
    return partial(_compat.body_of(call.func), *args, **kwargs)


@rule(ops("max_pool1d max_pool2d max_pool3d max_pool1d_with_indices", torch))
def maximum_by_another_name(call: OpCall, *args: Any, **kwargs: Any) -> Route:
    return partial(getattr(F, call.name), *args, **kwargs)


@rule(
    functional("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d"),
    *(functional(f"adaptive_max_pool{n}d adaptive_max_pool{n}d_with_indices") for n in (1, 2, 3)),
)
def adaptive(call: OpCall, input: Sharded, output_size: Any, return_indices: bool = False) -> Route:
    dims, is_mean = _dims(call), "avg" in call.name
    at, with_indices = spatial_axis(call, input, dims), call.name.endswith("indices")
    if at is None or at < 0:
        return None if at is None else partial(on_each_token, call)
    if isinstance(output_size, (list, tuple)):
        if len(output_size) != dims:
            return None
        pairs = zip(output_size, input.shape[-dims:], strict=True)
        output_size = [size if n is None and dims > 1 else n for n, size in pairs]
    sizes, length = per_dim(output_size, dims, 1), input._split.layout.length
    if sizes is None or not input.is_floating_point():
        return None
    if dims == 1 and not length % sizes[0]:
        options = {} if is_mean else {"return_indices": with_indices}
        return partial(
            F.avg_pool1d if is_mean else F.max_pool1d, input, length // sizes[0], **options
        )
    if with_indices:
        return None

    def others(x: Tensor, axes: range) -> Tensor:
        """Pools along these of the spatial dimensions."""
        if all(x.size(i - dims) == sizes[i] for i in axes):
            return x

        def pool(t: Tensor) -> Tensor:
            return call.func(t, [sizes[i] if i in axes else t.size(i - dims) for i in range(dims)])

        is_split = isinstance(x, Sharded)
        return slide(x, Footprint(1, 1, 0, x.size(at - dims)), pool) if is_split else pool(x)  # type: ignore[arg-type]

    def pooled() -> Tensor:
        # From the last dimension to the first, so that the first of several maxima wins.
        x = others(input, range(at + 1, dims))
        return others(_adaptive_along_tokens(x, sizes[at], is_mean), range(at))

    return pooled


def _adaptive_along_tokens(x: Any, outputs: int, is_mean: bool) -> Tensor:
    """The windows differ in size. Each output goes to the owner of its window's first token."""
    (dim, layout), ranks, length = x._split, x._context.ranks, x._split.layout.length
    if outputs == 1:
        return x.mean(dim, keepdim=True) if is_mean else x.max(dim, keepdim=True).values

    def bounds(first: Any, last: Any) -> tuple[Any, Any]:
        return first * length // outputs, -(-(last + 1) * length // outputs)

    placed = Layout(
        ((-(-start * outputs // length), -(-stop * outputs // length)) for start, stop in own)
        for own in layout.runs
    )
    reads = tuple(union(bounds(start, stop - 1) for start, stop in own) for own in placed.runs)
    tokens = fetch(shard_of(x), x._split, reads, ranks)
    own = as_index(placed.runs[ranks.rank], x.device)[:, None]
    (starts, stops), span = bounds(own, own), -(-length // outputs) + bool(length % outputs)
    positions = starts + torch.arange(span, device=x.device)
    # A short window repeats its last token.
    offsets = torch.searchsorted(
        as_index(reads[ranks.rank], x.device), positions.minimum(stops - 1)
    )
    windows = (
        tokens.movedim(dim, -1).index_select(-1, offsets.flatten()).unflatten(-1, offsets.shape)
    )
    if is_mean:
        sums = windows.where(positions < stops, 0).sum(-1, dtype=acc_dtype(x.dtype))
        shard = (sums / (stops - starts).flatten()).to(x.dtype)
    else:
        shard = windows.max(-1).values
    return wrap(shard.movedim(-1, dim).contiguous(), Split(dim, placed), x._context, CONTIGUOUS)
