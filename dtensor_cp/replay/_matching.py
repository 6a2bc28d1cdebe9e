"""Walks the stages through their steps without any traffic, to see that they match and finish.

The ranks of a stage share one sequence, so only what crosses stages can go wrong. The walk is
strict: a send waits for its receive, and a collective for all of its stages, even if it overlaps.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence

from dtensor_cp.replay._row import COLLECTIVES, TRANSFERS
from dtensor_cp.replay._steps import StageSchedule, peer_stage
from dtensor_cp.replay._topology import Topology

Place = tuple[int, int]  # a stage, and a step of it


class PipelineWalk:
    """`check` raises on a mismatch or a deadlock. ``where(stage, row, field)`` names the row."""

    def __init__(
        self,
        schedules: Sequence[StageSchedule],
        topology: Topology,
        where: Callable[[int, int, str], str],
    ) -> None:
        self._schedules, self._topology, self._where = schedules, topology, where
        self._posted: dict[object, dict[int, deque[int]]] = {}  # by channel, then by stage
        self._open: list[dict[int, tuple[int, ...]]] = [{} for _ in schedules]

    def check(self) -> None:
        walkers = {stage: self._walk(stage) for stage in range(len(self._schedules))}
        while ready := [stage for stage in walkers if not self._open[stage]]:
            for stage in ready:
                if not next(walkers[stage], False):
                    del walkers[stage]
        if walkers:
            raise self._deadlock(min(walkers))

    def _walk(self, stage: int) -> Iterator[bool]:
        """Yields wherever the stage must wait for all that it has posted."""
        schedule, rank = self._schedules[stage], self._topology.ranks_of(stage)[0]
        for i, step in enumerate(schedule.steps):
            row = step.row
            if row.operation in TRANSFERS:
                ends = stage, peer_stage(row, stage)
                ends = ends if row.operation == "isend" else (ends[1], ends[0])
                self._post((stage, i), ends, ends)
                if i in schedule.waits.get(i, ()):
                    yield True
            elif row.operation in COLLECTIVES and row.group in ("pp", "embedding", "all"):
                members = self._topology.members(rank, row.group, row.subgroup)
                stages = tuple(sorted(set(map(self._topology.stage_of, members))))
                self._post((stage, i), (row.group, row.subgroup, stages), stages)
                yield True

    def _post(self, place: Place, channel: object, stages: tuple[int, ...]) -> None:
        stage, i = place
        queues = self._posted.setdefault(channel, {one: deque() for one in stages})
        queues[stage].append(i)
        self._open[stage][i] = stages
        if all(queues.values()):
            first, *others = ((one, queue.popleft()) for one, queue in queues.items())
            for other in others:
                self._compare(first, other)
            for one, step in (first, *others):
                del self._open[one][step]

    def _compare(self, first: Place, other: Place) -> None:
        a, b = (self._schedules[stage].steps[i].row for stage, i in (first, other))
        fields = ["size"] if a.operation in TRANSFERS else ["operation", "size", "root", "splits"]
        for field in fields:
            if getattr(a, field) != getattr(b, field):
                raise ValueError(
                    f"{self._at(other, field)}: stage {other[0]}'s {b.operation} of {b.size:,} "
                    f"bytes does not match stage {first[0]}'s {a.operation} of {a.size:,} bytes "
                    f"({self._at(first, field)})."
                )

    def _at(self, place: Place, field: str) -> str:
        return self._where(place[0], self._schedules[place[0]].indices[place[1]], field)

    def _deadlock(self, stage: int) -> ValueError:
        def waits_in(stage: int) -> str:
            row = self._schedules[stage].steps[min(self._open[stage])].row
            return row.direction or f"{row.operation} on the {row.group} group"

        i = min(self._open[stage])
        states = [
            f"stage {other} waits in {waits_in(other)} "
            f"({self._at((other, min(self._open[other])), 'operation')})"
            if self._open[other]
            else f"stage {other} has ended"
            for other in self._open[stage][i]
            if other != stage
        ]
        return ValueError(
            f"{self._at((stage, i), 'operation')}: the pipeline would deadlock. Stage {stage} "
            f"waits in {waits_in(stage)}, while {' and '.join(states[:3])}. "
            "Give each stage its own rows, in stage order."
        )
