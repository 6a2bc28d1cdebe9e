"""Fits costs to measured times, and the links' latency and bandwidth to a replay."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations, permutations
from statistics import median
from typing import NamedTuple

import torch

from dtensor_cp._core.nodes import neighbours_per_host
from dtensor_cp._planning.cost import Traffic
from dtensor_cp._planning.profile import Profile
from dtensor_cp.replay._plan import PASSES, ReplayPlan, check_usable, shows_link_speed
from dtensor_cp.replay._result import Result
from dtensor_cp.replay._steps import ELEMENT_BYTES, ResolvedRow

Point = tuple[float, float]  # bytes, and seconds
_BURSTS = [2**power for power in range(15, 21)]


class Link(NamedTuple):
    latency: float
    bandwidth: float
    burst: int = 0
    error: float = 0.0


def fit_links(result: Result, base: Profile) -> Profile:
    """``base`` with the link speeds that the replay shows. An unused link stays near ``base``."""
    plan, hosts = result._plan, result._run.hosts
    check_usable(plan)
    base = replace(base, ranks_per_node=neighbours_per_host(hosts))
    times = median_times(result)
    usual, usual_error, crosses = _fitted(plan, times, base)
    other, other_error, _ = _fitted(plan, times, replace(base, full_duplex=not base.full_duplex))
    # Only uneven all-to-alls tell the two apart.
    best = other if other_error < 0.9 * usual_error - 1e-9 else usual
    nodes = len(hosts) // base.ranks_per_node if crosses else 1
    return replace(best, measured_ranks=len(hosts), measured_nodes=nodes)


def median_times(result: Result) -> dict[tuple[int, ResolvedRow], float]:
    """For each stage and distinct row, the median time on the slowest rank."""
    plan, timelines = result._plan, result._run.timelines
    times: dict[tuple[int, ResolvedRow], list[float]] = {}
    for stage, schedule in enumerate(plan.schedules):
        ranks = (timelines[rank].times.seconds for rank in plan.topology.ranks_of(stage))
        first: dict[object, ResolvedRow] = {}
        for step, *seconds in zip(schedule.steps, *ranks, strict=True):
            times.setdefault((stage, first.setdefault(step.row, step)), []).append(max(seconds))
    return {key: median(seconds) for key, seconds in times.items()}


def _fitted(
    plan: ReplayPlan, times: dict[tuple[int, ResolvedRow], float], base: Profile
) -> tuple[Profile, float, bool]:
    """The profile, its error, and whether any row crossed nodes."""
    all_to_alls: tuple[list[Point], list[Point]] = [], []
    everything: tuple[list[Point], list[Point]] = [], []
    for (stage, step), seconds in times.items():
        if shows_link_speed(step):
            near, far = _link_bytes(plan, stage, step, base)
            everything[far > 0].append((far or near, seconds))
            if step.row.operation == "all_to_all":
                all_to_alls[far > 0].append((far or near, seconds))
    # Attention travels by all-to-alls, so those count alone unless they are all much smaller.
    inside, across = (
        _link(own if 16 * max(own, default=(0,))[0] >= max(both)[0] else both, latency)
        if any(size for size, _ in both)
        else None
        for own, both, latency in zip(
            all_to_alls, everything, (base.latency, base.cross_latency), strict=True
        )
    )
    crosses = across is not None
    if inside is None:
        assert across is not None
        inside = Link(min(base.latency, across.latency), max(base.bandwidth, across.bandwidth))
    if across is None:
        slower = min(base.cross_bandwidth, inside.bandwidth)
        across = Link(max(base.cross_latency, inside.latency), slower)
    fitted = replace(
        base,
        latency=inside.latency,
        bandwidth=inside.bandwidth,
        burst=inside.burst,
        cross_latency=across.latency,
        cross_bandwidth=across.bandwidth,
        cross_burst=across.burst,
    )
    return fitted, inside.error + across.error, crosses


def _link(points: list[Point], usual_latency: float) -> Link:
    """The link that fits best. It has a burst only if enough sizes clearly show one."""
    sizes, plain = {size for size, _ in points}, _line(points, 0, usual_latency)
    bursts = [burst for burst in _BURSTS if len(sizes) >= 4 and 4 * burst <= max(sizes)]
    lines = (_line(points, burst, usual_latency) for burst in bursts)
    best = min(lines, key=lambda line: line.error, default=plain)
    return best if best.error < 0.8 * plain.error - 1e-9 else plain


def _line(points: list[Point], burst: int, usual_latency: float) -> Link:
    """The link with a given burst. Small messages settle its latency, large ones its bandwidth."""
    points = [(max(size - burst, 0), seconds) for size, seconds in points]
    sizes, times = zip(*points, strict=True)
    (latency, each), error = fit_costs([(1, size) for size in sizes], times, power=0.5)
    if not (latency and each) or max(sizes) < 2 * min(sizes) or latency >= max(points)[1]:
        latency = min(usual_latency, min(times) / 2)
    each = sum(size * max(t - latency, 0) for size, t in points) / sum(n * n for n in sizes)
    return Link(latency, 1 / each, burst, error)


def _link_bytes(
    plan: ReplayPlan, stage: int, step: ResolvedRow, profile: Profile
) -> tuple[float, float]:
    """The most that one rank's link carries, inside its node and to other nodes."""
    row, topology, n = step.row, plan.topology, step.members
    assert row.group is not None
    groups = {topology.members(rank, row.group, row.subgroup) for rank in topology.ranks_of(stage)}
    if row.operation != "all_to_all":
        size = step.size * PASSES[row.operation] * (n - 1) / n
        crosses = any(len({rank // profile.ranks_per_node for rank in one}) > 1 for one in groups)
        return (0, size) if crosses else (size, 0)
    sizes = {}
    for members in groups:
        place = {rank: i for i, rank in enumerate(topology.members(members[0], row.group))}
        for sender, receiver in permutations(members, 2):
            sizes[sender, receiver] = step.size // n
            if row.splits is not None:
                given = row.splits[place[sender]][place[receiver]]
                sizes[sender, receiver] = ELEMENT_BYTES * plan.options.elements(given)
    return Traffic.of(sizes, profile)[:2]


def fit_costs(
    amounts: Sequence[Sequence[float]], seconds: Sequence[float], power: float = 1
) -> tuple[list[float], float]:
    """The cost, never negative, of a unit of each column of ``amounts``, and the error left.

    Each error is divided by its time to the ``power``: 1 makes it relative.

    >>> [round(cost, 6) for cost in fit_costs([[1, 10], [1, 30]], [3, 7])[0]]
    [1.0, 0.2]
    >>> [round(cost, 6) for cost in fit_costs([[1, 10], [1, 30]], [1, 7], power=0)[0]]
    [0.0, 0.22]
    """
    times = torch.tensor(seconds, dtype=torch.float64, device="cpu")[:, None]
    matrix, target = times.new_tensor(amounts) / times**power, times / times**power
    norms = matrix.norm(dim=0).clamp(min=1e-300)
    matrix, columns = matrix / norms, range(len(norms))
    best, least = torch.zeros_like(norms), float(target.norm())
    for used in (list(some) for n in columns for some in combinations(columns, n + 1)):
        costs = torch.linalg.lstsq(matrix[:, used], target, driver="gelsd").solution
        error = float((matrix[:, used] @ costs - target).norm())
        if costs.min() >= 0 and error < least:
            best, least = torch.zeros_like(norms), error
            best[used] = costs[:, 0]
    return (best / norms).tolist(), least
