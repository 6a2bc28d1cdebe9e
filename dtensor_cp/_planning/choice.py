"""``strategy="auto"``: the schedule that the cost model expects to be the fastest.

Note [A fixed choice]
The choice follows from shapes, tiles and a profile, and never from a timing or from grad mode. So
all ranks make the same one, a run can be repeated bit for bit, and a checkpoint's recomputation
drops the same attention weights as its forward did.
"""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from dtensor_cp._core.layout import Layout
from dtensor_cp._planning.cost import Estimate, Shape, estimate, least_seconds
from dtensor_cp._planning.layers import Layers
from dtensor_cp._planning.profile import Profile
from dtensor_cp._planning.schedules import QUERIES, SPARSE, STRATEGIES, Schedule, schedule_for
from dtensor_cp.masks._base import Tile

_MARGIN = 0.03  # a smaller gain over the sparse schedule is within the model's error
_log = logging.getLogger("dtensor_cp")


@dataclass(frozen=True)
class Choice:
    schedule: Schedule
    call: tuple[tuple[Tile, ...], Layout, Layout, Shape]
    profile: Profile

    @property
    def estimate(self) -> Estimate:
        return estimate(*self.call, self.schedule, self.profile)

    @property
    def reason(self) -> str:
        """Why this schedule won, in a sentence. Unlike `choose`, it prices every candidate."""
        call, profile = self.call, self.profile
        costs = {one: estimate(*call, one, profile) for one in _candidates(*call[1:], profile)}
        return _reason(self.schedule, costs, call[1].world_size, profile)


@lru_cache(maxsize=64)
def choose(
    tiles: tuple[Tile, ...], q_layout: Layout, k_layout: Layout, shape: Shape, profile: Profile
) -> Choice:
    """The schedule that is predicted to be the fastest of those that fit the workspace."""
    call = tiles, q_layout, k_layout, shape
    seconds: dict[Schedule, float] = {}  # of those that fit
    memory: dict[Schedule, float] = {}
    for one in _candidates(q_layout, k_layout, shape, profile):
        # Ulysses groups clip all tiles anew, which is most of the time that a choice takes.
        has_bound = seconds and one.ulysses_size > 1
        if has_bound and least_seconds(*call, one, profile) > min(seconds.values()):
            continue
        cost = estimate(*call, one, profile)
        memory[one] = cost.memory
        if cost.memory <= profile.workspace:
            seconds[one] = cost.seconds * (1 - _MARGIN * (one is SPARSE))
    scores = seconds or memory
    choice = Choice(min(scores, key=scores.__getitem__), call, profile)
    if _log.isEnabledFor(logging.DEBUG):
        _log.debug("%d queries and %d keys: %s", q_layout.length, k_layout.length, choice.reason)
    return choice


def _candidates(
    q_layout: Layout, k_layout: Layout, shape: Shape, profile: Profile
) -> list[Schedule]:
    world_size = q_layout.world_size
    fixed = (schedule_for(name, world_size, profile.ranks_per_node) for name in STRATEGIES)
    # To send keys that nobody reads is never faster.
    listed = [one for one in fixed if not one.whole_shards]
    listed += [Schedule(SPARSE.name, max_stages=n) for n in (1, 2, 8, 16)]
    if q_layout.length * shape.heads < k_layout.length * shape.kv_heads:
        listed += [QUERIES, Schedule(QUERIES.name, max_stages=1, moves_queries=True)]
    distinct: dict[object, Schedule] = {}
    for one in listed:
        stages = tuple(one.stages(world_size // one.ulysses_size))
        distinct.setdefault((one.ulysses_size, one.moves_queries, stages), one)
    return list(distinct.values())


def _reason(
    best: Schedule, costs: dict[Schedule, Estimate], world_size: int, profile: Profile
) -> str:
    def described(one: Schedule) -> str:
        stages = len(one.stages(world_size))
        is_ambiguous = sum(other.name == one.name for other in costs) > 1
        name = one.name + (f" in {stages} stage{'s' * (stages != 1)}" if is_ambiguous else "")
        return f"{name} ({costs[one].seconds * 1e3:,.1f} ms, {costs[one].memory / 2**20:,.0f} MiB)"

    workspace = f"the workspace of {profile.workspace / 2**20:,.0f} MiB"
    others = [one for one in costs if one.name != best.name]
    if not others:
        return "One rank sends nothing."
    fastest, runner_up = (min(some, key=lambda one: costs[one].seconds) for some in (costs, others))
    if costs[best].memory > profile.workspace:
        return f"Nothing fits {workspace}, and {described(best)} needs the least memory."
    if costs[fastest].memory > profile.workspace:
        return f"{described(best)} fits {workspace}; {described(fastest)} is faster, but does not."
    if fastest != best:
        return (
            f"{described(best)} is the default, and within {_MARGIN:.0%} of {described(fastest)}."
        )
    return f"{described(best)} is predicted to be the fastest, ahead of {described(runner_up)}."


@dataclass(frozen=True)
class Forecast:
    """What each strategy would cost a model's layers, and what ``"auto"`` chooses for them."""

    layers: Layers
    layout: Layout
    shape: Shape
    profile: Profile

    def schedule(self, strategy: str) -> Schedule:
        return schedule_for(strategy, self.layout.world_size, self.profile.ranks_per_node)

    def choices(self) -> list[Choice]:
        """What ``"auto"`` chooses for each distinct mask."""
        return [choose(*call, self.profile) for call in self._calls()]

    def estimate(self, strategy: str) -> Estimate:
        if strategy == "auto":
            return self._summed(choice.estimate for choice in self.choices())
        return self.cost(self.schedule(strategy))

    def cost(self, schedule: Schedule) -> Estimate:
        return self._summed(estimate(*call, schedule, self.profile) for call in self._calls())

    def _calls(self) -> list[tuple[tuple[Tile, ...], Layout, Layout, Shape]]:
        layout, length = self.layout, self.layout.length
        return [(mask.tiles(length, length), layout, layout, self.shape) for mask, _ in self.layers]

    def _summed(self, by_mask: Iterable[Estimate]) -> Estimate:
        pairs = zip(by_mask, self.layers, strict=True)
        each = [one for one, (_, times) in pairs for _ in range(times)]
        return Estimate(
            sum(one.seconds for one in each),
            sum(one.forward_seconds for one in each),
            tuple(map(sum, zip(*(one.bytes_received for one in each), strict=True))),
            max(one.memory for one in each),
        )
