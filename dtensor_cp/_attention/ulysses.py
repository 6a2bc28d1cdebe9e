"""Ulysses' change of layout: a group's members swap their tokens for heads, and back.

The swap is a call on the context group in which only members exchange data. So it needs no further
process groups, which all ranks of the job would have to create together.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._attention.autograd import attend
from dtensor_cp._attention.buffers import new_buffer
from dtensor_cp._attention.exchange import InFlight, Transport
from dtensor_cp._compat.profiling import phase
from dtensor_cp._core.layout import Layout
from dtensor_cp._core.runs import Run, Runs, add_at, count, put_at, select, select_into
from dtensor_cp._core.states import acc_dtype
from dtensor_cp._core.uploads import Upload
from dtensor_cp._kernels.interface import Problem, Sum
from dtensor_cp._kernels.triton import launching
from dtensor_cp._kernels.triton.glue import Add, Box, Copy, Place
from dtensor_cp._planning.rank_plan import RankPlan
from dtensor_cp._planning.ulysses import members, slots, split_heads

_ACTIVITY = "swapping heads"


def attend_in_ulysses_groups(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    problem: Problem,
    plan: RankPlan,
    transport: Transport,
    layouts: tuple[Layout, Layout],
    rank: int,
    ulysses_size: int,
) -> tuple[Tensor, Tensor]:
    """This rank's rows of ``(out, lse)``. The lse means nothing unless the problem returns it."""
    heads = split_heads(q.size(1), k.size(1), ulysses_size)
    row_slots, key_slots = (slots(layout, rank, ulysses_size) for layout in layouts)
    rows = _Shares(tuple(own.query for own in heads), row_slots)
    keys = _Shares(tuple(own.kv for own in heads), key_slots)
    group = _UlyssesGroup(layouts[0].world_size, members(rank, ulysses_size), rank % ulysses_size)
    memory_order = [*sorted(range(3), key=q.stride, reverse=True), 3]
    swap = partial(_SwapFunction.apply, _Swapper(group, transport, memory_order))

    q, k, v = swap((rows, keys, keys), True, q, k, v)
    out, lse = attend(q, k, v, replace(problem, heads=heads[group.member]), plan, transport)
    (out,) = swap((rows,), False, out)
    if problem.returns_lse:
        lse = swap((rows,), False, lse[..., None])[0][..., 0]
    return out, lse


class _UlyssesGroup(NamedTuple):
    world_size: int
    ranks: range
    member: int  # this rank's place among them


class _Shares(NamedTuple):
    """Each member's heads of one tensor, and where its tokens lie among the group's."""

    heads: tuple[Run, ...]
    slots: tuple[Runs, ...]


class _Slab(NamedTuple):
    """The heads and tokens of one tensor that go to one member, or come from it."""

    field: int  # which of the tensors
    heads: Run
    tokens: Runs
    shape: tuple[int, int, int, int]

    def heads_of(self, tensors: Sequence[Tensor]) -> Tensor:
        return tensors[self.field][:, slice(*self.heads)]


class _SwapSide:
    """The tensors before or after a swap, cut into slabs that follow each other in a message.

    With ``by_heads`` they hold the group's tokens for this member's heads, and otherwise its own
    tokens for all heads. A device asks for the tables of the Triton kernels.
    """

    def __init__(
        self,
        by_heads: bool,
        group: _UlyssesGroup,
        shares: tuple[_Shares, ...],
        batch: int,
        sizes: tuple[int, ...],
        device: torch.device | None,
    ) -> None:
        self.shapes, self.own, self.others = [], list[_Slab](), list[_Slab]()
        self.entries = [0] * group.world_size  # that travel, for each rank
        for (heads, places), size in zip(shares, sizes, strict=True):
            own_heads, own_tokens = count((heads[group.member],)), count(places[group.member])
            all_heads, all_tokens = max(stop for _, stop in heads), sum(map(count, places))
            sides = (own_heads, all_tokens) if by_heads else (all_heads, own_tokens)
            self.shapes.append((batch, *sides, size))
        for member, rank in enumerate(group.ranks):
            for field, (_, height, width, size) in enumerate(self.shapes):
                run = (0, height) if by_heads else shares[field].heads[member]
                runs = shares[field].slots[member] if by_heads else ((0, width),)
                slab = _Slab(field, run, runs, (batch, count((run,)), count(runs), size))
                if member == group.member:
                    self.own.append(slab)
                else:
                    self.others.append(slab)
                    self.entries[rank] += math.prod(slab.shape)
        # Members may share a KV head. Its parts are then added up.
        self.overlaps = [
            not by_heads and count(share.heads) > shape[1]
            for share, shape in zip(shares, self.shapes, strict=True)
        ]
        if device is not None:
            boxes, self.upload = list(self._boxes()), Upload(device)
            self.copy = Copy(boxes, sizes, self.upload)
            self.add = Add(boxes, sizes, self.upload) if any(self.overlaps) else None
            self.upload.send()

    def views(self, message: Tensor) -> Iterator[tuple[_Slab, Tensor]]:
        """The other members' slabs in a message."""
        parts = message.split([math.prod(slab.shape) for slab in self.others])
        for slab, part in zip(self.others, parts, strict=True):
            yield slab, part.view(slab.shape)

    def _boxes(self) -> Iterator[Box]:
        """The boxes of a buffer that holds the member's own slabs, and then the message."""
        offset = 0
        for field, run, runs, (batch, heads, tokens, size) in self.own + self.others:
            for row in range(batch):
                place = Place(offset, tokens * size, size)
                for start, stop in runs:
                    yield Box(field, row, run, (start, stop), place)
                    place = place.moved(0, stop - start)
                offset += heads * tokens * size


_side_of = lru_cache(maxsize=128)(_compat.outside_modes(_SwapSide))


@dataclass(frozen=True)
class _Swapper:
    group: _UlyssesGroup
    transport: Transport
    memory_order: list[int]  # of the results

    def swap(self, shares: Any, to_heads: bool, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Swaps the member's tokens with all heads for the group's with its heads, or back."""
        like, sizes = tensors[0], tuple(x.size(3) for x in tensors)
        is_fused = launching.runs_on(like) and like.dtype != torch.float64
        key = self.group, shares, len(like), sizes, like.device if is_fused else None
        source, target = _side_of(not to_heads, *key), _side_of(to_heads, *key)
        return (self._with_triton if is_fused else self._with_torch)(tensors, source, target)

    def _with_torch(
        self, tensors: Sequence[Tensor], source: _SwapSide, target: _SwapSide
    ) -> list[Tensor]:
        like, empty = tensors[0], self._allocator(tensors[0])
        message = new_buffer(like, sum(source.entries))
        for slab, part in source.views(message):
            select_into(part, slab.heads_of(tensors), 2, slab.tokens)
        transfer = InFlight(message, source.entries, target.entries, self.transport, _ACTIVITY)
        results = [
            empty(shape, dtype=acc_dtype(like.dtype)).zero_() if adds else empty(shape)
            for shape, adds in zip(target.shapes, target.overlaps, strict=True)
        ]
        own = (select(slab.heads_of(tensors), 2, slab.tokens) for slab in source.own)
        for slab, part in [*zip(target.own, own, strict=True), *target.views(transfer.wait())]:
            write = add_at if target.overlaps[slab.field] else put_at
            write(slab.heads_of(results), 2, slab.tokens, part)
        return [result.to(like.dtype) for result in results]

    def _with_triton(
        self, tensors: Sequence[Tensor], source: _SwapSide, target: _SwapSide
    ) -> list[Tensor]:
        """One launch packs all tensors, and one unpacks them."""
        like, own = tensors[0], sum(math.prod(slab.shape) for slab in source.own)
        results = list(map(self._allocator(like), target.shapes))
        sent, received = (like.new_empty(own + sum(side.entries)) for side in (source, target))
        source.upload.use()
        target.upload.use()
        source.copy.pack(tensors, [sent] * len(tensors))
        entries = source.entries, target.entries
        transfer = InFlight(sent[own:], *entries, self.transport, _ACTIVITY, received[own:])
        received[:own].copy_(sent[:own])
        transfer.wait()
        if target.add is None:
            target.copy.unpack(results, [received] * len(results))
        else:
            target.add([Sum(result.zero_()) for result in results], [received] * len(results))
        return results

    def _allocator(self, like: Tensor) -> Callable[..., Tensor]:
        options: dict[str, Any] = {"dtype": like.dtype, "device": like.device}
        return partial(torch.empty_permuted, physical_layout=self.memory_order, **options)


class _SwapFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, swapper: _Swapper, shares: Any, to_heads: bool, *tensors: Tensor) -> Any:
        ctx.back = swapper, shares, not to_heads
        with _compat.outside_selective_checkpoint(), phase("swap heads"):
            return tuple(swapper.swap(shares, to_heads, tensors))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        return None, None, None, *_SwapFunction.apply(*ctx.back, *grads)
