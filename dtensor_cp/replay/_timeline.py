"""What each rank measured."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from dtensor_cp.replay._plan import ReplayPlan
from dtensor_cp.replay._row import TRANSFERS, Row
from dtensor_cp.replay._steps import ELEMENT_BYTES, ResolvedRow, StageSchedule


@dataclass(frozen=True, slots=True)
class Measurement:
    """One row, as one rank ran it. `Result.measurements` yields these.

    Attributes:
        rank: The rank.
        row: The workload's row, unscaled.
        iteration: Counted from 0, or None in initialisation.
        group_size: The ranks that took part: 2 in a transfer, and 1 in a computation.
        size: Bytes, after scaling and padding. With ``splits``, this rank's whole input.
        flops: Twice the multiplications of a GEMM, or 0.
        start: Seconds since this rank's first row began.
        seconds: From its start to the end of the wait for it, with any rows that it overlapped.
        blocked: The part of ``seconds`` in which this rank did nothing else.

    Example::

        gemms = [one for one in result.measurements() if one.flops]
        speed = sum(one.flops for one in gemms) / sum(one.seconds for one in gemms)
    """

    rank: int
    row: Row
    iteration: int | None
    group_size: int
    size: int
    flops: int
    start: float
    seconds: float
    blocked: float


class _StepTimes(NamedTuple):
    start: "array[float]"
    seconds: "array[float]"
    blocked: "array[float]"


class Timeline:
    """One rank's times for each step, worked out on first use: most ranks never read them."""

    def __init__(self, schedule: StageSchedule, marks: Sequence[float]) -> None:
        self.schedule, self._marks = schedule, marks

    @cached_property
    def times(self) -> _StepTimes:
        start, seconds, blocked = times = _StepTimes(array("d"), array("d"), array("d"))
        marks, steps = iter(self._marks), self.schedule.steps
        for i in range(len(steps)):
            start.append(next(marks))
            seconds.append(next(marks) - start[i])
            blocked.append(seconds[i])
            batch = None
            for waited in self.schedule.waits.get(i, ()):
                began, ended = next(marks), next(marks)
                blocked[waited] += ended - began
                if steps[waited].row.operation in TRANSFERS:  # the first wait is the whole batch
                    start[waited], ended = batch = batch or (began, ended)
                seconds[waited] = ended - start[waited]
        return times

    def span(self, steps: range) -> float:
        start, seconds, _ = self.times
        return max(start[i] + seconds[i] for i in steps) - start[steps[0]] if steps else 0.0


@dataclass(frozen=True)
class Run:
    timelines: list[Timeline]
    hosts: list[str]
    device: str
    backend: str
    torch: str


def measurements(plan: ReplayPlan, timeline: Timeline, rank: int) -> Iterator[Measurement]:
    schedule, (start, seconds, blocked) = timeline.schedule, timeline.times
    sizes = {step: _size_on(plan, step, rank) for step in set(schedule.steps)}
    for iteration, steps in ((None, schedule.initialisation), *enumerate(schedule.iterations)):
        for i in steps:
            step = schedule.steps[i]
            what = step.members, sizes[step], step.flops
            yield Measurement(rank, step.row, iteration, *what, start[i], seconds[i], blocked[i])


def _size_on(plan: ReplayPlan, step: ResolvedRow, rank: int) -> int:
    if step.row.splits is None:
        return step.size
    sent = step.row.splits[plan.topology.members(rank, step.row.group or "cp").index(rank)]
    return ELEMENT_BYTES * sum(map(plan.options.elements, filter(None, sent)))
