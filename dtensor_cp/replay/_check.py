"""Fills each message with values that its readers can work out, and verifies what arrives.

A message repeats a window of one random table. Where the window starts depends on the sender, the
part, and how many messages the group has carried, so misplaced and stale data both show. Values are
whole numbers whose sums stay within 256, which bf16 adds exactly in any order.
"""

from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor

from dtensor_cp.replay._calls import BoundRow, MessageViews
from dtensor_cp.replay._row import GATHERS, SCATTERS

_PERIOD = 1021  # a prime, so that no usual chunk size lines up with it
_WINDOWS = 65521
_EXACT = 256
_REPEATS = 4096  # compared at once, which bounds the temporary
_REDUCTIONS = ("reduce", "all_reduce", *SCATTERS)


class Checker:
    def __init__(self, rank: int, device: torch.device) -> None:
        self._rank = rank
        generator = torch.Generator().manual_seed(0)
        table = torch.randint(2**15, (_WINDOWS + _PERIOD,), generator=generator, device="cpu")
        self._windows = table.to(device).unfold(0, _PERIOD, 1)
        self._carried: Counter[tuple[object, ...]] = Counter()
        self._serials: dict[int, int] = {}
        self.wrong: list[int] = []  # steps

    def fill(self, i: int, call: BoundRow) -> None:
        if (message := call.message) is None:
            return
        row, me = call.step.row, self._rank
        channel = message.members, row.direction is None
        self._carried[channel] += 1
        serial = self._serials[i] = self._carried[channel]
        message.output.fill_(-1)
        terms = message.members if row.operation in _REDUCTIONS else ()
        if row.operation == "all_to_all" or row.operation in SCATTERS:
            for reader, part in zip(
                message.members, message.input.split(message.sent), strict=True
            ):
                _repeat(part, self._values(serial, me, reader, terms))
        elif row.operation != "irecv":
            _repeat(message.input, self._values(serial, me, 0, terms))

    def verify(self, i: int, call: BoundRow) -> None:
        if call.message is not None:
            expected = self._expected(call, call.message, self._serials.pop(i))
            if not all(_holds(tensor, values) for tensor, values in expected):
                self.wrong.append(i)

    def _expected(
        self, call: BoundRow, message: MessageViews, serial: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        operation, me, members = call.step.row.operation, self._rank, message.members
        root = members[call.step.root]
        if operation == "all_reduce" or (operation == "reduce" and me == root):
            yield message.input, self._total(serial, 0, members)
        elif operation in SCATTERS:
            yield message.output, self._total(serial, me, members)
        elif operation in ("broadcast", "irecv"):
            sender = root if operation == "broadcast" else members[0]
            yield message.input, self._values(serial, sender, 0)
        elif operation == "all_to_all" or operation in GATHERS:
            reader = me if operation == "all_to_all" else 0
            for sender, part in zip(members, message.output.split(message.received), strict=True):
                yield part, self._values(serial, sender, reader)

    def _values(self, serial: int, sender: int, reader: int, terms: tuple[int, ...] = ()) -> Tensor:
        """One period of a message. ``terms`` are the ranks whose messages will be added up."""
        window = self._windows[(serial * 7919 + sender * 40503 + reader * 2311) % _WINDOWS]
        if len(terms) <= _EXACT:
            return window % (_EXACT // max(1, len(terms))) + 1
        # Too many to give each a 1 everywhere, so they take turns along the message.
        turns = -(-len(terms) // _EXACT)
        positions = torch.arange(_PERIOD, device=window.device) + serial + terms.index(sender)
        return (positions % turns == 0) * (window % 4 > 0).long()

    def _total(self, serial: int, reader: int, members: tuple[int, ...]) -> Tensor:
        return torch.stack([self._values(serial, one, reader, members) for one in members]).sum(0)


def _periods(tensor: Tensor) -> tuple[Tensor, Tensor]:
    whole = len(tensor) // _PERIOD
    return tensor[: whole * _PERIOD].view(whole, _PERIOD), tensor[whole * _PERIOD :]


def _repeat(tensor: Tensor, values: Tensor) -> None:
    body, tail = _periods(tensor)
    values = values.to(tensor.dtype)
    body.copy_(values)
    tail.copy_(values[: len(tail)])


def _holds(tensor: Tensor, values: Tensor) -> bool:
    body, tail = _periods(tensor)
    values = values.to(tensor.dtype)
    blocks = body.split(_REPEATS)
    return torch.equal(tail, values[: len(tail)]) and all(
        torch.equal(block, values.expand_as(block)) for block in blocks
    )
