"""Writes a replay as AICB's result log, as a Chrome trace, or as a plot."""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dtensor_cp._core.files import FilePath, replacing, shown
from dtensor_cp.replay import _writer
from dtensor_cp.replay._plan import ReplayPlan
from dtensor_cp.replay._report import group_label
from dtensor_cp.replay._row import COLLECTIVES, Row, Splits
from dtensor_cp.replay._steps import ELEMENT_BYTES, ResolvedRow
from dtensor_cp.replay._timeline import Run, Timeline, measurements

TRACE_VERSION = 1
_SUFFIXES = (".png", ".svg", ".pdf")


def write_log(path: FilePath, plan: ReplayPlan, run: Run) -> None:
    """Writes AICB's result log: a section for each stage, with the times of its first rank."""
    stages, measured = [], []
    for stage, schedule in enumerate(plan.schedules):
        rank = plan.topology.ranks_of(stage)[0]
        as_run = {step: _as_run(plan, step, rank) for step in set(schedule.steps)}
        rows = [as_run[step] for step in schedule.steps]
        for last, waited in schedule.waits.items():  # rows that were left out no longer count
            for i in waited:
                if rows[i].wait_after not in (None, last - i):
                    rows[i] = dataclasses.replace(rows[i], wait_after=last - i)
        stages.append(rows)
        measured.append(list(_aicb_figures(run.timelines[rank])))
    _writer.write(path, stages, measured)


def _as_run(plan: ReplayPlan, step: ResolvedRow, rank: int) -> Row:
    row, splits = step.row, step.row.splits
    if row.operation not in COLLECTIVES:
        return dataclasses.replace(row, size=step.size)
    if splits is not None and plan.options.scale != 1:
        splits = Splits([[ELEMENT_BYTES * plan.options.elements(n) for n in to] for to in splits])
    members = len(plan.topology.members(rank, row.group or "all"))
    return dataclasses.replace(
        row, size=step.size, group_size=members, root=step.root, splits=splits
    )


def _aicb_figures(timeline: Timeline) -> Iterator[_writer.Measured]:
    schedule = timeline.schedule
    periods = {steps.stop - 1: steps for steps in (schedule.initialisation, *schedule.iterations)}
    for i, step in enumerate(schedule.steps):
        operation, n = step.row.operation, step.members
        seconds = (
            timeline.span(periods[i]) if operation == "epoch_end" else timeline.times.seconds[i]
        )
        algbw = step.size / seconds / 2**30 if seconds > 0 else 0.0
        passes = {"all_reduce": 2, "all_gather": 1, "reduce_scatter": 1}.get(operation)
        yield seconds * 1e3, algbw, algbw * (passes * (n - 1) / n if passes else 1)


def write_trace(path: FilePath, plan: ReplayPlan, run: Run) -> None:
    with _writer.writing_text(path) as file:
        file.write(
            f'{{"format_version": {TRACE_VERSION}, "displayTimeUnit": "ms", "traceEvents": ['
        )
        for i, event in enumerate(_events(plan, run)):
            file.write(f"{',' if i else ''}\n{json.dumps(event)}")
        file.write("\n]}\n")


def _events(plan: ReplayPlan, run: Run) -> Iterator[dict[str, Any]]:
    for rank, timeline in enumerate(run.timelines):
        lane = {"pid": rank, "tid": rank}
        name = f"rank {rank} on {run.hosts[rank]}"
        yield {"ph": "M", "name": "process_name", **lane, "args": {"name": name}}
        yield {"ph": "M", "name": "process_sort_index", **lane, "args": {"sort_index": rank}}
        for i, one in enumerate(measurements(plan, timeline, rank)):
            row = one.row
            args = {"stage": row.stage, "bytes": one.size, "iteration": one.iteration}
            event = {"name": row.operation, "cat": row.group or row.operation, **lane}
            start, length = round(one.start * 1e6, 3), round(one.seconds * 1e6, 3)
            if row.overlap:  # plain slices must nest
                event["id"] = f"{rank}.{i}"
                yield {"ph": "b", **event, "ts": start, "args": args}
                yield {"ph": "e", **event, "ts": start + length}
            else:
                yield {"ph": "X", **event, "ts": start, "dur": length, "args": args}


def write_plot(path: FilePath, report: dict[str, Any]) -> None:
    check_plot(path)
    from matplotlib.figure import Figure  # pyplot would look for a display

    curves: dict[str, list[dict[str, Any]]] = {}
    for line in report["table"]:
        if line["busbw"]:
            label = f"{line['operation']}, {group_label(line)}"
            curves.setdefault(label + (", overlap" if line["overlap"] else ""), []).append(line)
    figure = Figure(figsize=(12, 5), layout="constrained")
    figure.suptitle(f"{report['ranks']} ranks, {report['backend']} on {report['device']}")
    for axes, kind in zip(figure.subplots(1, 2, sharey=True), ("algbw", "busbw"), strict=True):
        for i, (label, lines) in enumerate(curves.items()):
            sizes, speeds = ([line[name] for line in lines] for name in ("bytes", kind))
            axes.plot(sizes, speeds, marker="os^D"[i // 10 % 4], label=label)
        axes.set(xlabel="message size (bytes)", ylabel=f"{kind} (GB/s)")
        axes.grid(alpha=0.3)
        if curves:
            axes.set_xscale("log", base=2)
            axes.set_yscale("log")
    if curves:
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize="small")
    save_figure(figure, path)


def check_plot(path: FilePath) -> None:
    """Raises if a plot could not be saved under this name, so that no work is wasted."""
    if Path(path).suffix.lower() not in _SUFFIXES:
        raise ValueError(
            f"cannot draw {shown(path)}. End the name with one of {', '.join(_SUFFIXES)}."
        )
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise ImportError("a plot needs matplotlib. Run `pip install matplotlib`.") from None


def save_figure(figure: Any, path: FilePath) -> None:
    with replacing(path) as temporary:
        figure.savefig(temporary, dpi=110)
