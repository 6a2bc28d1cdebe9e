"""Reading tokens that other ranks own, such as the neighbours of a rank's runs.

Unlike `reshard`, several ranks may read one token, and the backward pass adds up its gradients.
Note [True gradients] applies: nothing here saves a tensor.
"""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._core.caching import RUN_BYTES, sized_cache
from dtensor_cp._core.collectives import Ranks, Split, as_bytes, as_movable
from dtensor_cp._core.failures import collective
from dtensor_cp._core.layout import Layout
from dtensor_cp._core.runs import Run, Runs, add_at, count, joined, put_at, select, select_into


@dataclass(frozen=True)
class _End:
    """One side of a move, as offsets in a rank's tensor of ``size`` tokens."""

    size: int
    own: Runs  # of the tokens that stay on the rank
    remote: Runs = ()  # of those that travel, peer after peer
    counts: tuple[int, ...] = ()  # how many for each peer


@dataclass(frozen=True)
class _HaloTransfer:
    source: _End
    target: _End
    name: str | None = None  # the same on every rank; None if no rank sends anything
    adds: bool = False  # whether several tokens may arrive in one place

    def transposed(self) -> "_HaloTransfer":
        return replace(self, source=self.target, target=self.source, adds=not self.adds)


def fetch(shard: Tensor, split: Split, wanted: tuple[Runs, ...], ranks: Ranks) -> Tensor:
    """The tokens at the positions ``wanted[rank]``, with zeros for those outside the sequence.

    Only the tokens that their reader lacks travel, in one all-to-all. The result is ``shard``
    itself if that is what the rank wants and nothing travels.
    """
    return _apply(shard, split.dim, _plan(split.layout, wanted, ranks.rank), ranks)


def pick(tensor: Tensor, dim: int, offsets: Runs) -> Tensor:
    """The entries at ``offsets``. Autograd saves nothing for it, however many runs they are."""
    size = count(offsets)
    move = _HaloTransfer(_End(tensor.size(dim), offsets), _End(size, joined([(0, size)])))
    return _apply(tensor, dim, move, None)


def _apply(tensor: Tensor, dim: int, move: _HaloTransfer, ranks: Ranks | None) -> Tensor:
    if move.name is None and move.source == move.target and _is_covered(move.source):
        return tensor
    return _Moved.apply(tensor, dim, move, ranks)


def _is_covered(end: _End) -> bool:
    return end.own == joined([(0, end.size)])


class _Moved(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, dim: int, move: _HaloTransfer, ranks: Ranks | None
    ) -> Tensor:
        ctx.dim, ctx.move, ctx.ranks = dim, move, ranks
        with _compat.outside_selective_checkpoint():
            return _moved(tensor.detach(), dim, move, ranks)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return _apply(grad, ctx.dim, ctx.move.transposed(), ctx.ranks), None, None, None


def _moved(tensor: Tensor, dim: int, move: _HaloTransfer, ranks: Ranks | None) -> Tensor:
    source, target = move.source, move.target
    shape = (*tensor.shape[:dim], target.size, *tensor.shape[dim + 1 :])
    is_filled = not move.adds and count(target.own) + count(target.remote) == target.size
    result = tensor.new_empty(shape) if is_filled else tensor.new_zeros(shape)
    tensor, places = as_movable(tensor), as_movable(result)
    write = add_at if move.adds else put_at
    if len(target.own) == 1:
        select_into(select(places, dim, target.own), tensor, dim, source.own)
    elif target.own:
        write(places, dim, target.own, select(tensor, dim, source.own))
    if move.name is not None and ranks is not None:
        received = _swap(select(tensor, dim, source.remote).movedim(dim, 0), move, ranks)
        write(places, dim, target.remote, received.movedim(0, dim))
    return result


def _swap(sent: Tensor, move: _HaloTransfer, ranks: Ranks) -> Tensor:
    """``sent`` has its tokens in front."""
    token = sent.shape[1:]
    received = sent.new_empty(sum(move.target.counts), *token)
    width = token.numel() * sent.element_size()
    incoming, outgoing = ([n * width for n in end.counts] for end in (move.target, move.source))
    size = f"tokens of {tuple(token)} of {sent.dtype}, {move.name}"
    with collective("exchanging a halo", ranks.group, size):
        flat = as_bytes(sent.clone(memory_format=torch.contiguous_format).view(-1))
        dist.all_to_all_single(as_bytes(received.view(-1)), flat, incoming, outgoing, ranks.group)
    return received


def _nbytes(move: _HaloTransfer) -> int:
    return RUN_BYTES * sum(len(end.own) + len(end.remote) for end in (move.source, move.target))


@sized_cache(256, _nbytes)
def _plan(layout: Layout, wanted: tuple[Runs, ...], rank: int) -> _HaloTransfer:
    picks: list[list[Run]] = [[] for _ in wanted]  # by reader
    slots: list[list[Run]] = [[] for _ in wanted]  # by owner
    crosses_ranks = False
    for reader, owner, offset, slot, size in _pieces(layout, wanted):
        crosses_ranks |= reader != owner
        if owner == rank:
            picks[reader].append((offset, offset + size))
        if reader == rank:
            slots[owner].append((slot, slot + size))

    def end(size: int, by_peer: list[list[Run]]) -> _End:
        remote = [() if peer == rank else joined(runs) for peer, runs in enumerate(by_peer)]
        return _End(size, joined(by_peer[rank]), joined(chain(*remote)), tuple(map(count, remote)))

    name = f"layouts {hash((layout, wanted)) % 2**24:x}" if crosses_ranks else None
    return _HaloTransfer(end(layout.sizes[rank], picks), end(count(wanted[rank]), slots), name)


def _pieces(layout: Layout, wanted: tuple[Runs, ...]) -> Iterator[tuple[int, ...]]:
    """The wanted runs, cut where the owner changes: reader, owner, offset, slot and size."""
    owned = sorted(
        (start, stop, owner, offset)
        for owner, own in enumerate(layout.runs)
        for (start, stop), offset in zip(own, _offsets(own), strict=False)
    )
    starts = [start for start, *_ in owned]
    for reader, runs in enumerate(wanted):
        for (first, end), slot in zip(runs, _offsets(runs), strict=False):
            for i in range(max(bisect_right(starts, first) - 1, 0), bisect_right(starts, end - 1)):
                start, stop, owner, offset = owned[i]
                low, high = max(first, start), min(end, stop)
                if low < high:
                    yield reader, owner, offset + low - start, slot + low - first, high - low


def _offsets(runs: Runs) -> Iterator[int]:
    return accumulate((stop - start for start, stop in runs), initial=0)
