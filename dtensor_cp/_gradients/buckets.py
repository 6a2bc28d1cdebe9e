"""All-reduces the partial gradients of parameters in buckets, while backward goes on.

Note [Two nodes for a parameter]
The sum happens inside the autograd graph, before the gradient reaches the parameter. So hooks, DDP,
FSDP, accumulation and ``autograd.grad`` only ever see true gradients. One node hands the gradient
to a bucket, and a second waits for it. Autograd runs younger nodes first, so the waiting node is
created well before the parameter's first use: it then runs well after the bucket has left.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from dtensor_cp import _compat
from dtensor_cp._compat import engine
from dtensor_cp._core.collectives import Ranks, all_reduce
from dtensor_cp._core.failures import collective
from dtensor_cp._core.states import acc_dtype
from dtensor_cp._gradients.attach import attach

_BUCKET_BYTES = 25 * 2**20
# From a node and a rank's partial gradient, what to pass on instead of the sum; None to sum it.
Handover = Callable[[Any, Tensor], Tensor | None]


class GradientBuckets:
    """The buckets of one forward pass. ``parameters`` come roughly in their order of use."""

    def __init__(self, parameters: Iterable[Tensor], ranks: Ranks) -> None:
        self._parameters = list(parameters)
        self._places = {id(parameter): i for i, parameter in enumerate(self._parameters)}
        self._starts = [0, *accumulate(_data(parameter).nbytes for parameter in self._parameters)]
        self._waiting: list[tuple[Tensor, _PendingGradient]] = []
        self._shared: dict[int, Tensor] = {}
        self._queue = _Queue(ranks)

    def all_reduce_grad(self, tensor: Tensor, handover: Handover | None) -> Tensor | None:
        """What to compute with in place of a parameter, or None if ``tensor`` has no bucket."""
        place = self._places.get(id(tensor))
        if place is None:
            return None
        if place in self._shared:
            # An offloading hook may have swapped the parameter's data meanwhile.
            return self._shared[place] if _same_data(self._shared[place], tensor) else None
        if len(self._waiting) < len(self._parameters):
            self._create_waiting_nodes(self._starts[place + 1] + 2 * _BUCKET_BYTES)
        waiting, ticket = self._waiting[place]
        if not (waiting.requires_grad and _same_data(waiting, tensor)):
            return None
        shared = self._shared[place] = _submitting(waiting, ticket, handover)
        return shared

    def _create_waiting_nodes(self, up_to_bytes: int) -> None:
        due = self._parameters[len(self._waiting) : bisect_right(self._starts, up_to_bytes)]
        self._waiting += [_waiting(parameter, self._queue) for parameter in due]


class RecomputedBuckets:
    """The buckets of a reentrant checkpoint's recomputation, which has a backward of its own.

    Its parameters are not known beforehand, so each waiting node is made late and then postponed.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._queue, self._count = _Queue(ranks), 0
        self._shared: dict[int, Tensor] = {}

    def all_reduce_grad(self, tensor: Tensor, handover: Handover | None) -> Tensor:
        shared = self._shared.get(id(tensor))
        if shared is None or not _same_data(shared, tensor):
            waiting, ticket = _waiting(tensor, self._queue)
            engine.postpone(waiting.grad_fn, self._count)
            self._count += 1
            shared = self._shared[id(tensor)] = _submitting(waiting, ticket, handover)
        return shared


def local_part(parameter: Tensor) -> Tensor:
    """The local tensor of a tensor-parallel parameter, or any other as it is. Differentiable."""
    if type(parameter) is nn.Parameter or not isinstance(parameter, DTensor):
        return parameter
    with _compat.outside_selective_checkpoint():  # a recomputation takes these at other times
        return parameter.to_local()


def _data(parameter: Tensor) -> Tensor:
    is_plain = type(parameter) is nn.Parameter or not isinstance(parameter, DTensor)
    return parameter if is_plain else _compat.local_data(parameter)


def _same_data(alias: Tensor, parameter: Tensor) -> bool:
    data = _data(parameter)
    return alias.data_ptr() == data.data_ptr() and alias.shape == data.shape


class _Bucket:
    """Gradients of one dtype and device that share an all-reduce."""

    def __init__(self, like: Tensor, ranks: Ranks) -> None:
        self._dtype, self._device, self._ranks = acc_dtype(like.dtype), like.device, ranks
        self._grads: list[Tensor] = []
        self._sums: dict[int, Tensor] = {}
        self._bytes = 0
        self._work: Any = None

    def takes(self, grad: Tensor) -> bool:
        same_dtype = grad.dtype is self._dtype or acc_dtype(grad.dtype) is self._dtype
        return self._work is None and same_dtype and grad.device == self._device

    def add(self, grad: Tensor) -> int:
        index = len(self._grads)
        self._grads.append(grad)
        self._bytes += grad.nbytes
        if self._bytes >= _BUCKET_BYTES:
            self.send()
        return index

    def send(self) -> None:
        if self._work is not None:
            return
        grads, self._grads = self._grads, []
        flat = torch.empty(sum(map(Tensor.numel, grads)), dtype=self._dtype, device=self._device)
        torch.cat(list(map(Tensor.flatten, grads)), out=flat)  # one kernel for all
        parts = flat.split([grad.numel() for grad in grads])
        self._sums = dict(enumerate(map(Tensor.view_as, parts, grads)))
        self._summing = collective("summing gradient buckets", self._ranks.group, flat)
        with self._summing:
            self._work = dist.all_reduce(flat, group=self._ranks.group, async_op=True)

    def result(self, index: int) -> Tensor:
        self.send()
        with self._summing:
            self._work.wait()
        # With no other reference to it, autograd takes it for `.grad` without a copy.
        return self._sums.pop(index)


class _Queue:
    """Puts each gradient into the open bucket, or opens a new one."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self._open: _Bucket | None = None

    def submit(self, grad: Tensor) -> tuple[_Bucket, int]:
        if self._open is None or not self._open.takes(grad):
            if self._open is not None:
                self._open.send()
            self._open = _Bucket(grad, self.ranks)
        return self._open, self._open.add(grad)

    def result(self, bucket: _Bucket, index: int) -> Tensor:
        if self._open is bucket:
            self._open = None
        return bucket.result(index)


class _PendingGradient:
    """A parameter's place in a bucket, between the node that submits and the one that waits."""

    __slots__ = ("_place", "_queue", "handover")

    def __init__(self, queue: _Queue) -> None:
        self._queue = queue
        self._place: tuple[_Bucket, int] | None = None
        self.handover: Handover | None = None

    def submit(self, grad: Tensor) -> Tensor | None:
        if torch.is_grad_enabled():  # create_graph: the sum must be differentiable
            return all_reduce(grad, self._queue.ranks)
        if self.handover and (part := self.handover(engine.running_node(), grad)) is not None:
            return part
        self._place = self._queue.submit(grad)
        return None

    def wait(self, grad: Tensor | None) -> Tensor:
        place, self._place = self._place, None
        if grad is not None:
            return grad
        assert place is not None, "A gradient was awaited before it was submitted."
        return self._queue.result(*place)


def _waiting(parameter: Tensor, queue: _Queue) -> tuple[Tensor, _PendingGradient]:
    source, ticket = local_part(parameter), _PendingGradient(queue)
    waiting = source.detach()
    attach(waiting, source, _PendingGradient.wait, ticket, False)
    return waiting, ticket


def _submitting(waiting: Tensor, ticket: _PendingGradient, handover: Handover | None) -> Tensor:
    shared, ticket.handover = waiting.detach(), handover
    attach(shared, waiting, _PendingGradient.submit, ticket, True)
    return shared
