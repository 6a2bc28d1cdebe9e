"""The rows of each pipeline stage, and where they came from."""

from collections.abc import Iterable, Sequence

from dtensor_cp._core.files import FilePath
from dtensor_cp.replay import _reader, _writer
from dtensor_cp.replay._cells import column_of
from dtensor_cp.replay._row import Row


class Workload:
    """What a job's ranks do, in order: one list of `Row` for each pipeline stage.

    The first ``epoch_end`` closes initialisation, and each later one closes an iteration. With no
    ``epoch_end``, the rows are one iteration.

    >>> workload = Workload([Row("all_reduce", "dp", 4096), Row("barrier")])
    >>> workload
    <Workload of 2 rows>
    >>> workload.stages[0][1].group
    'all'
    """

    def __init__(self, *stages: Iterable[Row]) -> None:
        self._stages = tuple(map(tuple, stages))
        self._origins: list[tuple[str, Sequence[int]]] = []
        if not self._stages or not all(self._stages):
            raise ValueError("a workload needs at least one row in each stage.")
        if not all(isinstance(row, Row) for rows in self._stages for row in rows):
            raise TypeError("each argument is one stage's list of Row. For a file, use load().")

    @property
    def stages(self) -> tuple[tuple[Row, ...], ...]:
        """``stages[p][i]`` is row ``i`` of pipeline stage ``p``."""
        return self._stages

    @classmethod
    def load(cls, path: FilePath, *later_stages: FilePath) -> "Workload":
        """Reads a CSV file, which may be gzipped: a section for each stage, or a file for each.

        Raises:
            ValueError: Naming the file, line and column of what is wrong.
        """
        sections = [section for one in (path, *later_stages) for section in _reader.read(one)]
        sections = _reader.in_stage_order(sections)
        workload = cls(*(section.rows for section in sections))
        workload._origins = [(section.file, section.lines) for section in sections]
        return workload

    def save(self, path: FilePath) -> None:
        """Writes a CSV file that `load` reads back, gzipped if the name ends in ``.gz``."""
        _writer.write(path, self._stages)

    def _where(self, stage: int, index: int, field: str) -> str:
        """Where a row's field stands, for a message. One section may serve every stage."""
        section = stage if len(self._stages) > 1 else 0
        if not self._origins:
            return f"stages[{section}][{index}].{field}"
        (file, lines), row = self._origins[section], self._stages[section][index]
        column = column_of(field, row.operation == "reduce", isinstance(row.seconds, tuple))
        return f"{file}, line {lines[index]}, column {column}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Workload) and self._stages == other._stages

    def __repr__(self) -> str:
        stages = f" in {len(self._stages)} stages" if len(self._stages) > 1 else ""
        return f"<Workload of {sum(map(len, self._stages)):,} rows{stages}>"
