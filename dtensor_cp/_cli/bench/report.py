"""A benchmark's results, as tables, as JSON and as a picture."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from statistics import median
from typing import Any

from dtensor_cp._cli import outputs


@dataclass
class BenchRow:
    """One method's figures. Those that do not apply to it are None."""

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
class BenchTable:
    title: str
    case: dict[str, Any]
    rows: list[BenchRow] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass
class BenchReport:
    target: str
    ranks: int
    emulated: bool
    device: str
    threads: int
    torch: str
    tables: list[BenchTable]

    def as_json(self) -> str:
        return outputs.as_json(asdict(self))

    @property
    def title(self) -> str:
        ranks = outputs.counted(self.ranks, "emulated rank" if self.emulated else "rank")
        threads = f", {outputs.counted(self.threads, 'thread')} each" * (self.device == "cpu")
        return f"{self.target} on {ranks}, {self.device}{threads}, torch {self.torch}"

    def as_text(self) -> str:
        return "\n\n".join([self.title, *map(_as_text, self.tables)])


def _ms(seconds: float) -> str:
    return f"{1000 * seconds:,.{0 if seconds >= 0.1 else 2}f}"


def _size(count: int) -> str:
    return outputs.mib(count) if count >= 2**18 else f"{count:,} B"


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


def _as_text(table: BenchTable) -> str:
    columns = {"": [row.name for row in table.rows]}
    for header, name, shown in _COLUMNS:
        values = [getattr(row, name) for row in table.rows]
        if any(value is not None for value in values):
            columns[header] = ["" if value is None else shown(value) for value in values]
    body = outputs.table(zip(*columns.values(), strict=True), columns)
    return "\n".join([table.title, body, *table.notes])


def draw(report: BenchReport, path: str) -> None:
    """Saves a bar for each row, with the range of its repeats."""
    from matplotlib.figure import Figure

    timed = [[row for row in table.rows if row.seconds] for table in report.tables]
    heights = [len(rows) + 2 for rows in timed]
    figure = Figure(figsize=(11, 0.6 + 0.32 * sum(heights)), layout="constrained")
    figure.suptitle(report.title, parse_math=False)
    grid = figure.subplots(len(timed), squeeze=False, height_ratios=heights)
    for axes, table, rows in zip(grid[:, 0], report.tables, timed, strict=True):
        for place, row in enumerate(rows):
            times = [1000 * seconds for seconds in row.seconds or []]
            middle, is_ours = median(times), row.name.startswith("dtensor_cp,")
            spread = [[middle - min(times)], [max(times) - middle]]
            bars = axes.barh(place, middle, xerr=spread, color="C0" if is_ours else "0.7")
            if row.share_of_ideal is not None:
                axes.bar_label(bars, [f"{row.share_of_ideal:.0%} of ideal"], padding=4)
        axes.set_yticks(range(len(rows)), [row.name for row in rows])
        axes.set_title(table.title, parse_math=False)
        axes.set_xlabel("ms")
        axes.margins(x=0.15)
        axes.invert_yaxis()
    outputs.save_plot(figure, path)
