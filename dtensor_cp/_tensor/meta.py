"""The metadata of sharded tensors: split, shape, strides and dtype.

Note [Strides]
The wrapper's strides decide whether `reshape` and `contiguous` copy, so ranks must agree on them. A
shard of one token or none cannot tell how its memory is ordered. So ops derive the result's strides
from those of their operands' wrappers, and make the shard follow.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from dtensor_cp._core.collectives import Split

CONTIGUOUS: tuple[int, ...] = ()  # in place of strides
_MOST = 1024
_Value = TypeVar("_Value")


@dataclass(frozen=True, eq=False, slots=True)
class ShardMeta:
    """A sharded tensor's metadata. An `OpCache` interns it, so identity is a cheap key."""

    split: Split
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype


class OpCache:
    """The metadata that a context has seen, and the routes and attention calls prepared for it."""

    __slots__ = (
        "_metas",
        "attention",
        "has_drawn",
        "head_widths",
        "routes",
        "tiles",
        "vocabulary",
    )

    def __init__(self) -> None:
        self._metas: dict[Any, ShardMeta] = {}
        self.routes: dict[Any, Any] = {}  # see op_cache.py
        self.attention: dict[Any, Any] = {}  # see _ops/attention.py
        self.vocabulary = 0  # the rows of the largest embedding; see _ops/head.py
        self.head_widths: set[int] = set()
        self.tiles: OpCache | None = None  # see Note [Tiles of a block]
        self.has_drawn = False  # see _ops/local_call.py

    def meta_of(self, shard: Tensor, split: Split, strides: Sequence[int] | None) -> ShardMeta:
        """The interned metadata of a shard. Without ``strides``, it has the shard's order."""
        order: Sequence[int] = shard.stride() if strides is None else tuple(strides)
        given = split, shard.shape, shard.dtype, strides is None, order
        if (meta := self._metas.get(given)) is not None:
            return meta
        shape = torch.Size(split.resized(shard.shape, split.layout.length))
        if strides is None:
            own_order = not shard.is_contiguous() or shard.size(split.dim) < 2
            order = dense_strides(shape, order, shard.shape) if own_order else CONTIGUOUS
        fields = split, shape, tuple(order), shard.dtype
        meta = self._metas.get(fields) or keep(self._metas, fields, ShardMeta(*fields))
        return keep(self._metas, given, meta)


def keep(table: dict[Any, _Value], key: Any, value: _Value, most: int = _MOST) -> _Value:
    """Adds to a table of an `OpCache`, which starts afresh when it is full."""
    if len(table) >= most:
        table.clear()
    table[key] = value
    return value


def dense_strides(shape: Sequence[int], strides: Sequence[int], sizes: Sequence[int]) -> list[int]:
    """Strides for ``shape``, in the memory order of a tensor with these strides and sizes."""
    result, step = [0] * len(shape), 1
    # Of two dimensions with one stride, the inner one has size 1.
    for dim in sorted(range(len(shape)), key=lambda d: (strides[d], sizes[d] > 1, -d)):
        result[dim], step = step, step * max(shape[dim], 1)
    return result


def in_memory_order(shard: Tensor, strides: Sequence[int]) -> Tensor:
    """``shard``, with its memory in the order of ``strides``. It almost always is already."""
    if not strides:
        return shard.contiguous()
    order = sorted(range(shard.ndim), key=strides.__getitem__, reverse=True)
    permuted = shard.permute(order)
    if permuted.is_contiguous():
        return shard
    return permuted.contiguous().permute([order.index(dim) for dim in range(shard.ndim)])
