"""Sums the ranks' parameter gradients in buckets, while backward goes on.

Note [Two nodes for a parameter]
The sum happens inside the autograd graph, before the gradient reaches the parameter. So hooks, DDP,
FSDP, accumulation and ``autograd.grad`` only ever see true gradients. One node hands the gradient
to a bucket, and a second waits for it. Autograd runs younger nodes first, so the waiting node is
created well before the parameter's first use: it then runs well after the bucket has left.
"""

from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from dtensor_cp import _compat
from dtensor_cp._collectives import Ranks, total
from dtensor_cp._compat import engine
from dtensor_cp._failures import doing
from dtensor_cp._states import wide

_BUCKET_BYTES = 25 * 2**20
# From a node and a rank's part of a gradient, what to pass on instead of the sum; None to sum it.
Handover = Callable[[Any, Tensor], Tensor | None]


class GradientBuckets:
    """Serves one forward pass. ``parameters`` come roughly in their order of use."""

    def __init__(self, parameters: Iterable[Tensor], ranks: Ranks) -> None:
        self._parameters = list(parameters)
        self._places = {id(parameter): i for i, parameter in enumerate(self._parameters)}
        self._starts = [0, *accumulate(_data(parameter).nbytes for parameter in self._parameters)]
        self._waiting: list[tuple[Tensor, _Slot]] = []
        self._shared: dict[int, Tensor] = {}
        self._queue = _Queue(ranks)

    def share(self, tensor: Tensor, handover: Handover | None) -> Tensor | None:
        """What to compute with in place of a parameter, or None if ``tensor`` has no bucket."""
        place = self._places.get(id(tensor))
        if place is None:
            return None
        if place not in self._shared:
            self._create_waiting_nodes(self._starts[place + 1] + 2 * _BUCKET_BYTES)
            waiting, slot = self._waiting[place]
            if not (waiting.requires_grad and _same_data(waiting, tensor)):
                return None
            shared = self._shared[place] = _submit(waiting, slot, self._queue, handover)
            return shared
        # An offloading hook may have swapped the parameter's data meanwhile.
        return self._shared[place] if _same_data(self._shared[place], tensor) else None

    def _create_waiting_nodes(self, up_to_bytes: int) -> None:
        for place in range(len(self._waiting), len(self._parameters)):
            if self._starts[place] > up_to_bytes:
                break
            slot = _Slot()
            self._waiting.append((_wait(local_part(self._parameters[place]), slot), slot))


class RecomputedBuckets:
    """Serves one recomputation, which a reentrant checkpoint follows by a backward of its own.

    Its parameters are not known beforehand, so each waiting node is made late and then postponed.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._queue, self._count = _Queue(ranks), 0
        self._shared: dict[int, Tensor] = {}

    def share(self, tensor: Tensor, handover: Handover | None) -> Tensor:
        shared = self._shared.get(id(tensor))
        if shared is None or not _same_data(shared, tensor):
            slot = _Slot()
            waiting = _wait(local_part(tensor), slot)
            engine.postpone(waiting.grad_fn, self._count)
            self._count += 1
            shared = self._shared[id(tensor)] = _submit(waiting, slot, self._queue, handover)
        return shared


def local_part(parameter: Tensor) -> Tensor:
    """Of a tensor-parallel parameter, what this rank holds. Differentiable."""
    if not isinstance(parameter, DTensor):
        return parameter
    with _compat.outside_selective_checkpoint():  # a recomputation takes these at other times
        return parameter.to_local()


def _data(parameter: Tensor) -> Tensor:
    return _compat.local_data(parameter) if isinstance(parameter, DTensor) else parameter


def _same_data(alias: Tensor, parameter: Tensor) -> bool:
    data = _data(parameter)
    return alias.data_ptr() == data.data_ptr() and alias.shape == data.shape


class _Bucket:
    def __init__(self, like: Tensor, ranks: Ranks) -> None:
        self._kind, self._ranks = (wide(like.dtype), like.device), ranks
        self._grads: list[Tensor] = []
        self._bytes = 0
        self._work: Any = None

    def takes(self, grad: Tensor) -> bool:
        return self._work is None and self._kind == (wide(grad.dtype), grad.device)

    def add(self, grad: Tensor) -> int:
        self._grads.append(grad)
        self._bytes += grad.nbytes
        if self._bytes >= _BUCKET_BYTES:
            self.send()
        return len(self._grads) - 1

    def send(self) -> None:
        if self._work is not None:
            return
        sizes, (dtype, device) = [grad.numel() for grad in self._grads], self._kind
        flat = torch.empty(sum(sizes), dtype=dtype, device=device)
        torch.cat([grad.reshape(-1) for grad in self._grads], out=flat)  # one kernel for all
        self._grads = list(map(Tensor.view_as, flat.split(sizes), self._grads))
        with doing("summing gradient buckets"):
            self._work = dist.all_reduce(flat, group=self._ranks.group, async_op=True)

    def result(self, index: int) -> Tensor:
        self.send()
        with doing("summing gradient buckets"):
            self._work.wait()
        # A new object, so that autograd can take it for `.grad` without a copy.
        return self._grads[index].detach()


class _Queue:
    """The bucket being filled."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self._open: _Bucket | None = None

    def submit(self, grad: Tensor) -> tuple[_Bucket, int]:
        if self._open is None or not self._open.takes(grad):
            if self._open is not None:
                self._open.send()
            self._open = _Bucket(grad, self.ranks)
        return self._open, self._open.add(grad)

    def release(self, bucket: _Bucket) -> None:
        if self._open is bucket:
            self._open = None


class _Slot:
    """Where a parameter's gradient lies, between its two nodes."""

    ticket: tuple[_Queue, _Bucket, int] | None = None


class _Submit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, waiting: Tensor, slot: _Slot, queue: _Queue, handover: Any) -> Tensor:
        ctx.slot, ctx.queue, ctx.handover = slot, queue, handover
        return waiting.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        if torch.is_grad_enabled():  # create_graph: the sum must be differentiable
            return total(grad, ctx.queue.ranks), None, None, None
        if ctx.handover is not None and (part := ctx.handover(ctx, grad)) is not None:
            return part, None, None, None
        ctx.slot.ticket = ctx.queue, *ctx.queue.submit(grad)
        # Nobody uses it, but anomaly detection would raise if it happened to be NaN.
        return grad.new_zeros(()).expand(grad.shape), None, None, None


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor, slot: _Slot) -> Tensor:
        ctx.slot = slot
        return parameter.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        ticket, ctx.slot.ticket = ctx.slot.ticket, None
        if ticket is None:
            return grad, None
        queue, bucket, index = ticket
        queue.release(bucket)
        return bucket.result(index), None


_submit, _wait = _compat.quick_apply(_Submit), _compat.quick_apply(_Wait)
