"""Checks a workload and resolves its rows before any traffic, alike on every rank."""

import dataclasses
import zlib
from collections import Counter
from collections.abc import Sequence
from itertools import islice

from dtensor_cp.replay._matching import PipelineWalk
from dtensor_cp.replay._row import COLLECTIVES, GATHERS, SCATTERS, FieldError, Row
from dtensor_cp.replay._steps import ReplayOptions, ResolvedRow, Resolver, StageSchedule
from dtensor_cp.replay._topology import Topology
from dtensor_cp.replay._workload import Workload

MAX_BUFFER_BYTES = 64 * 2**30  # of one rank
# How often the other ranks' parts of a message pass over a rank's link.
PASSES = {"all_reduce": 2, "all_to_all": 1, **dict.fromkeys((*GATHERS, *SCATTERS), 1)}
LARGE_ENOUGH = 2**18


def default_sizes(workload: Workload, cp: int | None, pp: int | None) -> tuple[int, int]:
    """cp and pp, from the workload where they are not given."""
    if cp is None:
        rows = (row for rows in workload.stages for row in rows if row.group == "cp")
        cp = next((row.group_size for row in rows if row.group_size), 1)
    return cp, len(workload.stages) if pp is None else pp


def in_units(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size = min(size, 2**200) / 1024
    return f"{size:.4g} PiB"


class ReplayPlan:
    """The checked schedule of each pipeline stage, for a workload on a topology."""

    def __init__(self, workload: Workload, topology: Topology, options: ReplayOptions) -> None:
        if len(workload.stages) not in (1, topology.pp):
            raise ValueError(
                f"the workload has {len(workload.stages)} pipeline stages, but pp is "
                f"{topology.pp}. Leave pp out, or give one section or file for each stage."
            )
        sections = [_first_iterations(rows, options.iterations) for rows in workload.stages]
        ends = sections[0], sections[-1]
        shared = all(any(row.group == "embedding" for row in rows) for rows in ends)
        self.topology = dataclasses.replace(topology, shares_embedding=shared)
        self.workload, self.options = workload, options
        self._resolver = Resolver(self.topology, options)
        self._differences: dict[str, None] = {}
        self.schedules = [
            self._schedule(sections[stage % len(sections)], stage) for stage in range(topology.pp)
        ]
        if topology.pp > 1:
            PipelineWalk(self.schedules, self.topology, workload._where).check()
        self.buffer_bytes = max(schedule.buffer_bytes for schedule in self.schedules)
        if self.buffer_bytes > MAX_BUFFER_BYTES:
            limit = f"the limit is {in_units(MAX_BUFFER_BYTES)}"
            raise ValueError(
                self.too_large(self.buffer_bytes, MAX_BUFFER_BYTES, "a rank's buffers", limit)
            )

    def _schedule(self, rows: Sequence[Row], stage: int) -> StageSchedule:
        known: dict[int, ResolvedRow | None] = {}
        for i, row in enumerate(rows):
            if id(row) not in known:
                try:
                    known[id(row)] = step = self._resolver.resolve(row, stage)
                except FieldError as error:
                    where = self.workload._where(stage, i, error.field)
                    raise ValueError(f"{where}: {error.problem}.") from None
                if step is not None and row.operation in COLLECTIVES:
                    self._note_differences(step, self._resolver.group_size(row, stage))
        return StageSchedule(rows, [known[id(row)] for row in rows])

    def _note_differences(self, step: ResolvedRow, size: int) -> None:
        row, notes = step.row, self._differences
        if row.group == "embedding" and size == 1 and self.topology.pp > 1:
            if not self.topology.shares_embedding:
                notes["embedding rows run on one rank, as an end stage has none"] = None
        elif row.group_size not in (None, size):
            notes[f"{row.group} is {size} here and {row.group_size} there"] = None
        if step.root != row.root:
            notes["roots past the end of a group wrap around"] = None

    @property
    def warning(self) -> str | None:
        if not self._differences:
            return None
        return (
            f"group sizes differ from the workload's: {'; '.join(islice(self._differences, 12))}."
        )

    def schedule_of(self, rank: int) -> StageSchedule:
        return self.schedules[self.topology.stage_of(rank)]

    def where(self, stage: int, step: int, field: str) -> str:
        return self.workload._where(stage, self.schedules[stage].indices[step], field)

    def operations(self) -> dict[str, int]:
        return dict(Counter(step.row.operation for step in self.schedules[0].steps))

    def too_large(self, needed: int, allowed: int, what: str, limit: str) -> str:
        """The message for buffers that do not fit. It names the largest row, and a way out."""
        stage, schedule = max(enumerate(self.schedules), key=lambda pair: pair[1].buffer_bytes)
        steps = schedule.steps
        i = max(
            range(len(steps)),
            key=lambda i: steps[i].inputs + steps[i].outputs + 2 * sum(steps[i].gemm),
        )
        scale = f"{self.options.scale * (allowed / needed) / 2:.1g}"
        cure = "--compute skip" if steps[i].gemm else f"--scale {scale} or less"
        return (
            f"{self.where(stage, i, 'size')}: with this row, {what} need {in_units(needed)}, "
            f"and {limit}. Pass {cure}."
        )

    def digest(self) -> int:
        """A checksum that is equal on ranks that would make the same calls."""
        digest = zlib.crc32(repr((self.topology, self.options)).encode())
        for schedule in self.schedules:
            texts = {step: _essence(step) for step in set(schedule.steps)}
            for step in schedule.steps:
                digest = zlib.crc32(texts[step], digest)
        return digest


def _essence(step: ResolvedRow) -> bytes:
    row = step.row
    what = row.operation, row.group, row.subgroup, row.direction, row.overlap, row.wait_after
    return repr((what, step.root, step.inputs, step.gemm, hash(row.splits or ()))).encode()


def _first_iterations(rows: Sequence[Row], iterations: int | None) -> Sequence[Row]:
    if iterations is None:
        return rows
    ends = [i + 1 for i, row in enumerate(rows) if row.operation == "epoch_end"]
    return rows[: ends[iterations]] if iterations < len(ends) else rows


def shows_link_speed(step: ResolvedRow) -> bool:
    return step.row.operation in PASSES and step.members > 1 and not step.row.overlap


def check_usable(plan: ReplayPlan) -> None:
    """Raises unless a profile can be fitted to this replay, which is known before it runs."""
    if plan.options.check:
        raise ValueError("the check distorts times, so no profile fits them. Leave it out.")
    steps = (step for schedule in plan.schedules for step in set(schedule.steps))
    if not any(shows_link_speed(step) and _travelling(step) >= LARGE_ENOUGH for step in steps):
        raise ValueError(
            "a profile needs a blocking all-to-all, all-reduce, all-gather or reduce-scatter of "
            f"{LARGE_ENOUGH // 2**10} KiB or more between ranks, and this replay has none. Raise "
            "--scale, or run `dtensor-cp calibrate`, which has a workload of its own."
        )


def _travelling(step: ResolvedRow) -> int:
    """The step's size, less the share that uneven splits keep at home."""
    splits = step.row.splits
    if splits is None or not step.size:
        return step.size
    return step.size * max(sum(line) - line[i] for i, line in enumerate(splits)) // step.row.size
