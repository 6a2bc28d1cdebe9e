"""Binds each step to views of buffers that are allocated once, so that a run only makes calls."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dtensor_cp.replay._plan import ReplayPlan
from dtensor_cp.replay._row import COLLECTIVES, TRANSFERS
from dtensor_cp.replay._steps import ResolvedRow, aligned, peer_stage, product_shape
from dtensor_cp.replay._world import Groups

_SPIN_S = 2e-4  # a sleep overshoots by about this much, so its end is spent awake


@dataclass(frozen=True)
class MessageViews:
    """The tensors of a call. ``sent`` and ``received`` count the elements for each member."""

    members: tuple[int, ...]  # for a transfer: the sender, then the receiver
    input: Tensor
    output: Tensor
    sent: Sequence[int] = ()
    received: Sequence[int] = ()


@dataclass(frozen=True, slots=True)
class BoundRow:
    step: ResolvedRow
    start: Callable[[], Any]  # returns something to `wait` for, unless the step blocks
    message: MessageViews | None = None


class _Batch:
    """Sends and receives that the first wait posts and finishes together. See Note [Batches]."""

    def __init__(self) -> None:
        self._transfers: list[dist.P2POp] = []

    def add(self, transfer: dist.P2POp) -> "_Batch":
        self._transfers.append(transfer)
        return self

    def wait(self) -> None:
        transfers, self._transfers = self._transfers, []
        for work in dist.batch_isend_irecv(transfers) if transfers else ():
            work.wait()


class Binder:
    def __init__(self, plan: ReplayPlan, rank: int, device: torch.device) -> None:
        self._plan, self._rank, self._device = plan, rank, device
        self._schedule = schedule = plan.schedule_of(rank)
        self._offsets = [0, *accumulate(schedule.lane_sizes)]
        # Zeros, which stay zeros however often they are summed in place.
        self._buffer = torch.zeros(self._offsets[-1], dtype=torch.bfloat16, device=device)
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        generator = torch.Generator(device).manual_seed(0)
        self._matrices = [
            torch.rand(size, dtype=dtype, device=device, generator=generator)
            for size in schedule.gemm_sizes
        ]
        self._batch = _Batch()

    def calls(self, groups: Groups) -> list[BoundRow]:
        order = list(zip(self._schedule.steps, self._schedule.lanes, strict=True))
        bound = {key: self._bind(*key, groups) for key in dict.fromkeys(order)}
        return [bound[key] for key in order]

    def _bind(self, step: ResolvedRow, lane: int, groups: Groups) -> BoundRow:
        row = step.row
        if row.operation in COLLECTIVES:
            message = self._message(step, lane)
            start = _collective(step, message, groups[row.group, row.subgroup])
            return BoundRow(step, partial(start, async_op=True) if row.overlap else start, message)
        if row.operation in TRANSFERS:
            return self._transfer(step, lane, groups["pp", None])
        return BoundRow(
            step, self._computation(step) if row.operation == "computation" else _nothing
        )

    def _view(self, start: int, elements: int) -> Tensor:
        return self._buffer[start : start + elements]

    def _message(self, step: ResolvedRow, lane: int) -> MessageViews:
        row, topology = step.row, self._plan.topology
        assert row.group is not None
        members = topology.members(self._rank, row.group, row.subgroup)
        inputs, outputs, n = step.inputs, step.outputs, step.members
        sent, received = [inputs // n] * n, [outputs // n] * n
        if row.splits is not None:
            index = {rank: i for i, rank in enumerate(topology.members(self._rank, row.group))}
            me, elements = index[self._rank], self._plan.options.elements
            sent = [elements(row.splits[me][index[peer]]) for peer in members]
            received = [elements(row.splits[index[peer]][me]) for peer in members]
            inputs, outputs = sum(sent), sum(received)
        start = self._offsets[lane]
        views = self._view(start, inputs), self._view(start + aligned(step.inputs), outputs)
        return MessageViews(members, *views, sent, received)

    def _transfer(self, step: ResolvedRow, lane: int, group: dist.ProcessGroup) -> BoundRow:
        topology = self._plan.topology
        stage = peer_stage(step.row, topology.stage_of(self._rank))
        peer = topology.members(self._rank, "pp")[stage]
        tensor = self._view(self._offsets[lane], step.inputs)
        sends = step.row.operation == "isend"
        transfer = dist.P2POp(dist.isend if sends else dist.irecv, tensor, peer, group)
        ends = (self._rank, peer) if sends else (peer, self._rank)
        return BoundRow(
            step, partial(self._batch.add, transfer), MessageViews(ends, tensor, tensor)
        )

    def _computation(self, step: ResolvedRow) -> Callable[[], Any]:
        row = step.row
        if step.gemm:
            assert row.shapes is not None
            shapes = (*row.shapes, product_shape(row.shapes))
            left, right, product = (
                matrix[: math.prod(shape)].view(tuple(shape))
                for matrix, shape in zip(self._matrices, shapes, strict=True)
            )
            return partial(torch.matmul, left, right, out=product)
        seconds = row.seconds
        if isinstance(seconds, Sequence):
            members = self._plan.topology.members(self._rank, row.group or "cp")
            seconds = seconds[members.index(self._rank)]
        return partial(_sleep, seconds or 0.0, self._device)


def _nothing() -> None:
    pass


def _sleep(seconds: float, device: torch.device) -> None:
    if device.type == "cuda":  # the host runs ahead, and would sleep beside earlier steps
        torch.cuda.current_stream(device).synchronize()
    end = time.perf_counter() + seconds
    if seconds > _SPIN_S:
        time.sleep(seconds - _SPIN_S)
    while time.perf_counter() < end:
        pass


def _collective(
    step: ResolvedRow, message: MessageViews, group: dist.ProcessGroup
) -> Callable[..., Any]:
    input, output, root = message.input, message.output, message.members[step.root]
    match step.row.operation:
        case "barrier":
            return partial(dist.barrier, group)
        case "broadcast":
            return partial(dist.broadcast, input, root, group)
        case "reduce":
            return partial(dist.reduce, input, root, group=group)
        case "all_reduce":
            return partial(dist.all_reduce, input, group=group)
        case "all_gather":
            return partial(dist.all_gather, list(output.tensor_split(step.members)), input, group)
        case "reduce_scatter":
            parts = list(input.tensor_split(step.members))
            return partial(dist.reduce_scatter, output, parts, group=group)
        case "all_gather_into_tensor":  # torch 2.13 renames this and the next
            gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
            return partial(gather, output, input, group)
        case "reduce_scatter_tensor":
            scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
            return partial(scatter, output, input, group=group)
    received, sent = ([*message.received], [*message.sent]) if step.row.splits else (None, None)
    return partial(dist.all_to_all_single, output, input, received, sent, group=group)
