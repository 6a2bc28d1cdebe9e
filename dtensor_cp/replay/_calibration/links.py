"""Fits the latency and bandwidth of the links to a replay's blocking collectives."""

import math
from dataclasses import replace
from itertools import groupby, permutations
from statistics import median

from dtensor_cp._planning.links import Traffic
from dtensor_cp._planning.profile import Profile
from dtensor_cp.replay._calibration.fitting import fit_costs
from dtensor_cp.replay._calibration.usable import PASSES, check_usable, is_usable
from dtensor_cp.replay._plan import Plan
from dtensor_cp.replay._result import Result
from dtensor_cp.replay._steps import ELEMENT_BYTES, Step

Point = tuple[float, float]  # bytes, and seconds


def ranks_in_node(hosts: list[str]) -> int:
    """As attention finds it."""
    return math.gcd(*(len(list(block)) for _, block in groupby(hosts)))


def fit_links(result: Result, base: Profile) -> Profile:
    """A link that no row used keeps the speed of ``base``, as far as the other link allows."""
    plan, hosts = result._plan, result._run.hosts
    check_usable(plan)
    base, times = replace(base, ranks_per_node=ranks_in_node(hosts)), median_times(result)
    usual, usual_error, crosses = _fitted(plan, times, base)
    other, other_error, _ = _fitted(plan, times, replace(base, full_duplex=not base.full_duplex))
    # Only uneven all-to-alls tell the two apart.
    best = other if other_error < 0.9 * usual_error - 1e-9 else usual
    nodes = len(hosts) // base.ranks_per_node if crosses else 1
    return replace(best, measured_ranks=len(hosts), measured_nodes=nodes)


def median_times(result: Result) -> dict[tuple[int, Step], float]:
    """For each stage and distinct row, the median time on the slowest rank."""
    plan, timelines = result._plan, result._run.timelines
    times: dict[tuple[int, Step], list[float]] = {}
    for stage, schedule in enumerate(plan.schedules):
        ranks = (timelines[rank].times.seconds for rank in plan.topology.ranks_of(stage))
        first: dict[object, Step] = {}
        for step, *seconds in zip(schedule.steps, *ranks, strict=True):
            times.setdefault((stage, first.setdefault(step.row, step)), []).append(max(seconds))
    return {key: median(seconds) for key, seconds in times.items()}


def _fitted(
    plan: Plan, times: dict[tuple[int, Step], float], base: Profile
) -> tuple[Profile, float, bool]:
    """The profile, its error, and whether any row crossed nodes."""
    all_to_alls: tuple[list[Point], list[Point]] = [], []
    everything: tuple[list[Point], list[Point]] = [], []
    for (stage, step), seconds in times.items():
        if is_usable(step):
            near, far = _link_bytes(plan, stage, step, base)
            everything[far > 0].append((far or near, seconds))
            if step.row.operation == "all_to_all":
                all_to_alls[far > 0].append((far or near, seconds))
    # Attention travels by all-to-alls, so those count alone unless they are all much smaller.
    inside, across = (
        _line(own if 16 * max(own, default=(0,))[0] >= max(both)[0] else both, latency)
        if any(size for size, _ in both)
        else None
        for own, both, latency in zip(
            all_to_alls, everything, (base.latency, base.cross_latency), strict=True
        )
    )
    error, crosses = sum(line[2] for line in (inside, across) if line), across is not None
    if inside is None:
        assert across is not None
        inside = min(base.latency, across[0]), max(base.bandwidth, across[1]), 0
    if across is None:
        across = max(base.cross_latency, inside[0]), min(base.cross_bandwidth, inside[1]), 0
    fitted = replace(base, latency=inside[0], bandwidth=inside[1])
    return replace(fitted, cross_latency=across[0], cross_bandwidth=across[1]), error, crosses


def _line(points: list[Point], usual_latency: float) -> tuple[float, float, float]:
    """Latency, bandwidth and error. Small messages settle the first, and large ones the second."""
    sizes, times = zip(*points, strict=True)
    (latency, each), error = fit_costs([(1, size) for size in sizes], times, power=0.5)
    if not (latency and each) or max(sizes) < 2 * min(sizes):
        latency = min(usual_latency, min(times) / 2)
        each = sum(seconds - latency for seconds in times) / sum(sizes)
    return latency, 1 / each, error


def _link_bytes(plan: Plan, stage: int, step: Step, profile: Profile) -> tuple[float, float]:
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
