"""``x[index]``, assignment to it, and the gathers and scatters."""

import operator
from functools import partial
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from dtensor_cp._collectives import Split
from dtensor_cp._tensor.routes import Call, Cut, Local, Route, axis, broadcast, ops, rule, spanning
from dtensor_cp._tensor.rules.tokens import is_view, one_token, slice_tokens, take_tokens
from dtensor_cp._tensor.rules.views import twin_of
from dtensor_cp._tensor.sharded import Sharded, aliases_of, whole_of

_ALL = slice(None)
_INDEX_DTYPES = (torch.int64, torch.int32)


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
            if entry.dtype not in _INDEX_DTYPES and not (entry.dtype == torch.bool and entry.ndim):
                return None
            entry = entry if entry.ndim else int(entry)
        elif isinstance(entry, slice):
            if entry.step is not None and entry.step <= 0:
                return None
        elif entry is not None and entry is not Ellipsis:
            if isinstance(entry, bool) or getattr(entry, "ndim", 0):
                return None
            if not isinstance(entry, SupportsIndex):
                return None
            entry = operator.index(entry)
        entries.append(entry)
    missing = x.ndim - sum(map(_width, entries))
    gaps = [i for i, entry in enumerate(entries) if entry is Ellipsis] or [len(entries)]
    if missing < 0 or len(gaps) > 1:
        return None
    return _Index(x, [*entries[: gaps[0]], *[_ALL] * missing, *entries[gaps[0] + 1 :]])


@rule([Tensor.__getitem__])
def getitem(call: Call, x: Tensor, index: Any) -> Route:
    parsed = _parse(x, index)
    if parsed is None:
        return None
    basic = tuple(parsed.basic)
    if parsed.tensors:
        if all(entry == _ALL for entry in basic):
            return _by_tensors(x, parsed.tensors)
        rest = [parsed.tensors.get(dim, _ALL) for dim in _starts(parsed.tensors)]
        return lambda: x[basic][tuple(rest)]
    if not isinstance(x, Sharded):
        return None
    entry, (dim, layout) = basic[parsed.token_entry], x._split
    if type(entry) is int or range(layout.length)[entry] != range(layout.length):
        return partial(_some_tokens, x, parsed)
    others = parsed.with_tokens(_ALL)
    split = Split(parsed.token_dim, layout)
    return Local(operator.getitem, (Cut(x, dim), others), {}, x, split, [twin_of(x)[others]])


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
        fits = all(
            tensor.dtype != torch.bool or tensor.shape == x.shape[dim : dim + tensor.ndim]
            for dim, tensor in tensors.items()
        )
        return partial(_by_masks, x, tensors) if fits else None
    shape = broadcast(tensors.values())
    if shape is None:
        return None
    dims = list(tensors)
    first = dims[0] if dims[-1] - dims[0] < len(dims) else 0  # scattered ones go to the front
    entries = [tensors.get(dim, _ALL) for dim in range(dims[-1] + 1)]
    if isinstance(x, Sharded):
        own, layout = x._split
        if own in tensors:
            return partial(_by_positions, x, tensors, first)
        kept_before = own - sum(dim < own for dim in dims)
        split = Split(kept_before + len(shape) * (own >= first), layout)
        return Local(operator.getitem, (Cut(x, own), tuple(entries)), {}, x, split)
    # A table, looked up by sharded indices.
    found = spanning(tensors.values(), shape)
    if found is None:
        return None
    anchor, dim, cut = found
    marked = (e if e is _ALL or (at := cut(e)) is None else Cut(e, at) for e in entries)  # type: ignore[arg-type]
    split = Split(first + dim, anchor._split.layout)
    return Local(operator.getitem, (x, tuple(marked)), {}, anchor, split)


def _by_masks(x: Tensor, tensors: dict[int, Tensor]) -> Tensor:
    """Every rank needs the whole mask, to know where each selected token goes."""
    entries: list[Any] = []
    for dim in _starts(tensors):
        entry = tensors.get(dim, _ALL)
        is_mask = isinstance(entry, Tensor) and entry.dtype == torch.bool
        entries += whole_of(tensors[dim]).nonzero(as_tuple=True) if is_mask else [entry]
    return x[tuple(entries)]


def _by_positions(x: Sharded, tensors: dict[int, Tensor], first: int) -> Tensor:
    """Merges the indexed dimensions into one, and takes from that."""
    flat: Any = 0
    for dim, tensor in tensors.items():
        flat = flat * x.size(dim) + _in_range(
            whole_of(tensor).cpu().long(), x.size(dim), -x.size(dim)
        )
    dims = list(tensors)
    merged: Any = x.movedim(dims, list(range(first, first + len(dims))))
    merged = merged.flatten(first, first + len(dims) - 1)
    if isinstance(merged, Sharded) and merged._split.dim == first:
        picked: Tensor = take_tokens(merged, flat.flatten())
    else:
        picked = merged.index_select(first, flat.flatten().to(x.device))
    return picked.unflatten(first, flat.shape)


def _in_range(positions: Tensor, size: int, lowest: int) -> Tensor:
    if positions.numel() and not (lowest <= positions.min() and positions.max() < size):
        raise IndexError(f"An index is out of range for a dimension of size {size}.")
    return positions.where(positions >= 0, positions + size)


@rule([Tensor.__setitem__])
def setitem(call: Call, x: Tensor, index: Any, value: Any) -> Route:
    parsed = _parse(x, index)
    if parsed is None or not isinstance(x, Sharded):
        return None
    if not isinstance(value, (Tensor, int, float, complex)):
        return None
    if parsed.tensors:
        is_scalar = not isinstance(value, Tensor) or not value.ndim
        mask = parsed.tensors.get(0)
        if not is_scalar or any(entry != _ALL for entry in parsed.basic):
            return None
        if len(parsed.tensors) == 1 and mask is not None and mask.dtype == torch.bool:
            fits = mask.shape == x.shape[: mask.ndim]
            return partial(_fill, x, mask, value) if fits else None
        touched = {d + i for d, tensor in parsed.tensors.items() for i in range(_width(tensor))}
        return None if x._split.dim in touched else call.local(x, target=x)

    aliases_of(x).forget_copy(value, parsed.basic)
    entry, length = parsed.basic[parsed.token_entry], x._split.layout.length
    if type(entry) is int:
        return partial(_assign, x, parsed, value) if -length <= entry < length else None
    return partial(_assign, x, parsed, value) if is_view(x, range(length)[entry]) else None


def _fill(x: Sharded, mask: Tensor, value: Any) -> None:
    x.masked_fill_(mask[(..., *[None] * (x.ndim - mask.ndim))], value)


def _assign(x: Sharded, index: _Index, value: Any) -> None:
    entry = index.basic[index.token_entry]
    one = type(entry) is int
    target = x[index.with_tokens(slice(entry, entry + 1 or None) if one else entry)]
    if not isinstance(value, Tensor):
        target.fill_(value)
        return
    while value.ndim > target.ndim - one and value.size(0) == 1:
        value = value[0]
    if one:
        shape = [size for dim, size in enumerate(target.shape) if dim != index.token_dim]
        value = value.expand(shape).unsqueeze(index.token_dim)
    target.copy_(value)


@rule(ops("index_select"))
def index_select(call: Call, input: Tensor, dim: int, index: Tensor) -> Route:
    along = axis(dim, input.ndim)
    if along is None or index.ndim != 1 or index.dtype not in _INDEX_DTYPES or index is input:
        return None
    if not isinstance(input, Sharded):
        return call.local(call.sharded[0], along)
    if along != input._split.dim:
        return call.local(input)
    return lambda: take_tokens(input, _in_range(whole_of(index), input.size(along), 0))


def _aligned_with_index(call: Call, input: Tensor, dim: Any, index: Tensor) -> Route:
    """Gathers and scatters are local if they work along another dimension than the tokens."""
    along, target = axis(dim, input.ndim), call.target
    anchor = call.sharded[0] if target is None else target
    if along is None or not isinstance(anchor, Sharded) or along == anchor._split.dim:
        return None
    own, layout = anchor._split
    if any(t.ndim != input.ndim or t.size(own) != layout.length for t in call.tensors):
        return None
    return call.local(anchor, cut=lambda _: own, target=target)


@rule(ops("gather"))
def gather(
    call: Call, input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False
) -> Route:
    if sparse_grad:
        return None
    is_lookup = isinstance(index, Sharded) and not isinstance(input, Sharded)
    if is_lookup and axis(dim, input.ndim) == call.sharded[0]._split.dim:
        return call.local(call.sharded[0])
    return _aligned_with_index(call, input, dim, index)


@rule(ops("take_along_dim"))
def take_along_dim(call: Call, input: Tensor, indices: Tensor, dim: int | None = None) -> Route:
    return _aligned_with_index(call, input, dim, indices)


@rule(ops("scatter scatter_ scatter_add scatter_add_ scatter_reduce scatter_reduce_"))
def scatter(call: Call, input: Tensor, dim: int, index: Tensor, *args: Any, **kwargs: Any) -> Route:
    return _aligned_with_index(call, input, dim, index)
