"""One row of a workload, and the rules that it keeps wherever it comes from."""

import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache
from typing import Any, NoReturn

GATHERS = ("all_gather", "all_gather_into_tensor")
SCATTERS = ("reduce_scatter", "reduce_scatter_tensor")
COLLECTIVES = ("barrier", "broadcast", "reduce", "all_reduce", *GATHERS, *SCATTERS, "all_to_all")
TRANSFERS = {"isend": ("send_next", "send_prev"), "irecv": ("recv_next", "recv_prev")}
OPERATIONS = (*COLLECTIVES, *TRANSFERS, "computation", "epoch_end")
GROUPS = ("tp", "cp", "dp", "pp", "ep", "ep_tp", "ep_dp", "embedding", "all")
MAX_SECONDS = 3600
_SUBGROUP = re.compile(r"(block|stride):[1-9][0-9]{0,8}")
MAX_MEMBERS = 4096


class FieldError(ValueError):
    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)
        self.field, self.problem = field, problem

    def __str__(self) -> str:
        return f"{self.field}: {self.problem}."


class Splits(tuple[tuple[int, ...], ...]):
    """The bytes that a group's members send each other. Rows share it, so its hash is kept."""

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
        """The matrix of trusted sizes by (sender, receiver). A ring's many matrices share lines.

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


@dataclass(frozen=True, slots=True)
class Row:
    """One step that every rank of a pipeline stage takes.

    Args:
        operation: ``barrier``, ``broadcast``, ``reduce``, ``all_reduce``, ``all_gather``,
            ``all_gather_into_tensor``, ``reduce_scatter``, ``reduce_scatter_tensor``,
            ``all_to_all``, ``isend``, ``irecv``, ``computation`` or ``epoch_end``.
        group: ``tp``, ``cp``, ``dp``, ``pp``, ``ep``, ``ep_tp``, ``ep_dp``, ``embedding``, ``all``.
        size: Bytes: the whole output of an all-gather, and one rank's whole input otherwise. With
            ``splits``, it is set to the largest input.
        stage: A label, such as ``"forward.attention"``.
        group_size: The size of ``group`` in the job that the row describes, if it is known.
        root: The member that broadcasts, or that a reduction goes to, counted within the group.
        direction: ``send_next``, ``send_prev``, ``recv_next`` or ``recv_prev``.
        shapes: A computation's GEMM: ``([..., m, k], [k, n])``, or two batches of matrices.
        seconds: A computation's time, or ``[members]`` times, one for each member of ``group``.
        splits: ``[members, members]``. In an all-to-all, member ``i`` of ``group`` sends
            ``splits[i][j]`` bytes to member ``j``.
        subgroup: Runs the collective in each part of ``group``. ``"block:n"`` joins n neighbouring
            members, and ``"stride:n"`` joins every n-th.
        overlap: Starts the collective, and waits for it after the computation rows that follow.
        wait_after: Waits after this many further rows instead. It implies ``overlap``.

    >>> Row("all_to_all", "cp", splits=[[0, 4096], [1024, 0]], overlap=True).size
    4096
    >>> Row("computation", "cp", seconds=[0.002, 0.003]).group_size
    2
    """

    operation: str
    group: str | None = None
    size: int = 0
    _: KW_ONLY
    stage: str = ""
    group_size: int | None = None
    root: int = 0
    direction: str | None = None
    shapes: Sequence[Sequence[int]] | None = None
    seconds: float | Sequence[float] | None = None
    splits: Sequence[Sequence[int]] | None = None
    subgroup: str | None = None
    overlap: bool = False
    wait_after: int | None = None

    def __post_init__(self) -> None:
        if self.operation not in OPERATIONS:
            _refuse("operation", f"needs one of {', '.join(OPERATIONS)}")
        if self.group not in GROUPS and (self.group is not None or self.operation in _GROUPED):
            _refuse("group", f"needs one of {', '.join(GROUPS)}")
        if not isinstance(self.stage, str):
            _refuse("stage", "needs a string")
        for field, operations in _ONLY_FOR.items():
            value = getattr(self, field)
            if value is not None and value is not False and self.operation not in operations:
                _refuse(field, f"does not apply to {self.operation}")
        for field, convert in _CONVERSIONS.items():
            if (value := getattr(self, field)) is not None or field in ("size", "root"):
                try:
                    self._set(field, convert(value))
                except (TypeError, ValueError) as error:
                    _refuse(field, str(error))
        if self.operation in TRANSFERS:
            self._settle_transfer()
        elif self.operation == "computation":
            self._settle_computation()
        else:
            self._settle_collective()

    def _set(self, field: str, value: Any) -> None:
        object.__setattr__(self, field, value)

    def _settle_transfer(self) -> None:
        if self.direction not in TRANSFERS[self.operation]:
            _refuse("direction", f"{self.operation} needs {' or '.join(TRANSFERS[self.operation])}")
        if self.group not in (None, "pp"):
            _refuse("group", "sends and receives go between pipeline stages, so it must be pp")
        self._set("group", "pp")

    def _settle_computation(self) -> None:
        if self.shapes is None and self.seconds is None:
            _refuse("shapes", "a computation needs a time, or two shapes as in ((16 128) (128 64))")
        if isinstance(self.seconds, tuple):
            self._set("group", self.group or "cp")
            self._have_members("seconds", len(self.seconds))

    def _settle_collective(self) -> None:
        if self.operation == "barrier":
            self._set("group", self.group or "all")
        if self.subgroup is not None and self.group in ("all", "embedding"):
            _refuse("subgroup", f"the {self.group} group cannot be divided")
        self._set("overlap", bool(self.overlap) or self.wait_after is not None)
        if self.splits is not None:
            self._have_members("splits", len(self.splits))
            self._set("size", max(map(sum, self.splits)))
        if self.group_size is not None and self.root >= self.group_size:
            _refuse("root", f"counts within the group, so it must be below {self.group_size}")

    def _have_members(self, field: str, members: int) -> None:
        if self.group_size not in (None, members):
            _refuse(field, f"is for {members} members, but the group's size is {self.group_size}")
        self._set("group_size", members)


def _refuse(field: str, problem: str) -> NoReturn:
    raise FieldError(field, problem) from None


def _from_zero(value: int) -> int:
    if operator.index(value) < 0:
        raise ValueError("cannot be negative")
    if value >= 2**64:  # a file could not hold every such number
        raise ValueError("is too large")
    return operator.index(value)


def _from_one(value: int) -> int:
    if operator.index(value) < 1:
        raise ValueError("must be at least 1")
    return _from_zero(value)


def _shapes(shapes: Sequence[Sequence[int]]) -> tuple[tuple[int, ...], ...]:
    both = tuple(tuple(map(_from_zero, shape)) for shape in shapes)
    if len(both) != 2 or not all(2 <= len(shape) <= 8 for shape in both):
        raise ValueError("needs two shapes, each of 2 to 8 dimensions")
    left, right = both
    if left[-1] != right[-2] or right[:-2] not in ((), left[:-2]):
        raise ValueError(f"cannot multiply {left} by {right}")
    return both


def _seconds(seconds: Any) -> float | tuple[float, ...]:
    def one(value: float) -> float:
        if not 0 <= value <= MAX_SECONDS:
            raise ValueError(f"a computation takes from 0 to {MAX_SECONDS:,} seconds")
        return round(value * 1e9) / 1e9  # what a file keeps

    seconds = seconds.tolist() if hasattr(seconds, "tolist") else seconds
    if not isinstance(seconds, Sequence):
        return one(seconds)
    if not seconds:
        raise ValueError("needs a time for each member")
    return tuple(map(one, seconds))


def _subgroup(text: str) -> str:
    if not _SUBGROUP.fullmatch(text):
        raise ValueError("needs block:N or stride:N")
    return text


_GROUPED = set(COLLECTIVES) - {"barrier"}
_ONLY_FOR = {
    "direction": set(TRANSFERS),
    "shapes": {"computation"},
    "seconds": {"computation"},
    "splits": {"all_to_all"},
    "subgroup": set(COLLECTIVES),
    "overlap": set(COLLECTIVES),
    "wait_after": set(COLLECTIVES),
}
_CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    "size": _from_zero,
    "group_size": _from_one,
    "root": _from_zero,
    "shapes": _shapes,
    "seconds": _seconds,
    "splits": Splits,
    "subgroup": _subgroup,
    "wait_after": _from_zero,
}
