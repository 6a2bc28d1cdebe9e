"""The columns of a workload file, and how a line's cells become a `Row`."""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from dtensor_cp.replay._row import (
    COLLECTIVES,
    MAX_MEMBERS,
    OPERATIONS,
    TRANSFERS,
    FieldError,
    Row,
    Splits,
)

FORMAT_VERSION = 1
AICB_COLUMNS = (
    *("comm_type", "comm_group", "comm_group_size", "msg_size", "stage", "dst", "src"),
    *("additional", "_elapsed_time", "algbw", "busbw", "count"),
)
OUR_COLUMNS = ("subgroup", "splits", "wait_after", "rank_times")
MISSING = {"", "none", "null", "nan", "na", "n/a"}

# What a spreadsheet would run. One more apostrophe keeps it text, and the reader takes that off.
FORMULA = re.compile(r"['\s]*[=+\-@]|'*[\t\r]")
_COLUMN_OF = {
    "operation": "comm_type",
    "group": "comm_group",
    "group_size": "comm_group_size",
    "size": "msg_size",
    "shapes": "msg_size",
    "direction": "additional",
    "overlap": "additional",
}
MAX_ENTRIES = 2**25  # of one file's lists and matrices, as they are held in memory
_RUN = re.compile(r"([0-9]{1,18})(?:\.0*)?(?:\*([0-9]{1,9}))?")
_NUMBER = re.compile(r"[+-]?([0-9]{1,30}(\.[0-9]{0,30})?|\.[0-9]{1,30})(e[+-]?[0-9]{1,3})?")
_SHAPES = re.compile(r"[(\[]\s*[(\[]([0-9\s,;]*)[)\]][\s,;]*[(\[]([0-9\s,;]*)[)\]]\s*[)\]]")


def column_of(field: str, row_is_reduce: bool = False, by_rank: bool = False) -> str:
    if field == "root":
        return "dst" if row_is_reduce else "src"
    if field == "seconds":
        return "rank_times" if by_rank else "_elapsed_time"
    return _COLUMN_OF.get(field, field)


def operation_of(cell: str) -> str:
    return cell.strip().lower().removeprefix("commtype.")


class RowParser:
    """Turns a line's cells into a `Row`, or raises a `FieldError` that names the column."""

    def __init__(self, delimiter: str, is_log: bool) -> None:
        self.lists = ListDecoder()
        self._decimal_comma = delimiter != ","
        self._time_unit = 1e3 if is_log else 1e9

    def parse(self, cells: dict[str, str]) -> Row:
        words = {name: text.strip().lower() for name, text in cells.items()}
        words = {name: word for name, word in words.items() if word not in MISSING}

        def read(column: str, convert: Callable[[str], Any]) -> Any:
            try:
                return convert(words[column]) if column in words else None
            except ValueError as error:
                raise FieldError(column, str(error)) from None

        operation = operation_of(cells["comm_type"])
        if operation not in OPERATIONS:
            raise FieldError("comm_type", f"needs one of {', '.join(OPERATIONS)}")
        fields = {
            "group": read("comm_group", _group),
            "group_size": read("comm_group_size", self._integer),
            "stage": _label(cells.get("stage", "")),
            "subgroup": read("subgroup", lambda word: word.replace(" ", "")),
            "splits": read("splits", self.lists.matrix),
            "wait_after": read("wait_after", self._integer),
            "seconds": read("rank_times", lambda word: [n / 1e9 for n in self.lists.line(word)]),
        }
        if read("count", self._integer) not in (None, 1):
            raise FieldError("count", "each row runs once, so it must be 1. Repeat the row instead")
        if words.get("additional") == "overlap":
            fields["overlap"] = operation in COLLECTIVES
        elif "additional" in words and operation not in TRANSFERS:
            raise FieldError("additional", f"on {operation}, it is overlap or empty")
        else:
            fields["direction"] = words.get("additional")
        roots = {"reduce": read("dst", self._integer), "broadcast": read("src", self._integer)}
        fields["root"] = roots.get(operation) or 0
        time = read("_elapsed_time", self._number)
        if operation == "computation" and time is not None and fields["seconds"] is None:
            fields["seconds"] = float(time) / self._time_unit
        if operation == "computation" and words.get("msg_size", " ")[0] in "([":
            fields["shapes"] = read("msg_size", _shapes)
        elif (size := read("msg_size", self._integer)) is not None:
            fields["size"] = size
        elif operation in (*COLLECTIVES, *TRANSFERS) and not (
            operation == "barrier" or fields["splits"]
        ):
            raise FieldError("msg_size", "needs a number of bytes")
        try:
            return Row(operation, **fields)
        except FieldError as error:
            column = column_of(error.field, operation == "reduce", "rank_times" in words)
            raise FieldError(column, error.problem) from None

    def _number(self, word: str) -> Decimal:
        if word.isascii() and word.isdigit() and len(word) <= 30:
            return Decimal(word)
        if self._decimal_comma and re.fullmatch(r"[1-9][0-9]{0,2},[0-9]{3}", word):
            raise ValueError("the comma may mark decimals or thousands. Write it without one")
        if re.fullmatch(r"[1-9][0-9]{0,2}([,\s'][0-9]{3})+(\.[0-9]+)?", word):
            word = re.sub(r"[,\s']", "", word)
        elif self._decimal_comma:
            word = word.replace(",", ".")
        if not _NUMBER.fullmatch(word):
            raise ValueError("needs a plain number")
        return Decimal(word)

    def _integer(self, word: str) -> int:
        number = self._number(word)
        if number != int(number):
            raise ValueError("needs a whole number")
        if self._decimal_comma and re.fullmatch(r"[1-9][0-9]{0,2}\.000", word):
            raise ValueError("the point may mark decimals or thousands. Write it without one")
        rounded = re.fullmatch(r"[0-9][.,]([0-9]{2,})e\+([0-9]+)", word)
        if rounded and len(rounded[1]) < int(rounded[2]):
            raise ValueError("a spreadsheet may have rounded this number. Write all its digits")
        return int(number)


def _group(word: str) -> str:
    return word.removeprefix("commgroup.").removesuffix("_group")


def _label(cell: str) -> str:
    text = cell.strip()
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise FieldError("stage", "is not UTF-8 text. Save the file as UTF-8")
    if text == "None":
        return ""
    return text[1:] if text.startswith("'") and FORMULA.match(text, 1) else text


def _shapes(word: str) -> list[list[int]]:
    if not (found := _SHAPES.fullmatch(word)):
        raise ValueError("needs two shapes, as in ((16 1 128) (128 64))")
    return [[int(size) for size in re.findall("[0-9]+", shape)] for shape in found.groups()]


class ListDecoder:
    """Reads the ``splits`` and ``rank_times`` cells. Equal lines share one tuple."""

    def __init__(self) -> None:
        self._named: dict[str, Splits] = {}
        self._lines: dict[str, tuple[int, ...]] = {}
        self._entries = 0

    def forget_names(self) -> None:
        """Drops the matrices' names. They last for one section, so that files can be joined."""
        self._named.clear()

    def matrix(self, text: str) -> Splits:
        name, colon, body = (part.strip() for part in text.lower().rpartition(":"))
        if not colon and body[:1].isalpha():
            if body not in self._named:
                raise ValueError("no earlier row of this section defines a matrix of this name")
            return self._named[body]
        if body.count("/") >= MAX_MEMBERS:
            raise ValueError(f"the limit is {MAX_MEMBERS:,} members")
        splits = Splits([self.line(line.strip()) for line in body.split("/")])
        if colon and self._named.setdefault(name, splits) != splits:
            raise ValueError("an earlier row gives this name to another matrix")
        return splits

    def line(self, text: str) -> tuple[int, ...]:
        if text not in self._lines:
            values: list[int] = []
            for word in text.split():
                if not (run := _RUN.fullmatch(word)):
                    raise ValueError("needs whole numbers, as in '0*3 4096' for 0 0 0 4096")
                count = int(run[2] or 1)
                if len(values) + count > MAX_MEMBERS:
                    raise ValueError(f"the limit is {MAX_MEMBERS:,} members")
                values += [int(run[1])] * count
            self._entries += len(values)
            if self._entries > MAX_ENTRIES:
                raise ValueError(f"a file's lists may hold {MAX_ENTRIES:,} numbers in all")
            self._lines[text] = tuple(values)
        return self._lines[text]
