"""``x[index]``, and assignment to it."""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from dtensor_cp._core.calls import ops
from dtensor_cp._core.collectives import Split
from dtensor_cp._core.layout import taken
from dtensor_cp._core.runs import CPU, as_index
from dtensor_cp._core.uploads import sent_to
from dtensor_cp._ops.tokens import in_range, is_view, one_token, slice_tokens, take_tokens
from dtensor_cp._ops.views import meta_like
from dtensor_cp._tensor.rule_table import (
    AlongTokens,
    LocalOp,
    OpCall,
    Route,
    broadcast,
    rule,
    spanning,
)
from dtensor_cp._tensor.sharded import Sharded, replicate, shard_as, shard_of
from dtensor_cp._tensor.views import aliases_of, check_writable, note_write

_ALL = slice(None)
INDEX_DTYPES = (torch.int64, torch.int32)


class _Index:
    """An index, split as torch applies it: ints, slices and None first, then the tensors."""

    def __init__(self, x: Tensor, entries: list[Any]) -> None:
        self.basic: list[Any] = []
        self.tensors: dict[int, Tensor] = {}  # by their first dimension in `x[basic]`
        self.token_entry = self.token_dim = 0  # its place in `basic`, and in `x[basic]`
        own = x._split.dim if isinstance(x, Sharded) else None
        source = result = 0
        for entry in entries:
            if isinstance(entry, Tensor):
                self.tensors[result] = entry
            for item in [_ALL] * _width(entry) if isinstance(entry, Tensor) else [entry]:
                if item is not None and source == own:
                    self.token_entry, self.token_dim = len(self.basic), result
                self.basic.append(item)
                source += item is not None
                result += type(item) is not int

    def with_tokens(self, entry: Any) -> tuple[Any, ...]:
        return (*self.basic[: self.token_entry], entry, *self.basic[self.token_entry + 1 :])


def _width(entry: Any) -> int:
    """How many dimensions an entry indexes."""
    if isinstance(entry, Tensor) and entry.dtype == torch.bool:
        return entry.ndim
    return entry is not None and entry is not Ellipsis


def _parse(x: Tensor, index: Any) -> _Index | None:
    entries = []
    for entry in index if isinstance(index, tuple) else (index,):
        if isinstance(entry, (list, range)) and all(type(item) in (int, bool) for item in entry):
            entry = torch.tensor(entry, dtype=None if len(entry) else torch.int64, device=x.device)
        if isinstance(entry, Tensor):
            if entry.dtype not in INDEX_DTYPES and not (entry.dtype == torch.bool and entry.ndim):
                return None
            entry = entry if entry.ndim else int(entry)
        elif isinstance(entry, slice):
            if entry.step is not None and entry.step <= 0:
                return None
        elif entry is not None and entry is not Ellipsis:
            is_array = getattr(entry, "ndim", 0) > 0
            if isinstance(entry, bool) or is_array or not isinstance(entry, SupportsIndex):
                return None
            entry = operator.index(entry)
        entries.append(entry)
    missing = x.ndim - sum(map(_width, entries))
    gaps = [i for i, entry in enumerate(entries) if entry is Ellipsis] or [len(entries)]
    if missing < 0 or len(gaps) > 1:
        return None
    return _Index(x, [*entries[: gaps[0]], *[_ALL] * missing, *entries[gaps[0] + 1 :]])


@rule([Tensor.__getitem__])
def getitem(call: OpCall, x: Tensor, index: Any) -> Route:
    parsed = _parse(x, index)
    if parsed is None:
        return None
    basic = tuple(parsed.basic)
    if parsed.tensors:
        if all(entry == _ALL for entry in basic):
            return _by_tensors(x, parsed.tensors)
        return lambda: x[basic][_entries(parsed.tensors)]
    if not isinstance(x, Sharded):
        return None
    entry, (dim, layout) = basic[parsed.token_entry], x._split
    if type(entry) is int or range(layout.length)[entry] != range(layout.length):
        return partial(_some_tokens, x, parsed)
    others = parsed.with_tokens(_ALL)
    split = Split(parsed.token_dim, layout)
    return LocalOp(
        operator.getitem, (AlongTokens(x, dim), others), {}, x, split, [meta_like(x)[others]]
    )


def _starts(tensors: dict[int, Tensor]) -> list[int]:
    """The dimensions at which an entry starts, up to the last tensor."""
    covered = {dim + i for dim, tensor in tensors.items() for i in range(1, _width(tensor))}
    return [dim for dim in range(max(tensors) + 1) if dim not in covered]


def _some_tokens(x: Sharded, index: _Index) -> Tensor:
    entry, length = index.basic[index.token_entry], x._split.layout.length
    rest: Any = x[index.with_tokens(_ALL)]
    if type(entry) is int:
        return one_token(rest, entry, "indexing", index.basic)
    return slice_tokens(rest, range(length)[entry], "indexing", index.basic)


def _by_tensors(x: Tensor, tensors: dict[int, Tensor]) -> Route:
    if any(tensor.dtype == torch.bool for tensor in tensors.values()):
        fits = _masks_fit(x, tensors)
        return (lambda: x[_entries(_without_masks(tensors))]) if fits else None
    shape = broadcast(tensors.values())
    if shape is None:
        return None
    dims, first, entries = list(tensors), _first(tensors), _entries(tensors)
    if isinstance(x, Sharded):
        own, layout = x._split
        if own in tensors:
            return partial(_by_positions, x, tensors, first)
        kept_before = own - sum(dim < own for dim in dims)
        split = Split(kept_before + len(shape) * (own >= first), layout)
        return LocalOp(
            operator.getitem, (AlongTokens(x, own), entries), {}, x, split, checks_values=True
        )
    # A table, looked up by sharded indices.
    found = spanning(tensors.values(), shape)
    if found is None:
        return None
    anchor, dim, cut = found
    marked = [
        AlongTokens(e, at) if isinstance(e, Tensor) and (at := cut(e)) is not None else e
        for e in entries
    ]
    split = Split(first + dim, anchor._split.layout)
    return LocalOp(operator.getitem, (x, tuple(marked)), {}, anchor, split, checks_values=True)


def _first(tensors: dict[int, Tensor]) -> int:
    """Where the indices' dimensions go in the result: in front, unless they are adjacent."""
    return min(tensors) if max(tensors) - min(tensors) < len(tensors) else 0


def _entries(tensors: dict[int, Tensor]) -> tuple[Any, ...]:
    return tuple(tensors.get(dim, _ALL) for dim in _starts(tensors))


def _masks_fit(x: Tensor, tensors: dict[int, Tensor]) -> bool:
    return all(
        tensor.dtype != torch.bool or tensor.shape == x.shape[dim : dim + tensor.ndim]
        for dim, tensor in tensors.items()
    )


def _without_masks(tensors: dict[int, Tensor]) -> dict[int, Tensor]:
    """Replaces bool masks by their indices, for which every rank needs all of the mask."""
    indices: dict[int, Tensor] = {}
    for dim, tensor in tensors.items():
        is_mask = tensor.dtype == torch.bool
        indices.update(
            enumerate(replicate(tensor).nonzero().unbind(1) if is_mask else [tensor], dim)
        )
    return indices


def _by_positions(x: Sharded, tensors: dict[int, Tensor], first: int) -> Tensor:
    """Merges the indexed dimensions into one, and takes from that."""
    flat: Any = 0
    for dim, tensor in tensors.items():
        flat = flat * x.size(dim) + in_range(tensor, x.size(dim), -x.size(dim))
    dims = list(tensors)
    merged: Any = x.movedim(dims, list(range(first, first + len(dims))))
    merged = merged.flatten(first, first + len(dims) - 1)
    if isinstance(merged, Sharded) and merged._split.dim == first:
        picked: Tensor = take_tokens(merged, flat.flatten())
    else:
        picked = merged.index_select(first, sent_to(x.device, flat.flatten()))
    return picked.unflatten(first, flat.shape)


@rule(ops("masked_select"))
def masked_select(call: OpCall, input: Tensor, mask: Tensor) -> Route:
    shape = broadcast([input, mask])
    if shape is None or mask.dtype != torch.bool:
        return None
    return lambda: input.expand(shape)[mask.expand(shape)]


@rule(ops("masked_scatter masked_scatter_"))
def masked_scatter(call: OpCall, input: Tensor, mask: Tensor, source: Tensor) -> Route:
    """Fills the masked places in order, as multimodal models do with image features."""
    if not isinstance(input, Sharded) or broadcast([input, mask]) != input.shape:
        return None
    if mask.dtype != torch.bool or source.dtype != input.dtype:
        return None

    def scattered() -> Tensor:
        # Whole rows where the mask allows: an index for every element would be far larger.
        chosen, row = replicate(mask)[(None,) * (input.ndim - mask.ndim)], input.shape[:0]
        if input.ndim > 1 and (chosen.size(-1) == 1 or not chosen.stride(-1)) and input.numel():
            chosen, row = chosen[..., 0], input.shape[-1:]
        chosen = chosen.expand(input.shape[: chosen.ndim])
        shape = torch.Size([int(chosen.sum()), *row])
        if source.numel() < shape.numel():
            raise RuntimeError("masked_scatter's source has fewer elements than the mask selects.")
        result = input if call.target is input else input.clone()
        result[chosen] = source.reshape(-1)[: shape.numel()].view(shape)
        return result

    return scattered


@rule([Tensor.__setitem__])
def setitem(call: OpCall, x: Tensor, index: Any, value: Any) -> Route:
    parsed = _parse(x, index)
    if parsed is None or not isinstance(x, Sharded):
        return None
    if not isinstance(value, (Tensor, int, float, complex)):
        return None
    entry, length = parsed.basic[parsed.token_entry], x._split.layout.length
    if not parsed.tensors:
        valid = type(entry) is not int or -length <= entry < length
        return partial(_assign, x, parsed, value) if valid else None
    if type(entry) is int or not is_view(x, range(length)[entry]):
        return None
    if not _masks_fit(meta_like(x)[tuple(parsed.basic)], parsed.tensors):
        return None
    return lambda: _put(x[tuple(parsed.basic)], parsed.tensors, value)


def _assign(x: Sharded, index: _Index, value: Any) -> None:
    entry, dim = index.basic[index.token_entry], index.token_dim
    one = type(entry) is int
    span = range(x._split.layout.length)[slice(entry, entry + 1 or None) if one else entry]
    with aliases_of(x).assigning(value, index.basic):
        rest: Any = x[index.with_tokens(_ALL)]
        shape = [*rest.shape[:dim], *[len(span)] * (not one), *rest.shape[dim + 1 :]]
        values = _expanded(value, shape, x)
        values = values.unsqueeze(dim) if one else values
        if is_view(x, span):
            slice_tokens(rest, span, "indexing").copy_(values)
        else:
            positions = torch.tensor(span, dtype=torch.int64, device=CPU)
            _put(rest, {dim: positions}, values.to(x.device, x.dtype))


def _expanded(value: Any, shape: Sequence[int], x: Tensor) -> Tensor:
    if not isinstance(value, Tensor):
        value = torch.full((), value, dtype=x.dtype, device=x.device)
    while value.ndim > len(shape) and value.size(0) == 1:
        value = value[0]
    return (value if value.ndim else value.to(x.device, x.dtype)).expand(shape)


def _put(x: Any, tensors: dict[int, Tensor], value: Any) -> None:
    """``x[tensors] = value``. Each rank writes the tokens that it holds."""
    (dim, mask), *others = tensors.items()
    if mask.dtype == torch.bool and not others and not getattr(value, "shape", ()):
        x.masked_fill_(mask[(..., *[None] * (x.ndim - dim - mask.ndim))], value)
        return
    tensors = _without_masks(tensors)
    shape, first = broadcast(tensors.values()), _first(tensors)
    if shape is None:
        shapes = [tuple(tensor.shape) for tensor in tensors.values()]
        raise IndexError(f"Indices of the shapes {shapes} do not broadcast together.")
    indices = {
        dim: in_range(tensor, x.size(dim), -x.size(dim)).expand(shape).flatten()
        for dim, tensor in tensors.items()
    }
    rest = [size for dim, size in enumerate(x.shape) if dim not in indices]
    values = _expanded(value, (*rest[:first], *shape, *rest[first:]), x)
    values = values.flatten(first, first + len(shape) - 1)

    (own, layout), rank = x._split, x._context.ranks.rank
    if own in indices:
        kept, offsets = taken(layout, indices[own], rank)
        mine, split = as_index(kept.runs[rank]), Split(first, kept)
        indices = {dim: offsets if dim == own else index[mine] for dim, index in indices.items()}
    else:
        split = Split(own - sum(dim < own for dim in indices) + (own >= first), layout)
    check_writable(x)
    if isinstance(values, Sharded) and values._aliases is aliases_of(x):
        values = values.clone()  # torch would find the overlap only on ranks that hold tokens
    shard_of(x)[_entries(indices)] = shard_as(values, split, x._context)
    note_write(x)
