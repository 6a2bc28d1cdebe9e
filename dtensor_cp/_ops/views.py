"""Ops that move the token dimension, or merge and split it, without moving data between ranks.

Each runs first on a meta tensor with the global shape and strides. So torch itself works
out the result's shape, whether it is a view, and whether the call is valid, alike on every rank.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._compat import aten
from dtensor_cp._core.calls import ops
from dtensor_cp._core.collectives import Split
from dtensor_cp._core.layout import tiled, untiled, zigzag
from dtensor_cp._tensor.rule_table import (
    AlongTokens,
    LocalLength,
    LocalOp,
    OpCall,
    Route,
    axis,
    rule,
)
from dtensor_cp._tensor.sharded import Sharded
from dtensor_cp._tensor.views import copied_view, resplit


def meta_like(x: Sharded) -> Tensor:
    """A meta tensor with the global shape and strides."""
    with _compat.without_subclass_overrides():
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


def on_meta(call: OpCall, x: Sharded, meta: Tensor | None = None) -> Any:
    """The call's result on a meta tensor, which gives its global shape and strides."""
    meta = meta_like(x) if meta is None else meta
    args = (meta if arg is x else arg for arg in call.args)
    return call.func(*args, **{key: meta if v is x else v for key, v in call.kwargs.items()})


def _is_alone(call: OpCall, x: Tensor) -> bool:
    return isinstance(x, Sharded) and len(call.tensors) == 1


@rule(
    ops("detach data conj real imag"),
    [aten.detach.default, aten.alias.default],
)
def alias(call: OpCall, input: Sharded) -> Route:
    return call.local(input, meta_views=[on_meta(call, input)])


@rule(ops("view_as_real view_as_complex"))
def complex_view(call: OpCall, input: Sharded) -> Route:
    meta = on_meta(call, input)
    if input._split.dim >= meta.ndim:
        return None
    if call.name == "view_as_real":
        return call.local(input, meta_views=[meta])
    return LocalOp(
        _as_complex, [AlongTokens(input, input._split.dim)], {}, input, input._split, [meta]
    )


def _as_complex(pairs: Tensor) -> Tensor:
    # An empty shard may have any strides and offset, and torch insists on even ones.
    return torch.view_as_complex(pairs) if pairs.numel() else torch.complex(*pairs.unbind(-1))


@rule(ops("contiguous", Tensor))
def contiguous(call: OpCall, x: Sharded, memory_format: Any = torch.contiguous_format) -> Route:
    options = {"memory_format": memory_format}
    if x.is_contiguous(**options):
        return LocalOp(_unchanged, [AlongTokens(x, x._split.dim)], {}, x, x._split)
    strides = meta_like(x).contiguous(**options).stride()
    return LocalOp(
        torch.clone, [AlongTokens(x, x._split.dim)], options, x, x._split, strides=strides
    )


def _unchanged(shard: Tensor) -> Tensor:
    return shard


@rule(
    ops("transpose swapaxes swapdims permute movedim moveaxis t adjoint T mT H mH"),
    [aten.numpy_T, aten.mT, aten.matrix_H, aten.mH],
)  # as Dynamo may write the last four
def permute(call: OpCall, input: Sharded, *args: Any, **kwargs: Any) -> Route:
    meta, (dim, layout) = on_meta(call, input), input._split
    if meta.shape.count(layout.length) == 1:
        return call.local(input, meta.shape.index(layout.length), meta_views=[meta])
    marked = meta.new_empty([3 if i == dim else 2 for i in range(input.ndim)])
    return call.local(input, on_meta(call, input, marked).shape.index(3), meta_views=[meta])


@rule(ops("unsqueeze"))
def unsqueeze(call: OpCall, input: Sharded, dim: int) -> Route:
    new, own = axis(dim, input.ndim + 1), input._split.dim
    if new is None:
        return None
    return call.local(input, own + (new <= own), meta_views=[on_meta(call, input)])


@rule(ops("atleast_1d atleast_2d atleast_3d", torch))
def at_least(call: OpCall, input: Tensor) -> Route:
    if not isinstance(input, Sharded):
        return None
    shape = on_meta(call, input).shape
    return lambda: input if shape == input.shape else input.view(shape)


@rule(ops("view", Tensor))
def view(call: OpCall, x: Sharded, *shape: Any, size: Any = None, dtype: Any = None) -> Route:
    if dtype is not None or (shape and isinstance(shape[0], torch.dtype)):
        meta = on_meta(call, x)
        # To a wider dtype, torch has demands on the shard's strides and offset.
        narrower = meta.element_size() < x.element_size() and x._split.dim < x.ndim - 1
        same = meta.element_size() == x.element_size()
        return call.local(x, meta_views=[meta]) if same or narrower else None
    # As `reshape`: strides must not make it fail on some ranks only.
    meta = meta_like(x)
    return _reshaped(x, meta, meta.reshape(*shape) if size is None else meta.reshape(size))


@rule(ops("reshape flatten unflatten ravel squeeze"))
def reshape(call: OpCall, input: Sharded, *args: Any, **kwargs: Any) -> Route:
    if call.sharded[0] is not input or len(call.sharded) > 1:
        return None
    meta = meta_like(input)
    return _reshaped(input, meta, on_meta(call, input, meta))


@rule(ops("view_as reshape_as expand_as", Tensor))
def shaped_as(call: OpCall, x: Tensor, other: Tensor) -> Route:
    return partial(getattr(x, call.name.removesuffix("_as")), other.shape)


def _reshaped(x: Sharded, meta: Tensor, result: Tensor) -> Route:
    split = _split_after_reshape(x, result.shape)
    if split is None:
        is_view = _compat.is_view_of(result, meta)
        return partial(_regrouped, x, result.shape, is_view) if x.numel() > 1 else None
    shape = (*result.shape[: split.dim], LocalLength, *result.shape[split.dim + 1 :])
    args = AlongTokens(x, x._split.dim), shape
    if _compat.is_view_of(result, meta):
        return LocalOp(torch.reshape, args, {}, x, split, [result])
    return LocalOp(_reshaped_copy, args, {}, x, split)


def _regrouped(x: Sharded, shape: Sequence[int], is_view: bool) -> Tensor:
    """Reshapes where the new shape cuts across the ranks' runs, by moving tokens first."""
    old, new = ([math.prod(sizes[:i]) for i in range(len(sizes) + 1)] for sizes in (x.shape, shape))
    # The fewest dimensions around the tokens that make up whole dimensions of the new shape.
    own = x._split.dim
    start = max(i for i in range(own + 1) if old[i] in new)
    stop = min(i for i in range(own + 1, len(old)) if old[i] in new)
    group = shape[new.index(old[start]) : new.index(old[stop])]
    size = x._context.ranks.size
    # The outermost one that gives every rank a share, or else the longest.
    # But not the features, which the next layer would mix.
    has_features = stop == x.ndim > own + 1 and math.prod(group[:-1]) > 1
    at = max(range(len(group) - has_features), key=lambda i: min(group[i], size))
    layout = tiled(zigzag(group[at], size), math.prod(group[:at]), math.prod(group[at + 1 :]))
    result = resplit(x.flatten(start, stop - 1), Split(start, layout), x._context).reshape(shape)
    return copied_view(result, x, "reshape") if is_view else result


def _reshaped_copy(shard: Tensor, shape: Sequence[int]) -> Tensor:
    return shard.clone(memory_format=torch.contiguous_format).view(shape)


def _split_after_reshape(x: Sharded, shape: Sequence[int]) -> Split | None:
    """A dimension of ``shape`` along which every element keeps its owner and local order."""
    (dim, layout), context = x._split, x._context
    if shape == x.shape:
        return x._split
    outer, inner = math.prod(x.shape[:dim]), math.prod(x.shape[dim + 1 :])
    if not (outer and inner):  # without elements, any dimension of the tokens' number will do
        fitting = [i for i, size in enumerate(shape) if size == layout.length > 1]
        return Split(dim if dim in fitting else fitting[-1], layout) if fitting else None
    around = [(math.prod(shape[:i]), math.prod(shape[i + 1 :])) for i in range(len(shape))]

    def unlikelihood(i: int) -> tuple[bool, ...]:
        # Several dimensions fit only where one rank holds everything, as with one token.
        unchanged = around[i] == (outer, inner) and shape[i] == layout.length
        restored = shape[i] == context.length != layout.length
        likely = restored, unchanged, around[i][1] == inner, i == context.placement.dim, i == dim
        return tuple(not fact for fact in likely)

    for i in sorted(range(len(shape)), key=unlikelihood):
        new_outer, new_inner = around[i]
        if not (new_outer and new_inner) or (not layout.length and shape[i]):
            continue
        same_outer, same_inner = math.gcd(outer, new_outer), math.gcd(inner, new_inner)
        merged = tiled(layout, outer // same_outer, inner // same_inner)
        found = untiled(merged, new_outer // same_outer, new_inner // same_inner)
        if found is not None:
            return Split(i, layout if found == layout else found)
    return None


@rule(ops("expand broadcast_to"))
def expand(call: OpCall, input: Sharded, *args: Any, **kwargs: Any) -> Route:
    if not _is_alone(call, input):
        return None
    meta, (dim, layout) = on_meta(call, input), input._split
    split = Split(dim + meta.ndim - input.ndim, layout)
    if meta.size(split.dim) != layout.length:
        return None
    shape = split.resized(meta.shape, -1)
    return LocalOp(Tensor.expand, (AlongTokens(input, dim), shape), {}, input, split, [meta])


@rule(ops("repeat tile"))
def repeat(call: OpCall, input: Sharded, *args: Any, **kwargs: Any) -> Route:
    if not _is_alone(call, input):
        return None
    result, (dim, layout) = on_meta(call, input), input._split
    dim += result.ndim - input.ndim
    if not result.numel():
        return None
    if result.size(dim) == layout.length:
        return call.local(input, dim)
    shape = (1,) * (result.ndim - input.ndim) + input.shape
    counts = [new // old for new, old in zip(result.shape, shape, strict=True)]
    times, counts[dim] = counts[dim], 1
    return lambda: torch.cat([input.repeat(counts)] * times, dim)
