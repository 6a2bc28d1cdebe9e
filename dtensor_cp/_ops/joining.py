"""Ops that join tensors, or cut them into pieces, along a named dimension."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._core.calls import functional, ops
from dtensor_cp._core.collectives import Split
from dtensor_cp._core.layout import concatenated, even_layout, tiled, zigzag
from dtensor_cp._ops.shifts import pad_with_tokens
from dtensor_cp._ops.tokens import one_token, slice_tokens, take_tokens
from dtensor_cp._ops.views import on_meta
from dtensor_cp._tensor.meta import CONTIGUOUS
from dtensor_cp._tensor.rule_table import OpCall, Route, axis, rule
from dtensor_cp._tensor.sharded import Sharded, shard_as, shard_of, wrap
from dtensor_cp._tensor.views import note_view, resplit


@rule(ops("cat concat concatenate"))
def cat(call: OpCall, tensors: Sequence[Tensor], dim: int = 0) -> Route:
    anchor = call.sharded[0]
    joined, own = axis(dim, anchor.ndim), anchor._split.dim
    if joined is None:
        return None

    def others(tensor: Tensor) -> tuple[Any, ...]:
        return tensor.ndim, *tensor.shape[:joined], *tensor.shape[joined + 1 :]

    # torch skips a tensor of shape (0,), with which an empty KV cache starts.
    if any(others(t) != others(anchor) and not _is_skipped(t, anchor) for t in tensors):
        return None
    if joined == own:
        return partial(_cat_tokens, tensors, anchor)
    return call.local(anchor, cut=lambda t: None if _is_skipped(t, anchor) else own)


def _is_skipped(tensor: Tensor, anchor: Sharded) -> bool:
    return anchor.ndim > 1 and tensor.shape == (0,)


def _cat_tokens(tensors: Sequence[Tensor], anchor: Sharded) -> Tensor:
    dim, context = anchor._split.dim, anchor._context
    layouts, shards = [], []
    for tensor in tensors:
        if _is_skipped(tensor, anchor):
            shards.append(shard_as(tensor, None, context))
            continue
        if isinstance(tensor, Sharded) and tensor._split.dim == dim:
            layout = tensor._split.layout
        else:
            layout = zigzag(tensor.size(dim), context.ranks.size)
        layouts.append(layout)
        shards.append(shard_as(tensor, Split(dim, layout), context))
    layout = layouts[0] if len(layouts) == 1 else concatenated(layouts)
    return wrap(torch.cat(shards, dim).contiguous(), Split(dim, layout), context, CONTIGUOUS)


@rule(ops("hstack vstack dstack", torch))
def cat_along_fixed_dim(call: OpCall, tensors: Sequence[Tensor]) -> Route:
    dim = "vhd".index(call.name[0])
    if any(tensor.ndim <= max(dim, 1) for tensor in tensors):  # these gain dimensions first
        return None
    return partial(torch.cat, list(tensors), dim)


@rule(ops("stack"))
def stack(call: OpCall, tensors: Sequence[Tensor], dim: int = 0) -> Route:
    anchor = call.sharded[0]
    new, own = axis(dim, anchor.ndim + 1), anchor._split.dim
    if new is None or any(tensor.shape != anchor.shape for tensor in tensors):
        return None
    return call.local(anchor, own + (new <= own), lambda _: own)


@rule([_compat.pad_sequence])
def pad_sequence(
    call: OpCall,
    sequences: Sequence[Tensor],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Route:
    anchor, longest = call.sharded[0], max(sequences, key=len)
    if any(x._split.dim for x in call.sharded) or padding_side not in ("left", "right"):
        return None
    if any((t.shape[1:], t.dtype) != (anchor.shape[1:], anchor.dtype) for t in sequences):
        return None
    split, context = anchor._split, anchor._context
    # Sequences that were cut from one packed row lie on a few ranks each.
    if any(getattr(t, "_split", None) != split for t in sequences):
        split = Split(0, even_layout(len(longest), context.ranks.size))

    def padded(x: Tensor) -> Tensor:
        missing = len(longest) - len(x)
        ends = (missing, 0) if padding_side == "left" else (0, missing)
        return resplit(F.pad(x, (0, 0) * (x.ndim - 1) + ends, value=padding_value), split, context)

    return lambda: torch.stack([padded(x) for x in sequences], int(not batch_first))


@rule(ops("split split_with_sizes chunk tensor_split"))
def split(call: OpCall, *args: Any, **kwargs: Any) -> Route:
    x = call.sharded[0]
    dim = axis(args[2] if len(args) > 2 else kwargs.get("dim", 0), x.ndim)
    if dim is not None and call.name == "split" and _has_tensors_for_sizes(args):
        return lambda: x.split([int(size) for size in args[1]], dim)
    if dim is None or len(call.tensors) > 1:
        return None
    meta_views = on_meta(call, x)
    if dim != x._split.dim:
        return call.local(x, meta_views=meta_views)
    bounds = list(accumulate((meta.size(dim) for meta in meta_views), initial=0))
    if bounds[-1] != x.size(dim):  # overlapping pieces
        return None
    return lambda: tuple(slice_tokens(x, range(*run), call.name) for run in pairwise(bounds))


def _has_tensors_for_sizes(args: Sequence[Any]) -> bool:
    sizes = args[1] if len(args) > 1 and isinstance(args[1], (list, tuple)) else ()
    return any(isinstance(size, Tensor) and not size.is_floating_point() for size in sizes)


@rule(ops("narrow"))
def narrow(call: OpCall, input: Sharded, dim: int, start: Any, length: int) -> Route:
    if isinstance(start, Tensor) and start.ndim == 0 and start.dtype == torch.int64:
        return partial(input.narrow, dim, int(start), length)
    if len(call.tensors) > 1:
        return None
    meta = on_meta(call, input)
    if axis(dim, input.ndim) != input._split.dim:
        return call.local(input, meta_views=[meta])
    start += input.size(dim) if start < 0 else 0
    return partial(slice_tokens, input, range(start, start + length), call.name)


@rule(ops("select"))
def select(call: OpCall, input: Sharded, dim: int, index: int) -> Route:
    removed, own = axis(dim, input.ndim), input._split.dim
    if removed is None or len(call.tensors) > 1:
        return None
    if removed == own:
        return partial(one_token, input, index, call.name)
    return call.local(input, own - (removed < own), meta_views=[on_meta(call, input)])


@rule(ops("unbind"))
def unbind(call: OpCall, input: Sharded, dim: int = 0) -> Route:
    removed, own = axis(dim, input.ndim), input._split.dim
    if removed is None:
        return None
    if removed == own:
        # The rows of a batch, such as images. A loop over tokens is better off with one gather.
        return partial(_rows, input) if own == 0 and input.ndim > 2 and input.numel() else None
    return call.local(input, own - (removed < own), meta_views=on_meta(call, input))


def _rows(x: Sharded) -> tuple[Tensor, ...]:
    """The entries along the first dimension. Each stays with its owner."""
    shape, context = x.shape[1:], x._context
    dim = len(shape) - 2  # of [patches, features], and of a grid with channels first or last

    def row(i: int) -> Tensor:
        one: Any = slice_tokens(x, range(i, i + 1), "unbind")
        split = Split(dim, tiled(one._split.layout, 1, shape[dim]))
        shard = shard_of(one).view(split.resized(shape, split.layout.sizes[context.ranks.rank]))
        view = wrap(shard, split, context, x.stride()[1:])
        note_view(view, x)
        return view

    return tuple(map(row, range(len(x))))


@rule(ops("flip"))
def flip(call: OpCall, input: Sharded, *listed: Any, dims: Any = None) -> Route:
    dims = dims if dims is not None else listed if type(listed[0]) is int else listed[0]
    flipped, own = [axis(dim, input.ndim) for dim in dims], input._split.dim
    if None in flipped or len(set(flipped)) < len(flipped):
        return None
    if own not in flipped:
        return call.local(input)
    rest = [dim for dim in flipped if dim is not None and dim != own]
    backwards = torch.arange(input.size(own) - 1, -1, -1, device="cpu")
    return lambda: take_tokens(input, backwards).flip(rest)


@rule(functional("pad"))
def pad(
    call: OpCall, input: Sharded, pad: Sequence[int], mode: str = "constant", value: Any = None
) -> Route:
    if len(call.tensors) > 1:
        return None
    if mode != "constant":
        return None if value else pad_with_tokens(call, input, pad, mode)
    at = 2 * (input.ndim - 1 - input._split.dim)
    if not any(pad[at : at + 2]):
        return call.local(input)
    if len(pad) % 2 or input.size(input._split.dim) + sum(min(n, 0) for n in pad[at : at + 2]) < 0:
        return None
    return partial(_pad_tokens, input, list(pad), at, value or 0)


def _pad_tokens(x: Sharded, pad: list[int], at: int, value: float) -> Tensor:
    (before, after), (dim, layout) = pad[at : at + 2], x._split
    padded: Any = F.pad(x, [*pad[:at], 0, 0, *pad[at + 2 :]], value=value)
    kept = slice_tokens(padded, range(max(-before, 0), layout.length - max(-after, 0)), "pad")
    ends = [
        x._shard.new_full(x._split.resized(kept.shape, max(n, 0)), value) for n in (before, after)
    ]
    return torch.cat([ends[0], kept, ends[1]], dim)
