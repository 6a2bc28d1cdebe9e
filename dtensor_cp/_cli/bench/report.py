"""A benchmark's results, as tables and as JSON."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from statistics import median
from typing import Any

FORMAT_VERSION = 1  # goes up when a field is removed or changes its meaning


@dataclass
class Row:
    """One rival. A figure that does not apply to it is None."""

    name: str
    seconds: list[float] | None  # for each repeat, on the slowest rank
    forward_seconds: list[float] | None = None
    flops: float | None = None  # useful ones a second, over all ranks
    share_of_ideal: float | None = None
    share_interval: tuple[float, float] | None = None  # its 95% confidence interval
    slowdown: float | None = None  # its time over that of our first row
    imbalance: float | None = None  # the most work of a rank, over the mean
    bytes_received: int | None = None  # by the rank that receives most
    peak_bytes: int | None = None
    activation_bytes: int | None = None
    share_of_bandwidth: float | None = None


@dataclass
class Table:
    title: str
    case: dict[str, Any]
    rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass
class Report:
    target: str
    ranks: int
    emulated: bool
    device: str
    threads: int
    torch: str
    tables: list[Table]

    def as_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=2)

    @property
    def title(self) -> str:
        ranks = f"{self.ranks} {'emulated ' * self.emulated}rank{'s' * (self.ranks != 1)}"
        threads = f", {self.threads} thread{'s' * (self.threads != 1)} each" * (
            self.device == "cpu"
        )
        return f"{self.target} on {ranks}, {self.device}{threads}, torch {self.torch}"

    def as_text(self) -> str:
        return "\n\n".join([self.title, *map(_as_text, self.tables)])


def _ms(seconds: float) -> str:
    return f"{1000 * seconds:,.{0 if seconds >= 0.1 else 2}f}"


def _size(count: int) -> str:
    return f"{count / 2**20:,.1f} MiB" if count >= 2**18 else f"{count:,} B"


_COLUMNS: list[tuple[str, str, Callable[[Any], str]]] = [
    ("time,\nms", "seconds", lambda each: _ms(median(each))),
    ("range", "seconds", lambda each: f"{_ms(min(each))} to {_ms(max(each))}"),
    ("forward,\nms", "forward_seconds", lambda each: _ms(median(each))),
    ("useful\nGFLOP/s", "flops", lambda rate: f"{rate / 1e9:,.0f}"),
    ("of\nideal", "share_of_ideal", "{:.1%}".format),
    ("its 95%\ninterval", "share_interval", "{0[0]:.0%} to {0[1]:.0%}".format),
    ("time /\nours", "slowdown", "{:.2f}".format),
    ("of memory\nbandwidth", "share_of_bandwidth", "{:.0%}".format),
    ("work\n/ mean", "imbalance", "{:.3f}".format),
    ("received", "bytes_received", _size),
    ("peak\nmemory", "peak_bytes", _size),
    ("activations", "activation_bytes", _size),
]


def _as_text(table: Table) -> str:
    from tabulate import tabulate  # slow to import, for --help

    columns = {"": [row.name for row in table.rows]}
    for header, name, shown in _COLUMNS:
        values = [getattr(row, name) for row in table.rows]
        if any(value is not None for value in values):
            columns[header] = ["" if value is None else shown(value) for value in values]
    alignment = ["left"] + ["right"] * (len(columns) - 1)
    body = tabulate(columns, "keys", disable_numparse=True, colalign=alignment)
    return "\n".join([table.title, body, *table.notes])
