"""Writes rows as AICB's CSV, with our columns only where a row needs them."""

import csv
from collections.abc import Sequence
from typing import Any

from dtensor_cp.replay import _files
from dtensor_cp.replay._cells import AICB_COLUMNS, FORMAT_VERSION, FORMULA, OUR_COLUMNS
from dtensor_cp.replay._row import Row
from dtensor_cp.replay._splits import Encoder

Measured = tuple[float, float, float]  # a log's milliseconds, algbw and busbw


def write(
    path: _files.FilePath,
    stages: Sequence[Sequence[Row]],
    measured: Sequence[Sequence[Measured]] | None = None,
) -> None:
    extended = any(_needs_our_columns(row) for rows in stages for row in rows)
    with _files.writing_text(path) as file:
        writer = csv.writer(file, lineterminator="\n")
        if extended:
            file.write(f"[dtensor_cp workload version {FORMAT_VERSION}]\n")
        for stage, rows in enumerate(stages):
            if len(stages) > 1:
                file.write(f"[pp_stage{stage}]\n")
            writer.writerow(AICB_COLUMNS + OUR_COLUMNS if extended else AICB_COLUMNS)
            encoder = Encoder()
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


def _our_cells(row: Row, encoder: Encoder) -> list[str]:
    times = row.seconds if isinstance(row.seconds, Sequence) else ()
    return [
        row.subgroup or "",
        encoder.matrix(row.splits) if row.splits else "",
        "" if row.wait_after is None else str(row.wait_after),
        encoder.nanoseconds(times),
    ]
