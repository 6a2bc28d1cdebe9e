"""Measures one attention case, on the job's ranks or on emulated ones."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from statistics import median

import torch

from dtensor_cp import Plan
from dtensor_cp._cli.bench import baselines, ideal
from dtensor_cp._cli.bench.case import AttentionCase, Probe, require_right
from dtensor_cp._cli.bench.emulation import Emulation
from dtensor_cp._cli.bench.report import BenchRow, BenchTable
from dtensor_cp._cli.bench.settings import CaseText, Settings
from dtensor_cp._cli.bench.timing import (
    Durations,
    Method,
    TimedStep,
    bytes_received,
    peak_memory,
    ratio,
    ratio_interval,
)
from dtensor_cp._cli.flags import first_line
from dtensor_cp._cli.plan_report import over_mean
from dtensor_cp._planning.profile import Profile
from dtensor_cp.testing._launch.job import Job

Timings = dict[str, list[Durations]]

_LONGEST_STEP_S = 20  # by the cost model; beyond it, ranks are sampled and the ideal extrapolated
_LONGEST_WARM_UP_S = 3
_FEWEST_RANKS = 3
_CONTROL = "split by heads, sending nothing"


def measure(text: CaseText, settings: Settings, profile: Profile, job: Job) -> BenchTable:
    case = AttentionCase(text, job.device)
    if settings.emulate:
        return emulate(case, settings, profile)
    table, probe = BenchTable(str(text), text._asdict()), Probe(case, torch.arange(text.seq_len))
    plans = [case.plan(job.size, strategy, profile) for strategy in settings.strategies]
    ours = {_name(plan): _checked(baselines.ours(plan, job), case, probe, job) for plan in plans}
    together, dense = dict(ours), AttentionCase(case.text._replace(mask="full"), case.device)
    if (control := ideal.split_by_heads(case, job.rank, job.size)) is not None:
        together[_CONTROL] = control
    if settings.peers or dense.flops / profile.attention_flops < _LONGEST_STEP_S:
        together |= _others(case, probe, settings.peers, job, table.notes)
    else:
        table.notes.append("Left out: the baseline, which would take long. --peers runs it.")
    alone = job.alone(partial(_one_device, case, probe, table.notes)) or {}

    runs: Timings = {name: [] for name in (*together, *alone)}
    for _ in range(settings.repeats):
        # The ideal runs next to our first row, so that both meet the same noise.
        job.alone(partial(_time_each, alone, runs))
        if case.flops / profile.attention_flops < _LONGEST_WARM_UP_S:
            next(iter(together.values())).times()  # the other ranks have slept, and start slowly
        for name, step in together.items():
            runs[name].append(_slowest(step, job))
    traffic = {name: bytes_received(step.times, job) for name, step in together.items()}
    memory = {name: job.largest(_peak(step)) for name, step in together.items()}
    if job.rank:
        return table

    best, yardstick = _best(runs, alone), runs[next(iter(ours))]
    table.notes.append(f"Ideal is {best} ÷ {job.size}.")
    ideal_seconds = [times.total / job.size for times in runs[best]]
    for name, step in together.items():
        row = _row(name, runs[name], yardstick, ideal_seconds, case, step.has_backward)
        row.bytes_received, row.peak_bytes = traffic[name], int(memory[name]) or None
        table.rows.append(row)
    for row, plan in zip(table.rows, plans, strict=False):
        row.imbalance = _imbalance(plan)
    for name in (*_of_torch(runs, alone), ideal.OURS_ALONE):
        row = _row(name, runs[name], yardstick, None, case)
        table.rows.append(replace(row, peak_bytes=_peak(alone[name]) or None))
    return table


def emulate(case: AttentionCase, settings: Settings, profile: Profile) -> BenchTable:
    ranks, table = settings.emulate or 1, BenchTable(f"{case.text}, emulated", case.text._asdict())
    predicted = case.flops / profile.attention_flops
    most = max(int(_LONGEST_STEP_S * ranks / (predicted + 1e-9)), _FEWEST_RANKS)
    plans = [case.plan(ranks, strategy, profile) for strategy in settings.strategies]
    emulations = [Emulation(case, plan) for plan in plans]
    steps = [[one.checked_step(rank) for rank in one.sample(most)] for one in emulations]
    if most < ranks:
        table.notes.append(f"{most} of the ranks ran: the heaviest, and a sample of the others.")

    # Too long for one device: take the rate of the same mask at a length that is not.
    small = case
    while small.flops / profile.attention_flops > _LONGEST_STEP_S and _can_shorten(small):
        small = AttentionCase(small.text._replace(seq_len=small.text.seq_len // 2), case.device)
    alone = _one_device(small, Probe(small, torch.arange(small.text.seq_len)), table.notes)

    runs: Timings = {name: [] for name in alone}
    by_rank: list[list[list[Durations]]] = [[[] for _ in own] for own in steps]
    for _ in range(settings.repeats):
        _time_each(alone, runs)
        for own, times in zip(steps, by_rank, strict=True):
            for step, each in zip(own, times, strict=True):
                each.append(step.times())

    best = _best(runs, alone)
    scaled = f", from its rate at {small.text.seq_len:,} tokens" * (small is not case)
    table.notes.append(f"Ideal is {best} ÷ {ranks}{scaled}. Transfers are the cost model's.")
    for name in set(_of_torch(runs, alone)) - {best}:
        slowdown = _row(name, runs[name], runs[best], None, small).slowdown
        table.notes.append(f"{name} takes {slowdown:.2f} times as long as the ideal.")
    ideal_seconds = [times.total * case.flops / small.flops / ranks for times in runs[best]]
    for plan, emulation, own, times in zip(plans, emulations, steps, by_rank, strict=True):
        # By its median: the slowest of many ranks in each repeat would measure the noise.
        slowest = max(times, key=lambda each: median(one.total for one in each))
        row = _row(f"{_name(plan)}, compute only", slowest, None, ideal_seconds, case)
        row.imbalance, row.peak_bytes = _imbalance(plan), _peak(own[times.index(slowest)])
        later = [Durations(one.forward, one.total + emulation.exposed_seconds) for one in slowest]
        with_transfers = _row(f"{_name(plan)}, with transfers", later, None, ideal_seconds, case)
        table.rows += [row, replace(with_transfers, forward_seconds=None)]
    return table


def _can_shorten(case: AttentionCase) -> bool:
    return "documents:" not in case.text.mask and "bidirectional:" not in case.text.mask


def _name(plan: Plan) -> str:
    chosen = f" ({plan.chosen})" if plan.chosen != plan.strategy else ""
    return f"dtensor_cp, {plan.strategy}{chosen}"


def _imbalance(plan: Plan) -> float | None:
    """The most work of a rank over the mean. None if heads are split, as work is by tokens."""
    return None if plan.chosen.startswith(("ulysses", "hybrid")) else max(over_mean(plan.work))


def _checked(method: Method, case: AttentionCase, probe: Probe, job: Job) -> TimedStep:
    (results,) = TimedStep([method], probe.tensors).results()
    require_right(job.largest(probe.error(results, method.positions)))
    return TimedStep([method], case.tensors)


@contextmanager
def optional(name: str, notes: list[str]) -> Iterator[None]:
    """Turns another library's failure into a note, so that it costs only its row."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except Exception as error:
        notes.append(f"Left out: {name}: {first_line(error)[:120]}.")


def _others(
    case: AttentionCase, probe: Probe, with_peers: bool, job: Job, notes: list[str]
) -> dict[str, TimedStep]:
    """The baseline, and each peer in the setting that was the fastest in a trial."""
    best: dict[str, tuple[float, str, TimedStep]] = {}
    for name, setting, setup in [
        baselines.baseline(case, job),
        *(baselines.peers(case, job) if with_peers else ()),
    ]:
        label = f"{name} ({setting})" if setting else name
        job.phase = f"checking {label}"
        with optional(label, notes):
            method = setup()
            (results,) = TimedStep([method], probe.tensors).results()
            require_right(job.largest(probe.error(results[:1], method.positions)))
            # Mending its gradients would only slow it down, so it is timed all the same.
            if job.largest(probe.error(results, method.positions)) > 1:
                label += ", gradients differ"
            step = TimedStep([method], case.tensors)
            trial = min(_slowest(step, job).total for _ in range(2)) if setting else 0
            if name not in best or trial < best[name][0]:
                best[name] = trial, label, step
    return {label: step for _, label, step in best.values()}


def _one_device(case: AttentionCase, probe: Probe, notes: list[str]) -> dict[str, TimedStep]:
    """The candidates for the ideal. Ours is last, to run next to our first row."""
    steps: dict[str, TimedStep] = {}
    for name, pieces in ideal.candidates(case):
        with nullcontext() if name == ideal.OURS_ALONE else optional(name, notes):
            steps[name] = ideal.checked_step(pieces(), case, probe)
    return steps


def _time_each(steps: dict[str, TimedStep], runs: Timings) -> None:
    for name, step in steps.items():
        runs[name].append(step.times())


def _slowest(step: TimedStep, job: Job) -> Durations:
    job.barrier()
    return Durations._make([job.largest(seconds) for seconds in step.times()])


def _peak(step: TimedStep) -> int:
    """Peak bytes, or 0 for compiled code on a CPU, which does not run under the meter."""
    return peak_memory(step.times, step.device) if step.has_backward else 0


def _best(runs: Timings, names: Iterable[str]) -> str:
    return min(names, key=lambda name: median(times.total for times in runs[name]))


def _of_torch(runs: Timings, names: Iterable[str]) -> list[str]:
    """The fastest of torch's own kernels, if one ran."""
    others = [name for name in names if name != ideal.OURS_ALONE]
    return [_best(runs, others)] if others else []


def _row(
    name: str,
    own: list[Durations],
    yardstick: list[Durations] | None,
    ideal_seconds: list[float] | None,
    case: AttentionCase,
    has_backward: bool = True,
) -> BenchRow:
    forward, total = map(list, zip(*own, strict=True))
    if not has_backward:
        slowdown = yardstick and ratio(forward, [times.forward for times in yardstick])
        return BenchRow(f"{name}, forward only", None, forward, slowdown=slowdown or None)
    return BenchRow(
        name,
        total,
        forward,
        flops=case.flops / median(total),
        share_of_ideal=ratio(ideal_seconds, total) if ideal_seconds else None,
        share_interval=ratio_interval(ideal_seconds, total) if ideal_seconds else None,
        slowdown=ratio(total, [times.total for times in yardstick]) if yardstick else None,
    )
