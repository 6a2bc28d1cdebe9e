"""What a replay returns."""

import json
from collections.abc import Iterator
from typing import Any

from dtensor_cp._core.files import FilePath
from dtensor_cp.replay import _exports, _report, _timeline, _writer
from dtensor_cp.replay._plan import ReplayPlan
from dtensor_cp.replay._timeline import Measurement, Run


class Result:
    """Every rank's measurements, as `replay` returns them. ``print`` shows the report.

    A dry run has the counts and sizes, and raises ``ValueError`` if it is asked for a time.

    >>> from dtensor_cp.replay import Row, Workload, replay
    >>> rows = [Row("all_gather", "dp", 4096)] * 3
    >>> result = replay(Workload(rows), scale=0.5, dry_run=True, world_size=4)
    >>> [(line["count"], line["bytes"]) for line in result.to_dict()["table"]]
    [(3, 2048)]
    """

    def __init__(self, plan: ReplayPlan, run: Run | None) -> None:
        self._plan, self._maybe_run = plan, run

    @property
    def _run(self) -> Run:
        if self._maybe_run is None:
            raise ValueError("a dry run measures nothing. Replay the workload without dry_run.")
        return self._maybe_run

    @property
    def operations(self) -> dict[str, int]:
        """For each operation, the number of its rows that rank 0 ran, initialisation included."""
        return self._plan.operations()

    @property
    def iteration_seconds(self) -> list[float]:
        """Each iteration's time, on the rank where it took longest."""
        return _report.iteration_seconds(self._run)

    @property
    def slowest_rank(self) -> int:
        """The rank that computed longest or, with no computation, that communicated longest."""
        return _report.slowest(_report.rank_seconds(self._run))

    def measurements(self, rank: int | None = None) -> Iterator[Measurement]:
        """Each row that ``rank`` ran, in order. By default, those of one rank after another."""
        timelines = self._run.timelines
        ranks = range(len(timelines))
        for one in ranks if rank is None else [ranks[rank]]:
            yield from _timeline.measurements(self._plan, timelines[one], one)

    def to_dict(self) -> dict[str, Any]:
        """The report, as ``dtensor-cp replay --json`` prints it."""
        return _report.document(self._plan, self._maybe_run)

    def save_json(self, path: FilePath) -> None:
        """Writes `to_dict`."""
        with _writer.writing_text(path) as file:
            file.write(json.dumps(self.to_dict(), indent=2) + "\n")

    def save_csv(self, path: FilePath) -> None:
        """Writes AICB's result log, in its units, for the first rank of each stage."""
        _exports.write_log(path, self._plan, self._run)

    def save_trace(self, path: FilePath) -> None:
        """Writes a Chrome trace with a lane for each rank."""
        _exports.write_trace(path, self._plan, self._run)

    def save_plot(self, path: FilePath) -> None:
        """Draws bandwidth against size, as ``.png``, ``.svg`` or ``.pdf``. Needs matplotlib."""
        _exports.write_plot(path, _report.document(self._plan, self._run))

    def __str__(self) -> str:
        return _report.as_text(self.to_dict())
