"""Ulysses: a group of neighbouring ranks pools its tokens, and each member takes some heads."""

from functools import lru_cache
from itertools import chain, pairwise
from typing import NamedTuple

from dtensor_cp._core.layout import Layout
from dtensor_cp._core.runs import Ascending, Run, Runs, union


class Heads(NamedTuple):
    """A member's query heads, and the KV heads that they read. Members may share a KV head."""

    query: Run
    kv: Run
    group: int  # query heads for each KV head

    @property
    @lru_cache(maxsize=64)  # noqa: B019  (a tuple of numbers)
    def parts(self) -> list[tuple[Run, Run]]:
        """Query and KV heads, in local numbers, such that each part has groups of one size."""
        (start, stop), group = self.query, self.group
        cuts = (start, -(-start // group) * group, stop // group * group, stop)
        bounds = sorted({cut for cut in cuts if start <= cut <= stop})
        return [
            (
                (low - start, high - start),
                (low // group - self.kv[0], -(-high // group) - self.kv[0]),
            )
            for low, high in pairwise(bounds)
        ]


@lru_cache(maxsize=64)
def split_heads(heads: int, kv_heads: int, ulysses_size: int) -> tuple[Heads, ...]:
    """Each Ulysses member's heads. The shares differ by at most one head, and may be empty."""
    group = max(heads // max(kv_heads, 1), 1)
    bounds = [-(-heads * member // ulysses_size) for member in range(ulysses_size + 1)]
    return tuple(
        Heads((start, stop), (start // group, -(-stop // group)) if start < stop else (0, 0), group)
        for start, stop in pairwise(bounds)
    )


def members(rank: int, ulysses_size: int) -> range:
    """The ranks of the Ulysses group that ``rank`` is in."""
    first = rank - rank % ulysses_size
    return range(first, first + ulysses_size)


@lru_cache(maxsize=64)
def pooled(layout: Layout, ulysses_size: int) -> Layout:
    """The ascending layout with one entry for each Ulysses group."""
    if ulysses_size == 1:
        return layout
    firsts = range(0, layout.world_size, ulysses_size)
    return Layout(union(chain.from_iterable(layout.runs[i : i + ulysses_size])) for i in firsts)


@lru_cache(maxsize=64)
def slots(layout: Layout, rank: int, ulysses_size: int) -> tuple[Runs, ...]:
    """Where each member's tokens lie among the pooled ones of the Ulysses group of ``rank``."""
    pool = Ascending(pooled(layout, ulysses_size).runs[rank // ulysses_size])
    return tuple(pool.offsets(layout.runs[member]) for member in members(rank, ulysses_size))
