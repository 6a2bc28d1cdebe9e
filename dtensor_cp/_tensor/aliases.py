"""Keeps in-place ops right, or loud, on sharded tensors that share memory.

Note [Views that are copies]
Some views of a sequence cannot share its memory here: ``x[:, 0]`` is replicated, while
the token lies on one. Such a copy is exact until one of the two is changed in place. Then the other
raises when it is next read. A plain copy cannot, so its sequence refuses the change while it lives.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from dtensor_cp import _compat


@dataclass(eq=False)
class _CopiedView:
    result: weakref.ref[Tensor]
    memory: weakref.ref[Any]  # lives as long as any view of it: its `Aliases`, or a plain storage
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

    __slots__ = ("__weakref__", "_copies", "_members", "_origin", "_outdated", "may_be_stale")

    def __init__(self, first: Tensor) -> None:
        self._members: list[weakref.ref[Any]] = [weakref.ref(first)]
        self._copies: list[_CopiedView] = []
        self._origin: Aliases | None = None  # if this memory is such a copy: of what
        self._outdated: _CopiedView | None = None
        self.may_be_stale = False  # whether `check_before_read` has anything to look at

    def add(self, tensor: Tensor) -> None:
        if len(self._members) % 64 == 63:
            self._members = [member for member in self._members if member() is not None]
        self._members.append(weakref.ref(tensor))

    def members(self) -> list[Any]:
        return [tensor for member in self._members if (tensor := member()) is not None]

    def add_copy(
        self, result: Tensor, data: Tensor, own: Aliases | None, op: str, key: Any = None
    ) -> None:
        """Records a copy that stands for a view. ``own`` are its aliases, if it is sharded."""
        counter = data.detach()
        counter.data = data.new_empty(0)
        if own is not None:
            own._origin, own.may_be_stale = self, True
        memory: weakref.ref[Any] = weakref.ref(data.untyped_storage() if own is None else own)
        copy = _CopiedView(weakref.ref(result), memory, counter, _compat.version(counter), op, key)
        source: Aliases | None = self
        while source is not None:
            source._copies.append(copy)
            source.may_be_stale = True
            source = source._origin

    @contextmanager
    def assigning(self, value: Any, key: Any) -> Iterator[None]:
        """Spans the assignment in ``x[i] += 1``, after which the copy and ``x`` agree again."""
        agreeing = [c for c in self._copies if c.result() is value and c.key == key]
        self._copies = [copy for copy in self._copies if copy not in agreeing]
        try:
            yield
            for copy in agreeing:
                copy.version = _compat.version(copy.counter)
        finally:
            self._copies += agreeing

    def check_before_read(self) -> None:
        if self._outdated is not None:
            raise self._outdated.error("The sequence")
        if self._copies:
            for copy in self._copies:
                if _compat.version(copy.counter) != copy.version:
                    raise copy.error("That copy")
            self._copies = [copy for copy in self._copies if copy.memory() is not None]

    def check_before_write(self) -> None:
        self.check_before_read()
        if self._plain_copies():
            gc.collect()  # or the ranks could disagree on which of them are still there
            if copies := self._plain_copies():
                raise copies[0].error("The sequence")

    def note_write(self) -> None:
        for copy in self._copies:
            if isinstance(memory := copy.memory(), Aliases):
                memory._outdated = copy
        self._copies = []

    def _plain_copies(self) -> list[_CopiedView]:
        return [c for c in self._copies if not isinstance(c.memory(), (Aliases, type(None)))]
