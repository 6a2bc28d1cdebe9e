"""Sums the ranks' parameter gradients in buckets, while backward goes on.

Note [Two nodes for a parameter]
The sum happens inside the autograd graph, before the gradient reaches the parameter. So hooks, DDP,
FSDP, accumulation and ``autograd.grad`` only ever see true gradients. One node hands the gradient
to a bucket, and a second waits for it. Autograd runs younger nodes first, so the waiting node is
created well before the parameter's first use: it then runs well after the bucket has left.
"""

from collections.abc import Iterable
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dtensor_cp._collectives import Ranks, total
from dtensor_cp._states import wide

_BUCKET_BYTES = 25 * 2**20


class GradientBuckets:
    """Serves one forward pass. ``parameters`` come roughly in their order of use."""

    def __init__(self, parameters: Iterable[Tensor], ranks: Ranks) -> None:
        self._parameters = list(parameters)
        self._places = {id(parameter): i for i, parameter in enumerate(self._parameters)}
        self._ends = list(accumulate(parameter.nbytes for parameter in self._parameters))
        self._waiting: list[tuple[Tensor, _Slot]] = []
        self._shared: dict[int, Tensor] = {}
        self._queue = _Queue(ranks)

    def share(self, tensor: Tensor) -> Tensor | None:
        """What to compute with in place of a parameter, or None if ``tensor`` has no bucket."""
        place = self._places.get(id(tensor))
        if place is None:
            return None
        if place not in self._shared:
            self._create_waiting_nodes(self._ends[place] + 2 * _BUCKET_BYTES)
            waiting, slot = self._waiting[place]
            if not (waiting.requires_grad and _same_data(waiting, tensor)):
                return None
            self._shared[place] = _Submit.apply(waiting, slot, self._queue)
        # An offloading hook may have swapped the parameter's data meanwhile.
        return self._shared[place] if _same_data(self._shared[place], tensor) else None

    def _create_waiting_nodes(self, up_to_bytes: int) -> None:
        while (
            len(self._waiting) < len(self._ends) and self._ends[len(self._waiting)] <= up_to_bytes
        ):
            slot = _Slot()
            self._waiting.append((_Wait.apply(self._parameters[len(self._waiting)], slot), slot))


def _same_data(alias: Tensor, parameter: Tensor) -> bool:
    return alias.data_ptr() == parameter.data_ptr() and alias.shape == parameter.shape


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
        self._grads = [
            part.view(grad.shape).copy_(grad)
            for part, grad in zip(flat.split(sizes), self._grads, strict=True)
        ]
        self._work = dist.all_reduce(flat, group=self._ranks.group, async_op=True)

    def result(self, index: int) -> Tensor:
        self.send()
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
    def forward(ctx: Any, waiting: Tensor, slot: _Slot, queue: _Queue) -> Tensor:
        ctx.slot, ctx.queue = slot, queue
        return waiting.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        if torch.is_grad_enabled():  # create_graph: the sum must be differentiable
            return total(grad, ctx.queue.ranks), None, None
        ctx.slot.ticket = ctx.queue, *ctx.queue.submit(grad)
        return grad.new_empty(()).expand(grad.shape), None, None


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
