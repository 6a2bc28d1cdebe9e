"""Keeps in-place ops right, or loud, on sharded tensors that share memory.

Note [Views that are copies]
Some views of a sequence cannot share its memory here: ``x[:, 0]`` is whole on every rank, while the
token lies on one. Such a copy is exact until one of the two is changed in place. Then we raise.
"""

import weakref
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from dtensor_cp import _compat


@dataclass
class _Copy:
    result: "weakref.ref[Tensor]"
    counter: Tensor  # shares the copy's version counter, but not its memory
    version: int
    op: str
    key: Any

    def error(self, changed: str) -> RuntimeError:
        return RuntimeError(
            f"On one device, {self.op} gives a view; along a sharded sequence it gives a copy. "
            f"{changed} was changed in place, which the other would miss. Assign with "
            "`x[index] = value`, use an out-of-place op, or `.clone()` the view."
        )


class Aliases:
    """The sharded tensors that share one memory, and the copies that stand for views of it."""

    def __init__(self) -> None:
        self._members: list[weakref.ref[Any]] = []
        self.copies: list[_Copy] = []

    def add(self, tensor: Tensor) -> None:
        if len(self._members) % 64 == 63:
            self._members = [member for member in self._members if member() is not None]
        self._members.append(weakref.ref(tensor))

    def members(self) -> list[Any]:
        return [tensor for member in self._members if (tensor := member()) is not None]

    def add_copy(self, result: Tensor, data: Tensor, op: str, key: Any = None) -> None:
        counter = data.detach()
        counter.data = data.new_empty(0)
        self.copies.append(_Copy(weakref.ref(result), counter, _compat.version(counter), op, key))

    def forget_copy(self, result: Any, key: Any) -> None:
        """``x[i] += 1`` changes the copy, and then assigns it back."""
        self.copies = [c for c in self.copies if not (c.result() is result and c.key == key)]

    def check_before_read(self) -> None:
        for copy in self.copies:
            if _compat.version(copy.counter) != copy.version:
                raise copy.error("That copy")
        self.copies = [copy for copy in self.copies if copy.result() is not None]

    def check_before_write(self) -> None:
        self.check_before_read()
        if self.copies:
            raise self.copies[0].error("The sequence")
