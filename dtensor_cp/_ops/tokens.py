"""Picking tokens out of a sequence. They stay with their owners, under a new layout."""

from typing import Any

import torch
from torch import Tensor

from dtensor_cp._core.collectives import Split
from dtensor_cp._core.layout import taken, window
from dtensor_cp._core.runs import CPU, as_index, select
from dtensor_cp._core.uploads import sent_to
from dtensor_cp._tensor.meta import CONTIGUOUS
from dtensor_cp._tensor.sharded import Sharded, replicate, shard_of, wrap
from dtensor_cp._tensor.views import copied_view, note_view


def is_view(x: Sharded, span: range) -> bool:
    """Whether these tokens lie side by side on every rank."""
    offsets = window(x._split.layout, span.start, span.start + len(span))[1]
    return (span.step == 1 or len(span) < 2) and all(len(runs) <= 1 for runs in offsets)


def slice_tokens(x: Sharded, span: range, op: str, key: Any = None) -> Tensor:
    (dim, layout), context = x._split, x._context
    if span.step != 1 and len(span) > 1:
        return copied_view(
            take_tokens(x, torch.tensor(span, dtype=torch.int64, device=CPU)), x, op, key
        )
    kept, offsets = window(layout, span.start, span.start + len(span))
    split, own, shard = Split(dim, kept), offsets[context.ranks.rank], shard_of(x, may_defer=True)
    if not is_view(x, span):
        copy = shard.index_select(dim, as_index(own, shard.device))
        return copied_view(wrap(copy, split, context, CONTIGUOUS), x, op, key)
    view = wrap(select(shard, dim, own), split, context, x.stride())
    note_view(view, x)
    return view


def take_tokens(x: Sharded, positions: Tensor) -> Sharded:
    """The tokens at ``positions``, which is 1-D and in range."""
    (dim, layout), context = x._split, x._context
    kept, offsets = taken(layout, positions.to(CPU, torch.int64), context.ranks.rank)
    shard = shard_of(x, may_defer=True)
    picked = shard.index_select(dim, sent_to(shard.device, offsets))
    return wrap(picked, Split(dim, kept), context, CONTIGUOUS)


def in_range(positions: Tensor, size: int, lowest: int) -> Tensor:
    """All of ``positions``, on the CPU and counted from the front, checked on every rank."""
    positions = replicate(positions).to(CPU, torch.int64)
    if positions.numel() and not (lowest <= positions.min() and positions.max() < size):
        raise IndexError(f"An index is out of range for a dimension of size {size}.")
    return positions.where(positions >= 0, positions + size)


def one_token(x: Sharded, position: int, op: str, key: Any = None) -> Tensor:
    """The token at ``position``, without the token dimension, replicated."""
    length = x._split.layout.length
    if not -length <= position < length:
        raise IndexError(f"Index {position} is out of range for a sequence of {length} tokens.")
    token = slice_tokens(x, range(position % length, position % length + 1), op)
    return copied_view(replicate(token).squeeze(x._split.dim), x, op, key)
