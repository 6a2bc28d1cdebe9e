"""The report for a terminal."""

from statistics import median
from typing import Any

from dtensor_cp.replay._plan import in_units

_UNITS = """\
Times are in ms, each row's on its slowest rank. algbw = bytes / mean time, in GB/s (10^9 bytes).
busbw = algbw x 2(n-1)/n for all_reduce, x (n-1)/n for all-gathers, reduce-scatters and all_to_all.
AICB divides by 2^30, and has no factor for all_to_all and the _tensor names; the CSV follows it."""
_TIMES = ("total", "mean", "p50", "p90", "p99")
_LISTED_ITERATIONS = 8


def group_label(line: dict[str, Any]) -> str:
    if line["group"] is None:
        return ""
    return " ".join(filter(None, (line["group"], line["subgroup"], f"({line['group_size']})")))


def as_text(report: dict[str, Any]) -> str:
    from tabulate import tabulate

    dry = report["dry_run"]
    headers = ["operation", "group", "size", "count"]
    headers += ["total size"] if dry else [*_TIMES, "algbw", "busbw"]
    table = "No rows to run."
    if report["table"]:
        cells = [_cells(line, dry) for line in report["table"]]
        align = ["left", "left", *["right"] * (len(headers) - 2)]
        table = tabulate(cells, headers, colalign=align, disable_numparse=True)
    parts = [_title(report), table, "\n".join(_totals(report))]
    return "\n\n".join(parts if dry else [*parts, _UNITS])


def _title(report: dict[str, Any]) -> str:
    sizes = ", ".join(f"{name} {report[name]}" for name in ("tp", "cp", "ep", "dp", "pp"))
    how = "dry run" if report["dry_run"] else f"{report['backend']} on {report['device']}"
    scale = "" if report["scale"] == 1 else f", sizes x {report['scale']:g}"
    ranks = f"{report['ranks']} rank{'' if report['ranks'] == 1 else 's'}"
    return f"{', '.join(report['files']) or 'Workload'}: {ranks} ({sizes}), {how}{scale}"


def _cells(line: dict[str, Any], dry: bool) -> list[str]:
    def size(times: int) -> str:
        if line["operation"] == "computation":
            return f"{times * line['flops'] / 1e9:.3g} GFLOP" if line["flops"] else ""
        return in_units(times * line["bytes"])

    name = line["operation"] + (" (overlap)" if line["overlap"] else "")
    cells = [name, group_label(line), size(1), f"{line['count']:,}"]
    if dry:
        return [*cells, size(line["count"])]
    cells += [_ms(line[f"{kind}_seconds"]) for kind in _TIMES]
    return cells + ["" if line[bw] is None else f"{line[bw]:.3f}" for bw in ("algbw", "busbw")]


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.3f}"


def _totals(report: dict[str, Any]) -> list[str]:
    count = report["iterations"]
    scope = f"{count:,} iteration{'' if count == 1 else 's'}, without initialisation"
    lines = [
        f"The table covers {scope if count else 'initialisation, as no iteration follows it'}.",
        f"Rank 0 {'would run' if report['dry_run'] else 'ran'} "
        f"{sum(report['operations'].values()):,} rows in all. "
        f"A rank's buffers take up to {in_units(report['buffer_bytes'])}.",
    ]
    if report["dry_run"]:
        return lines
    if len(times := report["iteration_seconds"]) > _LISTED_ITERATIONS:
        figures = {"least": min(times), "median": median(times), "most": max(times)}
        lines.append(
            f"Iteration times: {', '.join(f'{k} {_ms(v)}' for k, v in figures.items())} ms"
        )
    elif times:
        lines.append(f"Iteration times: {'; '.join(map(_ms, times))} ms")
    one = report["by_rank"][report["slowest_rank"]]
    lines.append(
        f"The slowest rank is rank {one['rank']} on {one['host']}: "
        f"{_ms(one['computation_seconds'])} ms of computation, "
        f"{_ms(one['communication_seconds'])} ms in communication."
    )
    if report["checked"]:
        lines.append("Check passed: every message arrived as sent. Checking adds to the times.")
    return lines
