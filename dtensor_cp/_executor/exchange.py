"""Tokens travel to their readers, and what the readers compute for them travels back.

Each stage is one ``all_to_all_single``, which every backend has and which was gloo's fastest call.
A message is ``[tokens, batch, heads, size]``, and holds several tensors side by side.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dtensor_cp._compat.profiling import in_phase, phase
from dtensor_cp._failures import doing
from dtensor_cp._planning.rank_plan import Stage
from dtensor_cp._runs import Runs, as_index, count, select

# Starts an all-to-all of flat tensors, (received, sent, sizes by sender, sizes by receiver), and
# returns something to `wait()` on. A process group is one; an emulation brings its own.
Transport = Callable[[Tensor, Tensor, list[int], list[int]], Any]


def over(group: dist.ProcessGroup | None) -> Transport:
    return partial(dist.all_to_all_single, group=group, async_op=True)


class InFlight:
    """``send`` and ``receive`` count the entries of the first dimension, for each rank."""

    def __init__(
        self,
        message: Tensor,
        send: Sequence[int],
        receive: Sequence[int],
        transport: Transport,
        activity: str,
    ) -> None:
        # Flat, since ranks with different heads take part in one call.
        self._sent = message.contiguous().view(-1)  # alive until the transfer ends
        self._received = message.new_empty((sum(receive), *message.shape[1:]))
        width = math.prod(message.shape[1:])
        incoming, outgoing = ([n * width for n in counts] for counts in (receive, send))
        self._doing = doing(activity)
        with self._doing:
            self._work = transport(self._received.view(-1), self._sent, incoming, outgoing)

    def wait(self) -> Tensor:
        with phase("wait"), self._doing:
            self._work.wait()
        del self._sent
        return self._received


def fields(message: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
    """The tensors in a message, as ``[batch, heads, tokens, size]`` views."""
    return message.permute(1, 2, 0, 3).split(list(sizes), dim=3)


class Fetcher:
    """Yields each stage with its tokens in ascending order, while the next stage travels.

    ``tensors`` are K and V, or the queries: alone, or with all that their backward needs. The first
    stage starts at once, so that it travels during the local work.
    """

    def __init__(
        self,
        tensors: Sequence[Tensor],
        dtype: torch.dtype,
        stages: Sequence[Stage],
        transport: Transport,
    ) -> None:
        self._tensors, self._dtype, self._stages, self._transport = (
            tensors,
            dtype,
            stages,
            transport,
        )
        self._sizes = [tensor.size(3) for tensor in tensors]
        self._next = self._start(0)

    def __iter__(self) -> Iterator[tuple[Stage, Sequence[Tensor]]]:
        for i, stage in enumerate(self._stages):
            yield stage, fields(self._take(i), self._sizes)

    @in_phase("fetch")
    def _take(self, i: int) -> Tensor:
        assert self._next is not None
        message, arrival = self._next.wait(), self._stages[i].arrival
        self._next = None
        if len(arrival) > 1:
            index = as_index(arrival, message.device)
            message = torch.empty_like(message).index_copy_(0, index, message)
        self._next = self._start(i + 1)
        return message

    @in_phase("pack")
    def _start(self, i: int) -> InFlight | None:
        if i == len(self._stages):
            return None
        stage, like = self._stages[i], self._tensors[0]
        counts = [count(runs) for runs in stage.send]
        shape = sum(counts), *like.shape[:2], sum(self._sizes)
        message = like.new_empty(shape, dtype=self._dtype)
        offsets = tuple(run for runs in stage.send for run in runs)
        for target, source in zip(fields(message, self._sizes), self._tensors, strict=True):
            target.copy_(select(source, 2, offsets))
        activity = "fetching K/V" if len(self._tensors) == 2 else "fetching queries"
        return InFlight(message, counts, stage.receive, self._transport, activity)


class Returner:
    """Sends each stage's results to the tokens' owners, and hands ours to ``absorb``."""

    def __init__(
        self,
        sizes: Sequence[int],
        absorb: Callable[[Runs, Sequence[Tensor]], None],
        transport: Transport,
        activity: str = "returning gradients",
    ) -> None:
        self._sizes, self._absorb, self._transport = sizes, absorb, transport
        self._activity = activity
        self._last: tuple[Stage, InFlight] | None = None

    def blank(self, like: Tensor, dtype: torch.dtype) -> tuple[Tensor, Sequence[Tensor]]:
        """A message of zeros for the tokens of ``like``, and its fields."""
        message = like.new_zeros((like.size(2), *like.shape[:2], sum(self._sizes)), dtype=dtype)
        return message, fields(message, self._sizes)

    @in_phase("return")
    def send(self, stage: Stage, message: Tensor) -> None:
        self.finish()
        expected = [count(runs) for runs in stage.send]
        message = select(message, 0, stage.arrival)
        in_flight = InFlight(message, stage.receive, expected, self._transport, self._activity)
        self._last = stage, in_flight

    def finish(self) -> None:
        if self._last is None:
            return
        (stage, in_flight), self._last = self._last, None
        # One peer at a time: no index repeats then, so the sum has the same order in every run.
        parts = in_flight.wait().split([count(runs) for runs in stage.send])
        for offsets, part in zip(stage.send, parts, strict=True):
            if offsets:
                self._absorb(offsets, fields(part, self._sizes))
