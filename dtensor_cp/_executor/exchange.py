"""Tokens travel to their readers, and what the readers compute for them travels back.

Each stage is one ``all_to_all_single``, which every backend has and which was gloo's fastest call.
A message holds several tensors side by side. It is ``[tokens, batch, heads, size]``, so that the
parts for several ranks, or from them, form one tensor, unless it `goes_by_head`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dtensor_cp._compat.profiling import in_phase
from dtensor_cp._executor.buffers import new_buffer
from dtensor_cp._failures import doing
from dtensor_cp._planning.rank_plan import Stage
from dtensor_cp._runs import Runs, put_at, select, select_into

# Starts an all-to-all of flat tensors, (received, sent, sizes by sender, sizes by receiver), and
# returns something to `wait()` on. A process group is one; an emulation brings its own.
Transport = Callable[[Tensor, Tensor, list[int], list[int]], Any]


def over(group: dist.ProcessGroup | None) -> Transport:
    def start(received: Tensor, sent: Tensor, receive: list[int], send: list[int]) -> Any:
        return dist.all_to_all_single(received, sent, receive, send, group=group, async_op=True)

    return start


class InFlight:
    """``message`` is flat, since ranks with different heads take part in one call.

    ``send`` and ``receive`` count its entries, for each rank.
    """

    def __init__(
        self,
        message: Tensor,
        send: list[int],
        receive: list[int],
        transport: Transport,
        activity: str,
    ) -> None:
        self._sent = message  # alive until the transfer ends
        self._received = new_buffer(message, sum(receive))
        self._doing = doing(activity)
        with self._doing:
            self._work = transport(self._received, message, receive, send)

    @in_phase("wait")
    def wait(self) -> Tensor:
        with self._doing:
            self._work.wait()
        del self._sent
        return self._received


def goes_by_head(stage: Stage, like: Tensor) -> bool:
    """Whether messages are ``[batch, heads, tokens, size]``, which a CPU's kernels read faster."""
    return stage.in_pairs and like.is_cpu


class _Format:
    """Where the tensors lie in a flat message. One view each, since every op costs host time."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._batch, self._heads, _, _ = tensors[0].shape
        self._sizes = [tensor.shape[3] for tensor in tensors]
        self._size = sum(self._sizes)
        self.width = self._batch * self._heads * self._size  # of a token

    def entries(self, tokens: Sequence[int]) -> list[int]:
        return list(map(self.width.__mul__, tokens))

    def fields(self, stage: Stage, message: Tensor, tokens: int, first: int = 0) -> list[Tensor]:
        """The tensors as ``[batch, heads, tokens, size]`` views, from token ``first`` on."""
        by_head = goes_by_head(stage, message)
        head, token = (self._size * tokens, self._size) if by_head else (self._size, self.width)
        strides = self._heads * head, head, token, 1
        views, offset = [], first * self.width
        for size in self._sizes:
            shape = self._batch, self._heads, tokens, size
            views.append(message.as_strided(shape, strides, offset))
            offset += size
        return views


def _sorted(tokens: Tensor, arrival: Runs) -> Tensor:
    result = new_buffer(tokens, tokens.numel()).view_as(tokens)
    put_at(result, 0, arrival, tokens)
    return result


class Fetcher:
    """Gives each stage's tokens, sorted by its ``arrival``, while the next stage travels.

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
        self._tensors, self._dtype = tensors, dtype
        self._stages, self._transport = stages, transport
        self._format = _Format(tensors)
        self._next = self._start(stages[0]) if stages else None

    @in_phase("fetch")
    def take(self, i: int) -> list[Tensor]:
        """The tensors of stage ``i``, counted from 1. Stages must be taken in order."""
        assert self._next is not None
        message, stage = self._next.wait(), self._stages[i - 1]
        self._next, tokens = None, sum(stage.receive)
        if len(stage.arrival) > 1:
            message = _sorted(message.view(tokens, self._format.width), stage.arrival)
        if i < len(self._stages):
            self._next = self._start(self._stages[i])
        return self._format.fields(stage, message, tokens)

    @in_phase("pack")
    def _start(self, stage: Stage) -> InFlight:
        tokens = sum(stage.sent_counts)
        message = new_buffer(self._tensors[0], tokens * self._format.width, self._dtype)
        for target, source in zip(
            self._format.fields(stage, message, tokens), self._tensors, strict=True
        ):
            select_into(target, source, 2, stage.sent_offsets)
        activity = "fetching K/V" if len(self._tensors) == 2 else "fetching queries"
        send, receive = map(self._format.entries, (stage.sent_counts, stage.receive))
        return InFlight(message, send, receive, self._transport, activity)


class Returner:
    """Sends each stage's results to the tokens' owners, and hands ours to ``absorb``.

    ``totals`` are what the results are absorbed into, ``[batch, heads, tokens, size]``.
    """

    def __init__(
        self,
        totals: Sequence[Tensor],
        absorb: Callable[[Sequence[Tensor], Runs, Sequence[Tensor]], None],
        transport: Transport,
        activity: str = "returning gradients",
    ) -> None:
        self._totals, self._absorb = totals, absorb
        self._transport, self._activity = transport, activity
        self._format = _Format(totals)
        self._last: tuple[Stage, InFlight] | None = None

    def blank(self, stage: Stage) -> tuple[Tensor, list[Tensor]]:
        """A message of zeros for the tokens that the stage received, and its fields."""
        tokens = sum(stage.receive)
        message = new_buffer(self._totals[0], tokens * self._format.width).zero_()
        return message, self._format.fields(stage, message, tokens)

    @in_phase("return")
    def send(self, stage: Stage, message: Tensor) -> None:
        self.finish()
        width = self._format.width
        if len(stage.arrival) > 1:
            message = select(message.view(sum(stage.receive), width), 0, stage.arrival).view(-1)
        send, expected = map(self._format.entries, (stage.receive, stage.sent_counts))
        self._last = stage, InFlight(message, send, expected, self._transport, self._activity)

    def finish(self) -> None:
        if self._last is None:
            return
        (stage, in_flight), self._last = self._last, None
        message, first = in_flight.wait(), 0
        # One peer at a time: no index repeats then, so the sum has the same order in every run.
        for offsets, tokens in zip(stage.send, stage.sent_counts, strict=True):
            if tokens:
                self._absorb(
                    self._totals, offsets, self._format.fields(stage, message, tokens, first)
                )
                first += tokens
