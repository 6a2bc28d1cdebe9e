"""Sends K/V or queries to the ranks that read them, and returns their gradients or states.

Each stage is one ``all_to_all_single``, which every backend has and which was gloo's fastest call.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dtensor_cp._attention.buffers import new_buffer
from dtensor_cp._attention.routes import Fields, Route
from dtensor_cp._compat.profiling import in_phase
from dtensor_cp._core.failures import collective
from dtensor_cp._core.layout import Layout
from dtensor_cp._core.states import acc_dtype
from dtensor_cp._kernels.interface import Sum

# Starts an all-to-all of flat tensors, (received, sent, sizes by sender, sizes by receiver), and
# returns something to `wait()` on. A process group is one; an emulation brings its own.
Transport = Callable[[Tensor, Tensor, list[int], list[int]], Any]


class over:
    """A process group as a transport. ``layouts`` tell this call's messages from another's."""

    def __init__(self, group: dist.ProcessGroup | None, *layouts: Layout | int) -> None:
        self.group, self.size = group, f"layouts {hash(layouts) % 2**24:x}"

    def __call__(self, received: Tensor, sent: Tensor, receive: list[int], send: list[int]) -> Any:
        return dist.all_to_all_single(
            received, sent, receive, send, group=self.group, async_op=True
        )


class InFlight:
    """An all-to-all that has started. ``send`` and ``receive`` count its entries, for each rank.

    ``message`` is flat, since ranks with different heads take part in one call.
    """

    def __init__(
        self,
        message: Tensor,
        send: list[int],
        receive: list[int],
        transport: Transport,
        activity: str,
        received: Tensor | None = None,
    ) -> None:
        self._sent = message  # alive until the transfer ends
        self._received = new_buffer(message, sum(receive)) if received is None else received
        among = (transport.group, transport.size) if isinstance(transport, over) else ()
        self._collective = collective(activity, *among)
        with self._collective:
            self._work = transport(self._received, message, receive, send)

    @in_phase("wait")
    def wait(self) -> Tensor:
        with self._collective:
            self._work.wait()
        del self._sent
        return self._received


class Fetcher:
    """Gives each stage's tokens, sorted by its ``arrival``, while the next stage travels.

    ``tensors`` are K and V, or the queries: alone, or with all that their backward needs. The first
    stage starts at once, so that it travels during the local work.
    """

    def __init__(
        self,
        tensors: Sequence[Tensor],
        dtype: torch.dtype,
        routes: Sequence[Route],
        transport: Transport,
    ) -> None:
        self._tensors, self._dtype = tensors, dtype
        self._routes, self._transport = routes, transport
        self._fields = Fields(tensors)
        self._next = self._start(routes[0]) if routes else None

    @in_phase("fetch")
    def take(self, i: int) -> list[Tensor]:
        """The tensors of route ``i``. Routes must be taken in order."""
        assert self._next is not None
        message, route = self._next.wait(), self._routes[i]
        self._next = None
        if len(route.stage.arrival) > 1:
            message = route.sort(message, self._fields)
        if i + 1 < len(self._routes):
            self._next = self._start(self._routes[i + 1])
        return self._fields.views(route.stage, message, route.received)

    @in_phase("pack")
    def _start(self, route: Route) -> InFlight:
        message = new_buffer(self._tensors[0], route.sent * self._fields.width, self._dtype)
        route.pack(self._tensors, self._fields, message)
        activity = "fetching K/V" if len(self._tensors) == 2 else "fetching queries"
        send, receive = map(self._fields.entries, (route.stage.sent_counts, route.stage.receive))
        return InFlight(message, send, receive, self._transport, activity)


class Returner:
    """Sends each stage's results to the tokens' owners, and takes ours into ``totals``.

    They are gradients, which add up, or states, which merge.
    """

    def __init__(
        self, totals: Sequence[Sum], transport: Transport, are_states: bool = False
    ) -> None:
        self._totals, self._transport, self._are_states = totals, transport, are_states
        self._activity = "returning partial outputs" if are_states else "returning gradients"
        self._fields = Fields([total.value for total in totals])
        self._last: tuple[Route, InFlight] | None = None

    def blank(self, route: Route) -> tuple[Tensor, list[Sum]]:
        """A message of zeros for the tokens that the stage received, and its fields."""
        like, size = self._totals[0].value, route.received * self._fields.width
        message = new_buffer(like, size, acc_dtype(like.dtype)).zero_()
        return message, list(map(Sum, self._fields.views(route.stage, message, route.received)))

    @in_phase("return")
    def send(self, route: Route, message: Tensor) -> None:
        self.finish()
        if len(route.stage.arrival) > 1:
            message = route.unsort(message, self._fields)
        send, expected = map(self._fields.entries, (route.stage.receive, route.stage.sent_counts))
        self._last = route, InFlight(message, send, expected, self._transport, self._activity)

    def finish(self) -> None:
        if self._last is not None:
            (route, in_flight), self._last = self._last, None
            absorb = route.merge if self._are_states else route.add
            absorb(self._totals, self._fields, in_flight.wait())
