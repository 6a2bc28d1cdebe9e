"""The strategies. Each says what travels, and in how many stages; one executor runs them."""

import re
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    """What a strategy sends, and in how many stages."""

    name: str
    max_stages: int = 4
    """More stages hold less remote K/V at a time; fewer make larger messages and tiles."""
    ulysses_size: int = 1
    """A Ulysses group of so many neighbouring ranks pools its tokens, and splits the heads."""
    whole_shards: bool = False
    """Keys travel whether or not anyone reads them."""
    moves_queries: bool = False
    """Queries travel to the keys, and states travel back."""

    def stages(self, groups: int) -> list[range]:
        """For each stage, how many places before a receiver its senders lie, in Ulysses groups."""
        size = -(-(groups - 1) // self.max_stages) or 1
        return [range(first, min(first + size, groups)) for first in range(1, groups, size)]


SPARSE = Schedule("sparse")
QUERIES = Schedule("queries", moves_queries=True)
# For each fixed strategy, its schedule on so many ranks, of which so many share a node.
_FIXED: dict[str, Callable[[int, int], Schedule]] = {
    "sparse": lambda ranks, node: SPARSE,
    "ring": lambda ranks, node: Schedule("ring", max_stages=ranks - 1),
    "all_gather": lambda ranks, node: Schedule("all_gather", max_stages=1, whole_shards=True),
    "ulysses": lambda ranks, node: Schedule("ulysses", ulysses_size=ranks),
    "hybrid": lambda ranks, node: _hybrid(_usual_ulysses_size(ranks, node)),
}
STRATEGIES = ("auto", *_FIXED)


def check_strategy(strategy: str, world_size: int | None = None) -> None:
    ulysses_size = _given_ulysses_size(strategy)
    if ulysses_size is None and strategy not in STRATEGIES:
        raise ValueError(
            f"Unknown strategy {strategy!r}. Choose one of {', '.join(map(repr, STRATEGIES))}, "
            "or 'hybrid:N' to split the heads over N ranks."
        )
    if ulysses_size is not None and world_size not in (None, 1) and world_size % ulysses_size:
        raise ValueError(
            f"Strategy {strategy!r} splits the heads over {ulysses_size} ranks, which does not "
            f"divide the mesh of {world_size}. Choose one of {_divisors(world_size)}, or plain "
            "'hybrid'."
        )


def schedule_for(strategy: str, world_size: int = 1, ranks_per_node: int = 1) -> Schedule:
    """The schedule of a fixed strategy. ``"auto"`` starts from the sparse one."""
    check_strategy(strategy, world_size)
    if world_size == 1 or strategy == "auto":
        return SPARSE
    ulysses_size = _given_ulysses_size(strategy)
    return _hybrid(ulysses_size) if ulysses_size else _FIXED[strategy](world_size, ranks_per_node)


def _hybrid(ulysses_size: int) -> Schedule:
    return Schedule(f"hybrid:{ulysses_size}", ulysses_size=ulysses_size)


def _given_ulysses_size(strategy: str) -> int | None:
    found = isinstance(strategy, str) and re.fullmatch(r"hybrid:([1-9][0-9]*)", strategy)
    return int(found[1]) if found else None


def _usual_ulysses_size(world_size: int, ranks_per_node: int) -> int:
    """A node. Where the mesh lies on one node, the largest part of it that divides it."""
    if ranks_per_node < world_size:
        return max(size for size in _divisors(world_size) if ranks_per_node % size == 0)
    return max(_divisors(world_size)[1:-1], default=world_size)


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]
