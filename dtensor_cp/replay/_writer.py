"""Writes rows as AICB's CSV, with our columns only where a row needs them."""

import csv
import gzip
import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import IO, Any

from dtensor_cp._core.files import FilePath, replacing
from dtensor_cp.replay._cells import AICB_COLUMNS, FORMAT_VERSION, FORMULA, OUR_COLUMNS
from dtensor_cp.replay._row import Row

Measured = tuple[float, float, float]  # a log's milliseconds, algbw and busbw


def write(
    path: FilePath,
    stages: Sequence[Sequence[Row]],
    measured: Sequence[Sequence[Measured]] | None = None,
) -> None:
    extended = any(_needs_our_columns(row) for rows in stages for row in rows)
    with writing_text(path) as file:
        writer = csv.writer(file, lineterminator="\n")
        if extended:
            file.write(f"[dtensor_cp workload version {FORMAT_VERSION}]\n")
        for stage, rows in enumerate(stages):
            if len(stages) > 1:
                file.write(f"[pp_stage{stage}]\n")
            writer.writerow(AICB_COLUMNS + OUR_COLUMNS if extended else AICB_COLUMNS)
            encoder = _ListEncoder()
            for i, row in enumerate(rows):
                cells = _aicb_cells(row, measured[stage][i] if measured else None)
                writer.writerow(cells + _our_cells(row, encoder) if extended else cells)


def _needs_our_columns(row: Row) -> bool:
    return bool(
        row.group == "cp"
        or row.subgroup
        or row.splits
        or row.wait_after is not None
        or isinstance(row.seconds, Sequence)
    )


def _aicb_cells(row: Row, measured: Measured | None) -> list[str]:
    size: Any = row.size
    if row.shapes is not None:
        size = "({})".format(" ".join(f"({' '.join(map(str, shape))})" for shape in row.shapes))
    seconds = max(row.seconds) if isinstance(row.seconds, Sequence) else row.seconds
    cells = [
        f"CommType.{row.operation}",
        row.group and f"CommGroup.{row.group}{'' if row.group == 'all' else '_group'}",
        row.group_size,
        size,
        _as_text(row.stage),
        row.root if row.operation == "reduce" else None,
        row.root if row.operation == "broadcast" else None,
        row.direction or ("overlap" if row.overlap else ""),
        *(measured or (None if seconds is None else round(seconds * 1e9), None, None)),
        1,
    ]
    return list(map(str, cells))


def _as_text(label: str) -> str:
    label = label.replace("\r\n", "\n").replace("\r", "\n")  # older Pythons leave a CR unquoted
    return f"'{label}" if FORMULA.match(label) else label


def _runs_text(values: Iterable[int]) -> str:
    """
    >>> _runs_text([0, 0, 0, 4096, 0])
    '0*3 4096 0'
    """
    runs = ((value, len(list(run))) for value, run in groupby(values))
    return " ".join(f"{value}*{count}" if count > 1 else f"{value}" for value, count in runs)


class _ListEncoder:
    """Writes the ``splits`` and ``rank_times`` cells. A repeated matrix is given by its name."""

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
            self._texts[id(source)] = _runs_text(values)
        return self._texts[id(source)]


def _our_cells(row: Row, encoder: _ListEncoder) -> list[str]:
    times = row.seconds if isinstance(row.seconds, Sequence) else ()
    return [
        row.subgroup or "",
        encoder.matrix(row.splits) if row.splits else "",
        "" if row.wait_after is None else str(row.wait_after),
        encoder.nanoseconds(times),
    ]


@contextmanager
def writing_text(path: FilePath) -> Iterator[IO[str]]:
    """Opens a UTF-8 file that is written atomically, and gzipped if its name ends in ``.gz``."""
    with replacing(path) as temporary, open(temporary, "wb") as file:
        zipped = Path(path).suffix.lower() == ".gz"
        data: Any = gzip.GzipFile("", "wb", fileobj=file, mtime=0) if zipped else file
        with io.TextIOWrapper(data, "utf-8", "backslashreplace", newline="") as text:
            yield text
