"""Chooses a schedule for an attention call, and binds the call to this rank's plan."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

from torch import Tensor

from dtensor_cp._attention.autograd import attend
from dtensor_cp._attention.exchange import Transport, over
from dtensor_cp._attention.ulysses import attend_in_ulysses_groups
from dtensor_cp._compat.profiling import phase
from dtensor_cp._core.collectives import Ranks
from dtensor_cp._core.layout import Layout
from dtensor_cp._core.nodes import ranks_per_node
from dtensor_cp._kernels.interface import Problem
from dtensor_cp._planning.choice import choose
from dtensor_cp._planning.cost import Shape
from dtensor_cp._planning.profile import Profile
from dtensor_cp._planning.rank_plan import plan_rank
from dtensor_cp._planning.schedules import SPARSE, Schedule, schedule_for

# From this rank's q, k and v to its rows of `(out, lse)`.
Prepared = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def prepare_across_ranks(
    tensors: tuple[Tensor, Tensor, Tensor],
    problem: Problem,
    layouts: tuple[Layout, Layout | int],
    ranks: Ranks,
    strategy: str,
    profile: Profile | None,
) -> Prepared:
    """A function that attends on shards of these shapes. An int layout counts replicated keys."""
    (q, k, v), (rows, keys), schedule = tensors, layouts, SPARSE
    if isinstance(keys, Layout) and ranks.size > 1 and problem.tiles:
        node = ranks_per_node(ranks, q.device) if strategy in ("auto", "hybrid") else 1
        if strategy == "auto":
            shape = Shape(q.size(0), q.size(1), k.size(1), q.size(3), v.size(3), q.element_size())
            profile = _on_nodes_of(profile or Profile.typical(q.device.type), node)
            with phase("choose"):
                schedule = choose(problem.tiles, rows, keys, shape, profile).schedule
        else:
            schedule = schedule_for(strategy, ranks.size, node)
    return _prepare(problem, layouts, ranks.rank, schedule, over(ranks.group, *layouts))


def run_schedule(
    tensors: tuple[Tensor, Tensor, Tensor],
    problem: Problem,
    layouts: tuple[Layout, Layout | int],
    rank: int,
    schedule: Schedule,
    transport: Transport,
) -> tuple[Tensor, Tensor]:
    """One rank's ``(out, lse)``. With its own transport, a process can emulate any rank."""
    return _prepare(problem, layouts, rank, schedule, transport)(*tensors)


def _prepare(
    problem: Problem,
    layouts: tuple[Layout, Layout | int],
    rank: int,
    schedule: Schedule,
    transport: Transport,
) -> Prepared:
    rows, keys = layouts
    with phase("plan"):
        plan = plan_rank(problem.tiles, rows, keys, rank, schedule)
    if schedule.ulysses_size == 1:
        return lambda q, k, v: attend(q, k, v, problem, plan, transport)
    assert isinstance(keys, Layout)
    return lambda q, k, v: attend_in_ulysses_groups(
        q, k, v, problem, plan, transport, (rows, keys), rank, schedule.ulysses_size
    )


@lru_cache(maxsize=16)
def _on_nodes_of(profile: Profile, size: int) -> Profile:
    return replace(profile, ranks_per_node=size)
