"""K/V travel to their readers, and gradients travel back the same way.

Each stage is one ``all_to_all_single``, which every backend has and which was gloo's fastest call.
A message is ``[keys, batch, heads, key_size + value_size]``.
"""

from collections.abc import Iterator, Sequence
from itertools import chain

import torch
import torch.distributed as dist
from torch import Tensor

from dtensor_cp._planning.rank_plan import Stage
from dtensor_cp._runs import add_at, as_index, count, joined, select


class _InFlight:
    def __init__(
        self, message: Tensor, send: Sequence[int], receive: Sequence[int], group: dist.ProcessGroup
    ) -> None:
        self._sent = message  # alive until the transfer ends
        self._received = message.new_empty((sum(receive), *message.shape[1:]))
        self._work = dist.all_to_all_single(
            self._received, message, list(receive), list(send), group=group, async_op=True
        )

    def wait(self) -> Tensor:
        self._work.wait()
        del self._sent
        return self._received


def halves(message: Tensor, key_size: int) -> tuple[Tensor, Tensor]:
    """The K and V of a message, as ``[batch, heads, keys, size]`` views."""
    by_head = message.permute(1, 2, 0, 3)
    return by_head[..., :key_size], by_head[..., key_size:]


class Fetcher:
    """Yields each stage with its keys in ascending order, while the next stage travels.

    The first stage starts at once, so that it travels during the local work.
    """

    def __init__(
        self, k: Tensor, v: Tensor, stages: Sequence[Stage], group: dist.ProcessGroup | None
    ) -> None:
        self._k, self._v, self._stages, self._group = k, v, stages, group
        self._next = self._start(0)

    def __iter__(self) -> Iterator[tuple[Stage, Tensor]]:
        for i, stage in enumerate(self._stages):
            assert self._next is not None
            message = self._next.wait()
            self._next = self._start(i + 1)
            if len(stage.arrival) > 1:
                arrival = as_index(stage.arrival, message.device)
                message = torch.empty_like(message).index_copy_(0, arrival, message)
            yield stage, message

    def _start(self, i: int) -> _InFlight | None:
        if i == len(self._stages):
            return None
        assert self._group is not None
        stage, k, v = self._stages[i], self._k, self._v
        offsets = joined(chain.from_iterable(stage.send))
        message = k.new_empty((count(offsets), k.size(0), k.size(1), k.size(3) + v.size(3)))
        for target, source in zip(halves(message, k.size(3)), (k, v), strict=True):
            target.copy_(select(source, 2, offsets))
        return _InFlight(message, [count(runs) for runs in stage.send], stage.receive, self._group)


class Returner:
    """Sends each stage's K/V gradients to their owners, and adds ours to ``dk`` and ``dv``."""

    def __init__(self, dk: Tensor, dv: Tensor, group: dist.ProcessGroup | None) -> None:
        self._dk, self._dv, self._group = dk, dv, group
        self._last: tuple[Stage, _InFlight] | None = None

    def send(self, stage: Stage, gradients: Tensor) -> None:
        assert self._group is not None
        self.finish()
        expected = [count(runs) for runs in stage.send]
        message = select(gradients, 0, stage.arrival)
        self._last = stage, _InFlight(message, stage.receive, expected, self._group)

    def finish(self) -> None:
        if self._last is None:
            return
        (stage, in_flight), self._last = self._last, None
        # One peer at a time: no index repeats then, so the sum has the same order in every run.
        parts = in_flight.wait().split([count(runs) for runs in stage.send])
        for offsets, part in zip(stage.send, parts, strict=True):
            if offsets:
                dk, dv = halves(part, self._dk.size(3))
                add_at(self._dk, 2, offsets, dk)
                add_at(self._dv, 2, offsets, dv)
