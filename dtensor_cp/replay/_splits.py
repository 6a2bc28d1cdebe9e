"""The bytes that each member of a group sends each other member, and their compact text."""

import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any

MAX_MEMBERS = 4096
MAX_ENTRIES = 2**25  # of one file's lists and matrices, as they are held in memory
_RUN = re.compile(r"([0-9]{1,18})(?:\.0*)?(?:\*([0-9]{1,9}))?")


class Splits(tuple[tuple[int, ...], ...]):
    """A square matrix that has been validated. Many rows may share one, so its hash is kept."""

    _hash: int

    def __new__(cls, lines: Any) -> "Splits":
        if isinstance(lines, cls):
            return lines
        lines = lines.tolist() if hasattr(lines, "tolist") else lines
        self = super().__new__(cls, map(_integers, lines))
        if not self or any(len(line) != len(self) for line in self):
            raise ValueError("needs a square matrix, with a line and a column for each member")
        if min(map(min, self)) < 0:
            raise ValueError("a size is negative")
        self._hash = tuple.__hash__(self)
        return self

    @classmethod
    def of(cls, sizes: Mapping[tuple[int, int], int], members: int) -> "Splits":
        """From our own sizes for each (sender, receiver). A ring's many matrices share lines.

        >>> Splits.of({(0, 1): 8}, 2)
        ((0, 8), (0, 0))
        """
        entries: list[list[tuple[int, int]]] = [[] for _ in range(members)]
        for (sender, receiver), size in sizes.items():
            entries[sender].append((receiver, size))
        self = tuple.__new__(cls, (_line(tuple(own), members) for own in entries))
        self._hash = tuple.__hash__(self)
        return self

    def __hash__(self) -> int:
        return self._hash


@lru_cache(maxsize=2 * MAX_MEMBERS)
def _line(entries: tuple[tuple[int, int], ...], members: int) -> tuple[int, ...]:
    line = [0] * members
    for receiver, size in entries:
        line[receiver] = size
    return tuple(line)


def _integers(line: Iterable[int]) -> tuple[int, ...]:
    if isinstance(line, tuple) and set(map(type, line)) <= {int}:
        return line  # equal lines stay shared
    return tuple(map(operator.index, line))


def runs_text(values: Iterable[int]) -> str:
    """
    >>> runs_text([0, 0, 0, 4096, 0])
    '0*3 4096 0'
    """
    runs = ((value, len(list(run))) for value, run in groupby(values))
    return " ".join(f"{value}*{count}" if count > 1 else f"{value}" for value, count in runs)


class Encoder:
    """Spells a matrix out the first time, and gives only its name from then on."""

    def __init__(self) -> None:
        self._names: dict[Sequence[Sequence[int]], str] = {}
        # By identity, which is far quicker than by value. The rows keep their lists alive.
        self._texts: dict[int, str] = {}

    def matrix(self, splits: Sequence[Sequence[int]]) -> str:
        if splits in self._names:
            return self._names[splits]
        name = self._names[splits] = f"m{len(self._names) + 1}"
        return f"{name}: {' / '.join(self._text(line, line) for line in splits)}"

    def nanoseconds(self, seconds: Sequence[float]) -> str:
        return self._text(seconds, (round(one * 1e9) for one in seconds))

    def _text(self, source: object, values: Iterable[int]) -> str:
        if id(source) not in self._texts:
            self._texts[id(source)] = runs_text(values)
        return self._texts[id(source)]


class Decoder:
    def __init__(self) -> None:
        self._named: dict[str, Splits] = {}
        self._lines: dict[str, tuple[int, ...]] = {}
        self._entries = 0

    def forget_names(self) -> None:
        """Names last for one section, so that files can be joined end to end."""
        self._named.clear()

    def matrix(self, text: str) -> Splits:
        name, colon, body = (part.strip() for part in text.lower().rpartition(":"))
        if not colon and body[:1].isalpha():
            if body not in self._named:
                raise ValueError("no earlier row of this section defines a matrix of this name")
            return self._named[body]
        if body.count("/") >= MAX_MEMBERS:
            raise ValueError(f"the limit is {MAX_MEMBERS:,} members")
        splits = Splits([self.line(line.strip()) for line in body.split("/")])
        if colon and self._named.setdefault(name, splits) != splits:
            raise ValueError("an earlier row gives this name to another matrix")
        return splits

    def line(self, text: str) -> tuple[int, ...]:
        if text not in self._lines:
            values: list[int] = []
            for word in text.split():
                if not (run := _RUN.fullmatch(word)):
                    raise ValueError("needs whole numbers, as in '0*3 4096' for 0 0 0 4096")
                count = int(run[2] or 1)
                if len(values) + count > MAX_MEMBERS:
                    raise ValueError(f"the limit is {MAX_MEMBERS:,} members")
                values += [int(run[1])] * count
            self._entries += len(values)
            if self._entries > MAX_ENTRIES:
                raise ValueError(f"a file's lists may hold {MAX_ENTRIES:,} numbers in all")
            self._lines[text] = tuple(values)
        return self._lines[text]
