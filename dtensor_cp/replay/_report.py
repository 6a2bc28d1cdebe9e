"""A replay's report: the JSON document, and the text for a terminal that is made from it."""

import math
from itertools import zip_longest
from statistics import median
from typing import Any

from dtensor_cp.replay._plan import PASSES, ReplayPlan, in_units
from dtensor_cp.replay._row import OPERATIONS
from dtensor_cp.replay._steps import ResolvedRow, StageSchedule
from dtensor_cp.replay._timeline import Run

FORMAT_VERSION = 1  # goes up when a field is removed or changes its meaning
_KEY = ("operation", "group", "subgroup", "group_size", "overlap", "bytes", "flops")
_UNITS = """\
Times are in ms, each row's on its slowest rank. algbw = bytes / mean time, in GB/s (10^9 bytes).
busbw = algbw x 2(n-1)/n for all_reduce, x (n-1)/n for all-gathers, reduce-scatters and all_to_all.
AICB divides by 2^30, and has no factor for all_to_all and the _tensor names; the CSV follows it."""
_TIMES = ("total", "mean", "p50", "p90", "p99")
_LISTED_ITERATIONS = 8


def document(plan: ReplayPlan, run: Run | None) -> dict[str, Any]:
    options = plan.options
    return {
        "format_version": FORMAT_VERSION,
        "files": list(dict.fromkeys(file for file, _ in plan.workload._origins)),
        "dry_run": run is None,
        "ranks": plan.topology.world_size,
        **plan.topology.sizes,
        "scale": float(options.scale),
        "compute": options.compute,
        "overlap_backward": options.overlap_backward,
        "checked": options.check and run is not None,
        "iterations": max(len(schedule.iterations) for schedule in plan.schedules),
        "buffer_bytes": plan.buffer_bytes,
        "warnings": [plan.warning] if plan.warning else [],
        "operations": plan.operations(),
        "table": _table(plan, run),
        **({} if run is None else _measured(run)),
    }


def iteration_seconds(run: Run) -> list[float]:
    spans = [[one.span(steps) for steps in one.schedule.iterations] for one in run.timelines]
    return [max(ranks) for ranks in zip_longest(*spans, fillvalue=0.0)]


def rank_seconds(run: Run) -> list[dict[str, Any]]:
    ranks = []
    for rank, timeline in enumerate(run.timelines):
        spent = {"computation": 0.0, "communication": 0.0, "epoch_end": 0.0}
        for i in _reported(timeline.schedule):
            operation = timeline.schedule.steps[i].row.operation
            spent[operation if operation in spent else "communication"] += timeline.times.blocked[i]
        times = {f"{kind}_seconds": spent[kind] for kind in ("computation", "communication")}
        ranks.append({"rank": rank, "host": run.hosts[rank], **times})
    return ranks


def slowest(ranks: list[dict[str, Any]]) -> int:
    """The rank that computed longest. The others wait for it, which they count as communication."""
    one = max(ranks, key=lambda one: (one["computation_seconds"], one["communication_seconds"]))
    return one["rank"]


def _measured(run: Run) -> dict[str, Any]:
    ranks = rank_seconds(run)
    return {
        "device": run.device,
        "backend": run.backend,
        "torch": run.torch,
        "initialisation_seconds": max(
            one.span(one.schedule.initialisation) for one in run.timelines
        ),
        "iteration_seconds": iteration_seconds(run),
        "slowest_rank": slowest(ranks),
        "by_rank": ranks,
    }


def _reported(schedule: StageSchedule) -> range:
    """The steps that a report covers: not initialisation, unless there is nothing else."""
    return range(schedule.initialisation.stop if schedule.iterations else 0, len(schedule.steps))


def _key(step: ResolvedRow) -> tuple[Any, ...]:
    row = step.row
    group = None if row.operation == "computation" else row.group
    return row.operation, group, row.subgroup, step.members, row.overlap, step.size, step.flops


def _table(plan: ReplayPlan, run: Run | None) -> list[dict[str, Any]]:
    samples: dict[tuple[Any, ...], list[float]] = {}
    for stage, schedule in enumerate(plan.schedules):
        ranks = plan.topology.ranks_of(stage)
        times = [run.timelines[rank].times.seconds for rank in ranks] if run else []
        keys = {step: _key(step) for step in set(schedule.steps)}
        for i in _reported(schedule):
            if (key := keys[schedule.steps[i]])[0] != "epoch_end":
                samples.setdefault(key, []).append(max((one[i] for one in times), default=0.0))
    lines = []
    for key in sorted(samples, key=lambda k: (OPERATIONS.index(k[0]), str(k[1:3]), k[3:])):
        line = {**dict(zip(_KEY, key, strict=True)), "count": len(samples[key])}
        lines.append(line | _statistics(line, sorted(samples[key])) if run else line)
    return lines


def _statistics(line: dict[str, Any], times: list[float]) -> dict[str, Any]:
    total = math.fsum(times)
    moves = line["operation"] not in ("barrier", "computation") and total > 0
    algbw = line["bytes"] * len(times) / total / 1e9 if moves else None
    return {
        "total_seconds": total,
        "mean_seconds": total / len(times),
        "min_seconds": times[0],
        **{f"p{p}_seconds": times[-(-p * len(times) // 100) - 1] for p in (50, 90, 99)},
        "max_seconds": times[-1],
        "algbw": algbw,
        "busbw": algbw and algbw * _bus_factor(line["operation"], line["group_size"]),
    }


def _bus_factor(operation: str, n: int) -> float:
    return PASSES[operation] * (n - 1) / n if operation in PASSES else float(n > 1)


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
