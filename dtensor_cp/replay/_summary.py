"""A run's figures, as the JSON document that every report is made from."""

import math
from itertools import zip_longest
from typing import Any

from dtensor_cp.replay._plan import Plan
from dtensor_cp.replay._row import GATHERS, OPERATIONS, SCATTERS
from dtensor_cp.replay._schedule import Schedule
from dtensor_cp.replay._steps import Step
from dtensor_cp.replay._timeline import Run

FORMAT_VERSION = 1  # goes up when a field is removed or changes its meaning
_KEY = ("operation", "group", "subgroup", "group_size", "overlap", "bytes", "flops")


def document(plan: Plan, run: Run | None) -> dict[str, Any]:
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
    """A rank that computes longest makes the others wait, which they count as communication."""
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


def _reported(schedule: Schedule) -> range:
    """Leaves initialisation out, unless there is nothing else."""
    return range(schedule.initialisation.stop if schedule.iterations else 0, len(schedule.steps))


def _key(step: Step) -> tuple[Any, ...]:
    row = step.row
    group = None if row.operation == "computation" else row.group
    return row.operation, group, row.subgroup, step.members, row.overlap, step.size, step.flops


def _table(plan: Plan, run: Run | None) -> list[dict[str, Any]]:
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
    if operation in (*GATHERS, *SCATTERS, "all_to_all"):
        return (n - 1) / n
    return 2 * (n - 1) / n if operation == "all_reduce" else float(n > 1)
