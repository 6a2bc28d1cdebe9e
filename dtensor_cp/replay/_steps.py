"""Resolves a pipeline stage's rows into steps: their sizes, their waits and their memory.

Note [Batches]
Adjacent sends and receives are posted together, and then waited for. A 1F1B pipeline has stages
that both send first, which would deadlock if the rows ran one at a time.
"""

import heapq
import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import accumulate, pairwise

from dtensor_cp.replay._row import COLLECTIVES, GATHERS, SCATTERS, TRANSFERS, FieldError, Row
from dtensor_cp.replay._topology import Topology, divided

ELEMENT_BYTES = 2  # bf16, as in AICB
COMPUTE_MODES = ("auto", "gemm", "sleep", "skip")
_ALIGNMENT = 256  # elements


@dataclass(frozen=True)
class ReplayOptions:
    scale: float = 1.0
    iterations: int | None = None
    compute: str = "auto"
    overlap_backward: bool = False
    check: bool = False

    def __post_init__(self) -> None:
        if not 0 < self.scale < math.inf:
            raise ValueError(f"scale needs a number above 0, not {self.scale!r}.")
        if self.iterations is not None and not (
            isinstance(self.iterations, int) and self.iterations > 0
        ):
            raise ValueError(f"iterations needs a whole number from 1 up, not {self.iterations!r}.")
        if self.compute not in COMPUTE_MODES:
            raise ValueError(f"compute is one of {', '.join(COMPUTE_MODES)}, not {self.compute!r}.")

    @cached_property
    def _ratio(self) -> tuple[int, int]:
        """Elements for each byte, in decimal, so that a tenth of 40,960 is no more than 4,096."""
        return (Fraction(str(float(self.scale))) / ELEMENT_BYTES).as_integer_ratio()

    def elements(self, size: int) -> int:
        """The elements of a message of ``size`` bytes once scaled, rounded up so none vanishes."""
        above, below = self._ratio
        return -(-size * above // below)


@dataclass(frozen=True, slots=True, eq=False)
class ResolvedRow:
    """A row as it will run: scaled, and for this job's groups. Sizes are the ranks' largest."""

    row: Row
    members: int = 1
    inputs: int = 0  # elements
    outputs: int = 0  # elements; 0 if the operation works in place
    gemm: tuple[int, ...] = ()  # the elements of both factors and of the product
    flops: int = 0

    @property
    def size(self) -> int:
        """The bytes that ``msg_size`` stands for."""
        return ELEMENT_BYTES * (self.outputs if self.row.operation in GATHERS else self.inputs)

    @property
    def root(self) -> int:
        return self.row.root % self.members


def product_shape(shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
    return (*shapes[0][:-1], shapes[1][-1])


def peer_stage(row: Row, stage: int) -> int:
    return stage + (1 if row.direction in ("send_next", "recv_next") else -1)


class Resolver:
    def __init__(self, topology: Topology, options: ReplayOptions) -> None:
        self._topology, self._options = topology, options
        self._extents: dict[tuple[object, str | None], tuple[int, int]] = {}

    def group_size(self, row: Row, stage: int) -> int:
        rank = self._topology.ranks_of(stage)[0]
        return len(self._topology.members(rank, row.group or "all"))

    def resolve(self, row: Row, stage: int) -> ResolvedRow | None:
        """The row as ``stage`` will run it, or None if the stage leaves it out."""
        if row.operation in TRANSFERS:
            inside = 0 <= peer_stage(row, stage) < self._topology.pp
            return ResolvedRow(row, 2, self._options.elements(row.size)) if inside else None
        if row.operation in COLLECTIVES:
            hidden = row.operation == "all_reduce" and "backward" in row.stage.lower()
            if hidden and self._options.overlap_backward:
                return None
            return self._collective(row, self.group_size(row, stage))
        return self._computation(row, stage) if row.operation == "computation" else ResolvedRow(row)

    def _computation(self, row: Row, stage: int) -> ResolvedRow | None:
        mode = self._options.compute
        if mode == "skip":
            return None
        if row.shapes is not None and (mode == "gemm" or (mode == "auto" and row.seconds is None)):
            left, right, product = map(math.prod, (*row.shapes, product_shape(row.shapes)))
            return ResolvedRow(
                row, gemm=(left, right, product), flops=2 * product * row.shapes[0][-1]
            )
        if row.seconds is None:
            raise FieldError("seconds", "there is no time to sleep for. Leave --compute at auto")
        if isinstance(row.seconds, tuple):
            _check_members("seconds", row, self.group_size(row, stage))
        return ResolvedRow(row)

    def _collective(self, row: Row, group_size: int) -> ResolvedRow:
        n = group_size
        if row.subgroup is not None:
            kind, _, number = row.subgroup.partition(":")
            if group_size % int(number):
                problem = f"{number} does not divide the {row.group} group's size, {group_size}"
                raise FieldError("subgroup", problem)
            n = int(number) if kind == "block" else group_size // int(number)
        if row.splits is not None:
            _check_members("splits", row, group_size)
            return ResolvedRow(row, n, *self._extent(row.splits, row.subgroup))
        elements = 0 if row.operation == "barrier" else self._options.elements(row.size)
        part = -(-elements // n)
        if row.operation in GATHERS:
            return ResolvedRow(row, n, part, part * n)
        if row.operation in SCATTERS:
            return ResolvedRow(row, n, part * n, part)
        if row.operation == "all_to_all":
            return ResolvedRow(row, n, part * n, part * n)
        return ResolvedRow(row, n, elements)

    def _extent(self, splits: Sequence[Sequence[int]], subgroup: str | None) -> tuple[int, int]:
        """The most elements that a member sends, and that one receives."""

        def total(sizes: Sequence[int]) -> int:
            return sum(map(self._options.elements, filter(None, sizes)))

        if (splits, subgroup) not in self._extents:
            for part in divided(tuple(range(len(splits))), subgroup) if subgroup else ():
                for i in part:
                    if sum(splits[i][j] for j in part) != sum(splits[i]):
                        raise FieldError("splits", f"member {i} sends outside its {subgroup}")
            sent, received = max(map(total, splits)), max(map(total, zip(*splits, strict=True)))
            self._extents[splits, subgroup] = sent, received
        return self._extents[splits, subgroup]


def _check_members(field: str, row: Row, size: int) -> None:
    if row.group_size != size:
        raise FieldError(
            field,
            f"is for {row.group_size} ranks, but the {row.group} group has {size} here. "
            f"Replay it with a {row.group} group of {row.group_size}",
        )


def aligned(elements: int) -> int:
    return -(-elements // _ALIGNMENT) * _ALIGNMENT


class StageSchedule:
    """A stage's steps in order: when each is waited for, and where its message lies in memory."""

    def __init__(self, rows: Sequence[Row], resolved: Sequence[ResolvedRow | None]) -> None:
        self.steps = [step for step in resolved if step is not None]
        self.indices = array("I", (i for i, step in enumerate(resolved) if step is not None))
        self.waits: dict[int, list[int]] = {}  # after a step, the steps to wait for
        self._place_waits(rows, resolved)
        self.lanes = array("I")  # steps that are in flight together use different lanes
        self.lane_sizes: list[int] = []
        self._assign_lanes()
        gemms = [step.gemm for step in set(self.steps) if step.gemm]
        self.gemm_sizes = [max(sizes) for sizes in zip(*gemms, strict=True)]
        ends = [i + 1 for i, step in enumerate(self.steps) if step.row.operation == "epoch_end"]
        self.initialisation = range(ends[0] if ends else 0)
        bounds = sorted({self.initialisation.stop, *ends, len(self.steps)})
        self.iterations = [range(a, b) for a, b in pairwise(bounds)]

    @property
    def buffer_bytes(self) -> int:
        return ELEMENT_BYTES * sum(self.lane_sizes) + 4 * sum(self.gemm_sizes)

    def _place_waits(self, rows: Sequence[Row], resolved: Sequence[ResolvedRow | None]) -> None:
        """Fills `waits`, backwards, so as to know where a batch, computation or iteration ends."""
        done = array("I", accumulate(step is not None for step in resolved))
        batch_end = computation_end = iteration_end = len(rows) - 1
        for i in reversed(range(len(rows))):
            row, last = rows[i], None
            if row.operation in TRANSFERS:
                last = batch_end
            elif row.overlap:
                later = row.wait_after
                last = computation_end if later is None else min(i + later, iteration_end)
            if last is not None and resolved[i] is not None:
                self.waits.setdefault(done[last] - 1, []).append(done[i] - 1)
            if row.operation not in TRANSFERS:
                batch_end = i - 1
            if row.operation != "computation":
                computation_end = i - 1
            if row.operation == "epoch_end":
                iteration_end = i - 1
        for waited in self.waits.values():  # a batch first: it is posted only when it is waited for
            waited.sort(key=lambda i: (self.steps[i].row.overlap, i))

    def _assign_lanes(self) -> None:
        free: list[int] = []
        for i, step in enumerate(self.steps):
            if not free:
                free.append(len(self.lane_sizes))
                self.lane_sizes.append(0)
            held = step.row.overlap or step.row.operation in TRANSFERS
            lane = heapq.heappop(free) if held else free[0]
            self.lanes.append(lane)
            needed = aligned(step.inputs) + aligned(step.outputs)
            self.lane_sizes[lane] = max(self.lane_sizes[lane], needed)
            for waited in self.waits.get(i, ()):
                heapq.heappush(free, self.lanes[waited])
