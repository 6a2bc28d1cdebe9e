"""Ulysses' change of layout: a group's members swap their tokens for heads, and back.

The swap is a call on the context group in which only members exchange data. So it needs no further
process groups, which all ranks of the job would have to create together.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._attention.autograd import attend
from dtensor_cp._attention.buffers import new_buffer
from dtensor_cp._attention.exchange import InFlight, Transport
from dtensor_cp._attention.fused_swap import fused_swap
from dtensor_cp._compat.profiling import phase
from dtensor_cp._core.layout import Layout
from dtensor_cp._core.runs import Run, Runs, count, put_at, select
from dtensor_cp._core.states import acc_dtype
from dtensor_cp._kernels.interface import Problem
from dtensor_cp._kernels.triton import launching
from dtensor_cp._planning.rank_plan import RankPlan
from dtensor_cp._planning.ulysses import members, slots, split_heads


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
    """As `attend`, but the lse means nothing unless the problem returns it."""
    heads = split_heads(q.size(1), k.size(1), ulysses_size)
    row_slots, key_slots = (slots(layout, rank, ulysses_size) for layout in layouts)
    order = sorted(range(3), key=q.stride, reverse=True)
    rows = _Shares(tuple(own.query for own in heads), row_slots, [*order, 3])
    keys = _Shares(tuple(own.kv for own in heads), key_slots, [*order, 3])
    group = _UlyssesGroup(
        transport, layouts[0].world_size, members(rank, ulysses_size), rank % ulysses_size
    )

    q, k, v = _Swap.apply(group, (rows, keys, keys), True, q, k, v)
    out, lse = attend(q, k, v, replace(problem, heads=heads[group.member]), plan, transport)
    (out,) = _Swap.apply(group, (rows,), False, out)
    if problem.returns_lse:
        lse = _Swap.apply(group, (rows,), False, lse[..., None])[0][..., 0]
    return out, lse


class _Shares(NamedTuple):
    """Of one tensor, for each member."""

    heads: tuple[Run, ...]
    slots: tuple[Runs, ...]
    memory_order: list[int]


@dataclass(frozen=True)
class _UlyssesGroup:
    transport: Transport
    world_size: int
    members: range
    member: int

    def to_heads(self, tensors: Sequence[Tensor], shares: Sequence[_Shares]) -> list[Tensor]:
        """From the member's tokens with all heads, to the group's tokens with its heads."""
        sent, shapes, results = [], [], []
        for x, (heads, places, order) in zip(tensors, shares, strict=True):
            start, stop = heads[self.member]
            sent.append([x[:, slice(*run)] for run in heads])
            shapes.append([(len(x), stop - start, count(runs), x.size(3)) for runs in places])
            shape = len(x), stop - start, sum(map(count, places)), x.size(3)
            results.append(torch.empty_permuted(shape, order, dtype=x.dtype, device=x.device))
        for result, share, pieces in zip(results, shares, self._swap(sent, shapes), strict=True):
            for runs, piece in zip(share.slots, pieces, strict=True):
                put_at(result, 2, runs, piece)
        return results

    def to_tokens(self, tensors: Sequence[Tensor], shares: Sequence[_Shares]) -> list[Tensor]:
        """The transpose: the parts of a head that several members have are added up."""
        sent, shapes, results = [], [], []
        for x, (heads, places, _) in zip(tensors, shares, strict=True):
            tokens = count(places[self.member])
            sent.append([select(x, 2, runs) for runs in places])
            shapes.append([(len(x), stop - start, tokens, x.size(3)) for start, stop in heads])
        for (heads, _, order), pieces in zip(shares, self._swap(sent, shapes), strict=True):
            like, all_heads = pieces[0], max(stop for _, stop in heads)
            overlap = count(heads) > all_heads
            shape = len(like), all_heads, *like.shape[2:]
            dtype = acc_dtype(like.dtype) if overlap else like.dtype
            result = torch.empty_permuted(shape, order, dtype=dtype, device=like.device)
            if overlap:
                result.zero_()
            for run, piece in zip(heads, pieces, strict=True):
                (Tensor.add_ if overlap else Tensor.copy_)(result[:, slice(*run)], piece)
            results.append(result.to(like.dtype))
        return results

    def fused(
        self, tensors: Sequence[Tensor], shares: Sequence[_Shares], to_heads: bool
    ) -> list[Tensor]:
        """`to_heads` or `to_tokens`, with Triton kernels."""
        like, results = tensors[0], []
        for x, (heads, places, order) in zip(tensors, shares, strict=True):
            sides = max(stop for _, stop in heads), count(places[self.member])
            if to_heads:
                sides = count((heads[self.member],)), sum(map(count, places))
            shape = len(x), *sides, x.size(3)
            results.append(torch.empty_permuted(shape, order, dtype=x.dtype, device=x.device))
        sizes = tuple(x.size(3) for x in tensors)
        swap = fused_swap(
            tuple(share[:2] for share in shares), self.member, len(like), sizes, like.device
        )
        swap.upload.use()
        ways = swap.by_tokens.entries, swap.by_heads.entries
        (own, *outgoing), (_, *incoming) = ways if to_heads else ways[::-1]
        message, received = (like.new_empty(own + sum(way)) for way in (outgoing, incoming))
        (swap.copy_tokens if to_heads else swap.copy_heads).pack(tensors, [message] * len(tensors))
        send, receive = map(self._by_rank, (outgoing, incoming))
        in_flight = InFlight(
            message[own:], send, receive, self.transport, "swapping heads", received[own:]
        )
        received[:own].copy_(message[:own])
        in_flight.wait()
        if to_heads:
            swap.copy_heads.unpack(results, [received] * len(results))
        else:
            swap.unpack_tokens(results, received)
        return results

    def _by_rank(self, of_others: list[int]) -> list[int]:
        entries = [0] * self.world_size
        entries[self.members.start : self.members.stop] = (
            *of_others[: self.member],
            0,
            *of_others[self.member :],
        )
        return entries

    def _swap(
        self, sent: list[list[Tensor]], shapes: Sequence[Sequence[tuple[int, ...]]]
    ) -> list[list[Tensor]]:
        """For each tensor and member, a piece goes out and one of the given shape comes in."""
        others = [member for member in range(len(self.members)) if member != self.member]
        places = [(tensor, member) for member in others for tensor in range(len(sent))]
        outgoing = [sent[tensor][member].numel() for tensor, member in places]
        incoming = [math.prod(shapes[tensor][member]) for tensor, member in places]
        send, receive = [0] * self.world_size, [0] * self.world_size
        message = new_buffer(sent[0][0], sum(outgoing))
        for (tensor, member), part, size in zip(
            places, message.split(outgoing), incoming, strict=True
        ):
            part.view(sent[tensor][member].shape).copy_(sent[tensor][member])
            send[self.members[member]] += len(part)
            receive[self.members[member]] += size
        in_flight = InFlight(message, send, receive, self.transport, "swapping heads")
        parts = in_flight.wait().split(incoming)
        received = [list(pieces) for pieces in sent]  # the member's own pieces stay
        for (tensor, member), part in zip(places, parts, strict=True):
            received[tensor][member] = part.view(shapes[tensor][member])
        return received


class _Swap(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, group: _UlyssesGroup, shares: Any, to_heads: bool, *tensors: Tensor
    ) -> Any:
        ctx.back = group, shares, not to_heads
        with _compat.outside_selective_checkpoint(), phase("swap heads"):
            if launching.runs_on(tensors[0]) and tensors[0].dtype != torch.float64:
                return tuple(group.fused(tensors, shares, to_heads))
            return tuple((group.to_heads if to_heads else group.to_tokens)(tensors, shares))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        return None, None, None, *_Swap.apply(*ctx.back, *grads)
