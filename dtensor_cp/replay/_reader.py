"""Reads a workload file, within its limits: finds its sections, headers and rows."""

import csv
import difflib
import gzip
import io
import re
import sys
import zlib
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import IO, Any

from dtensor_cp._core.files import FilePath, encoding_of, shown
from dtensor_cp.replay._cells import (
    AICB_COLUMNS,
    FORMAT_VERSION,
    MISSING,
    OUR_COLUMNS,
    RowParser,
    operation_of,
)
from dtensor_cp.replay._row import OPERATIONS, FieldError, Row

_KNOWN = {name.replace("_", ""): name for name in (*AICB_COLUMNS, *OUR_COLUMNS)}
_REQUIRED = ("comm_type", "comm_group", "msg_size")
_MEASURED = ("_elapsed_time", "algbw", "busbw")
_MAY_BE_CUT = ("algbw", "busbw", "count", *OUR_COLUMNS)
_END = "\x1a"  # DOS's end of file, which counts as blank
_CACHED_ROWS = 2**14  # equal rows share one object, which keeps long files small
MAX_BYTES = 512 * 2**20
MAX_LINES = 5_000_000
_PICKLES = (*(b"\x80" + bytes([protocol]) for protocol in range(2, 6)), b"ccopy_reg\n", b"(lp0\n")


@dataclass
class Section:
    file: str
    header_line: int
    stage: int | None  # as its banner numbers it
    rows: list[Row] = field(default_factory=list)
    lines: "array[int]" = field(default_factory=lambda: array("I"))


class _IsLog(Exception):
    """The file turns out to be a result log, whose times are in another unit."""


def read(path: FilePath) -> list[Section]:
    """The file's sections, each with at least one row."""
    name = shown(path)
    limit = csv.field_size_limit(MAX_BYTES)  # a matrix is one cell
    try:
        with _reading(path) as text:
            delimiter = _delimiter(text, name)
            try:
                sections = _SectionReader(name, delimiter, is_log=False).read(text)
            except _IsLog:
                sections = _SectionReader(name, delimiter, is_log=True).read(text)
    finally:
        csv.field_size_limit(limit)
    for section in sections:
        if not section.rows:
            raise ValueError(f"{name}, line {section.header_line}: no rows follow this header.")
    return sections


def in_stage_order(sections: list[Section]) -> list[Section]:
    """The sections, sorted by their banners if each has one."""
    if len(sections) == 1 or any(section.stage is None for section in sections):
        return sections
    ordered = sorted(sections, key=lambda section: section.stage or 0)
    for stage, section in enumerate(ordered):
        if section.stage != stage:
            raise ValueError(
                f"{section.file}, line {section.header_line}: the banner above says pp_stage"
                f"{section.stage}, where pp_stage{stage} is due. Give each stage once."
            )
    return ordered


def _column(cell: str) -> str:
    return _KNOWN.get(re.sub(r"[\s_\-\ufeff]", "", cell.lower()), "")


def _is_header(cells: list[str]) -> bool:
    return len(set(map(_column, cells)) - {""}) > 1


def _delimiter(text: IO[str], name: str) -> str:
    for _, line in zip(range(10_000), text, strict=False):
        for delimiter in ",;\t":
            if _is_header(line[:10_000].replace('"', "").split(delimiter)):
                return delimiter
    raise ValueError(
        f"{name}, line 1, column comm_type: found no header. A workload is a CSV file, in UTF-8, "
        f"with at least the columns {', '.join(_REQUIRED)}."
    )


class _Header:
    def __init__(self, cells: list[str]) -> None:
        names = list(map(_column, cells))
        self.width = len(cells)
        self.index = {name: i for i, name in enumerate(names) if name}
        absent = [name for name in _KNOWN.values() if name not in names]
        for i, (cell, name) in enumerate(zip(cells, names, strict=True)):
            if name and self.index[name] != i:
                raise FieldError(name, "the header has it twice")
            # Other columns are ignored, but that must not be the fate of a misspelt one.
            if not name and (near := difflib.get_close_matches(cell.lower(), absent, 1, 0.8)):
                raise FieldError(near[0], f"the header spells it {cell!r}")
        for name in _REQUIRED:
            if name not in names:
                raise FieldError(name, "the header lacks it")
        self.operation = self.index["comm_type"]
        self.time = self.index.get("_elapsed_time")
        self.identity = itemgetter(*(i for name, i in self.index.items() if name not in _MEASURED))

    def name_of(self, column: int) -> str:
        return next((name for name, i in self.index.items() if i == column), str(column + 1))

    def fit(self, cells: list[str]) -> list[str]:
        for i in range(self.width, len(cells)):
            if cells[i].strip():
                problem = f"the header has only {self.width} columns. Quote a cell with a separator"
                raise FieldError(str(i + 1), problem)
        for name, i in self.index.items():
            if i >= len(cells) and name not in _MAY_BE_CUT:
                raise FieldError(name, "the line ends before this column")
        return cells + [""] * (self.width - len(cells))


class _SectionReader:
    def __init__(self, name: str, delimiter: str, is_log: bool) -> None:
        self._name, self._delimiter, self._is_log = name, delimiter, is_log
        self._parser = RowParser(delimiter, is_log)
        self._sections: list[Section] = []
        self._header: _Header | None = None
        self._known: dict[tuple[tuple[str, ...], str], Row] = {}
        self._stage: int | None = None
        self._title: int | None = None  # the line of a title that no header has followed yet

    def read(self, text: IO[str]) -> list[Section]:
        for line, cells in self._records(text):
            try:
                self._take(line, cells)
            except FieldError as error:
                raise self._error(line, error, cells) from None
        self._check_no_title()
        if not self._sections:
            raise ValueError(f"{self._name}, line 1, column comm_type: found no header.")
        return self._sections

    def _records(self, text: IO[str]) -> Iterator[tuple[int, list[str]]]:
        text.seek(0)
        # A quote that is never closed swallows all later rows, and this mark with them.
        reader = csv.reader(chain(text, [_END]), delimiter=self._delimiter, skipinitialspace=True)
        line = 1
        try:
            for cells in reader:
                if reader.line_num > line and cells[-1].endswith(_END):
                    column = self._header.name_of(len(cells) - 1) if self._header else len(cells)
                    raise ValueError(
                        f"{self._name}, line {line}, column {column}: this quote is never closed."
                    )
                yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise ValueError(f"{self._name}, line {line}: this is not CSV text: {error}.") from None

    def _take(self, line: int, cells: list[str]) -> None:
        header = self._header
        operation = ""
        if header is not None and header.operation < len(cells):
            operation = operation_of(cells[header.operation])
        if operation not in OPERATIONS and self._take_other(line, cells):
            return
        if header is None:
            raise FieldError("comm_type", "this row comes before the header")
        self._check_no_title()
        if len(cells) != header.width:
            cells = header.fit(cells)
        time = "" if header.time is None else cells[header.time]
        if time.strip().lower() in MISSING:
            time = ""
        elif not self._is_log and (operation != "computation" or self._has_bandwidth(cells)):
            raise _IsLog
        key = header.identity(cells), time if operation == "computation" else ""
        if (row := self._known.get(key)) is None:
            if len(self._known) == _CACHED_ROWS:
                self._known.clear()
            named = {name: cells[i] for name, i in header.index.items() if name not in _MEASURED}
            named["_elapsed_time"] = key[1]
            row = self._known[key] = self._parser.parse(named)
            for name in ("operation", "group", "stage"):
                if value := getattr(row, name):
                    object.__setattr__(row, name, sys.intern(value))
        self._sections[-1].rows.append(row)
        self._sections[-1].lines.append(line)

    def _has_bandwidth(self, cells: list[str]) -> bool:
        i = self._header.index.get("algbw") if self._header else None
        return i is not None and cells[i].strip().lower() not in MISSING

    def _take_other(self, line: int, cells: list[str]) -> bool:
        """Takes a blank line, a header, a banner or a title. Anything else is meant as a row."""
        filled = [text for cell in cells if (text := cell.strip().strip("\ufeff" + _END))]
        if not filled:
            return True
        is_banner = filled[0].startswith(("[", "#"))
        if not is_banner and _is_header(cells):
            self._header = None
            self._header = _Header(cells)
            self._sections.append(Section(self._name, line, self._stage))
            self._stage = self._title = None
            self._known.clear()
            self._parser.lists.forget_names()
            return True
        looks_like_row = filled[0].lower().startswith("commtype.") or (
            len(filled) > 2 and any(operation_of(cell) in OPERATIONS for cell in filled)
        )
        if not is_banner and (looks_like_row or (self._header is not None and len(filled) > 1)):
            return False
        words = " ".join(filled).lower()
        version = re.search(r"dtensor_cp workload version ([0-9]{1,9})", words)
        if version and int(version[1]) > FORMAT_VERSION:
            raise ValueError(
                f"{self._name}, line {line}: the file has version {version[1]}, and this release "
                f"reads up to {FORMAT_VERSION}. Upgrade dtensor-cp."
            )
        if stage := re.search(r"pp_stage([0-9]{1,9})", words):
            self._stage = int(stage[1])
        if not filled[0].startswith("#"):
            self._title = self._title or line
        return True

    def _check_no_title(self) -> None:
        if self._title is not None and self._header is not None:
            raise ValueError(
                f"{self._name}, line {self._title}, column comm_type: this is not a row, nor a "
                "title with a header below it. Start a comment with #."
            )

    def _error(self, line: int, error: FieldError, cells: list[str]) -> ValueError:
        i = self._header.index.get(error.field) if self._header else None
        found = ""
        if i is not None and i < len(cells):
            found = f" Found {cells[i][:60]!r}{'...' if len(cells[i]) > 60 else ''}."
        return ValueError(
            f"{self._name}, line {line}, column {error.field}: {error.problem}.{found}"
        )


@contextmanager
def _reading(path: FilePath) -> Iterator[IO[str]]:
    """Opens text that can be rewound. Bytes that do not decode are kept, to name their cell."""
    with open(path, "rb") as file:
        data: Any = file if file.seekable() else io.BytesIO(file.read(MAX_BYTES + 1))
        if _start_of(data).startswith(b"\x1f\x8b"):
            data = gzip.GzipFile(fileobj=data, mode="rb")
        try:
            start = _start_of(data)
            _check_kind(start, path)
            _check_size(data, shown(path))
            with io.TextIOWrapper(data, encoding_of(start), "surrogateescape", newline="") as text:
                yield text
        except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
            raise ValueError(f"{shown(path)} is damaged or cut short: {error}.") from None


def _start_of(data: IO[bytes]) -> bytes:
    start = data.read(4096)
    data.seek(0)
    return start


def _check_kind(start: bytes, path: FilePath) -> None:
    if start.startswith(_PICKLES) or Path(path).suffix.lower() in (".pkl", ".pickle"):
        raise ValueError(
            f"{shown(path)} is a pickle, which could run any code if it were loaded. "
            "Use the CSV file that AICB writes beside it."
        )
    if start.startswith(b"PK\x03\x04"):
        raise ValueError(f"{shown(path)} is a spreadsheet or a zip archive. Save it as CSV.")


def _check_size(data: IO[bytes], name: str) -> None:
    """Refuses a file that is past the limits, by counting, which is far quicker than parsing."""
    size = feeds = returns = 0
    while chunk := data.read(2**20):
        size += len(chunk)
        feeds, returns = feeds + chunk.count(b"\n"), returns + chunk.count(b"\r")
        if size > MAX_BYTES or max(feeds, returns) > MAX_LINES:
            raise ValueError(
                f"{name} is past the limit of {MAX_BYTES // 2**20} MiB of text or "
                f"{MAX_LINES:,} lines. Keep fewer iterations in it."
            )
    data.seek(0)
