"""Assigns blocks to ranks: equal work, nearly equal tokens, few remote keys, few long runs.

It halves the ranks and their blocks again and again (Note [Two cuts]), then divides the blocks of
two ranks anew wherever that helps. All arithmetic is on integers, so every rank gets one answer.

That takes time and memory as the square of the number of blocks. So many blocks are first halved in
bundles, and each half is then planned as a sequence of its own.
"""

from functools import lru_cache, reduce
from operator import or_
from typing import Any

from dtensor_cp._core.runs import Ascending, joined
from dtensor_cp._planning.arcs import (
    Cost,
    Demand,
    Parts,
    Quota,
    TiledLayers,
    cost_of,
    demand_of,
    divide,
)
from dtensor_cp._planning.clipping import clip
from dtensor_cp._planning.layers import Layers, as_values, checked_sizes, layers_of, work_of_blocks

Table = tuple[tuple[int, ...], ...]

# In percent of the mean.
WORK_SLACK, _TOKEN_SLACK = 1, 10

_BLOCK_SIZE = 128
# With fewer blocks on a rank, one block is too much of its work to balance to a percent or two.
_BLOCKS_PER_RANK = 64
_MAX_BLOCKS = 8192  # unless the ranks need more
_MAX_BLOCKS_AT_ONCE, _BUNDLES = 16384, 2048
_ATTEMPTS_PER_RANK = 2


def balanced_table(mask: Any, length: int, world_size: int) -> tuple[Table, int]:
    """The blocks of each rank, ascending, and their size."""
    length, world_size = checked_sizes(length, world_size)
    return _balanced_table(as_values(layers_of(mask, length), length), length, world_size)


@lru_cache(maxsize=32)
def _balanced_table(layers: Layers, length: int, world_size: int) -> tuple[Table, int]:
    block_size = _block_size(length, world_size)
    work = work_of_blocks(layers, length, block_size)
    tiled = [(mask.tiles(length, length), times) for mask, times in layers]
    middles = range(block_size // 2, len(work) * block_size, block_size)
    found = {tuple(axis): axis for mask, _ in layers for axis in mask.coordinates(middles)}
    planner = _Planner(work, length, block_size, world_size)
    parts = planner.assigned(work, tiled, list(found.values()), world_size)
    return tuple(sorted(map(tuple, parts), key=lambda part: (not part, part))), block_size


def _block_size(length: int, world_size: int) -> int:
    size = _BLOCK_SIZE
    while size > 1 and length < size * world_size * _BLOCKS_PER_RANK:
        size //= 2
    while length > size * max(_MAX_BLOCKS, 2 * world_size * _BLOCKS_PER_RANK):
        size *= 2
    return size


class _Planner:
    def __init__(self, work: list[int], length: int, block_size: int, world_size: int) -> None:
        self._block_size, self._world_size = block_size, world_size
        self._work, self._blocks = sum(work), len(work)
        allowed = length * (100 + _TOKEN_SLACK) // (100 * world_size * block_size)
        self._max_blocks = max(allowed, -(-self._blocks // world_size))

    def _quota(self, ranks: int) -> Quota:
        # A group gets about half of its ranks' slack, so that its own division has a choice too.
        halves = ranks + 1
        work = self._work * (200 * ranks + WORK_SLACK * halves) // (200 * self._world_size)
        even = -(-self._blocks // self._world_size)
        return Quota(
            ranks, work, even * ranks, even * ranks + (self._max_blocks - even) * halves // 2
        )

    def _quotas(self, ranks: int) -> tuple[Quota, Quota]:
        return self._quota(ranks // 2), self._quota(ranks - ranks // 2)

    def assigned(
        self, work: list[int], tiled: TiledLayers, coordinates: list[list[int]], ranks: int
    ) -> list[list[int]]:
        """The blocks of each of ``ranks``, given each block's work and place on further axes."""
        if len(work) <= _MAX_BLOCKS_AT_ONCE or ranks == 1:
            demand = demand_of(work, tiled, self._block_size, coordinates)
            parts = self._halved(demand, list(range(len(work))), ranks)
            self._improve(demand, parts)
            return parts
        parts, size, quotas = [], self._block_size, self._quotas(ranks)
        for half, quota in zip(self._halved_in_bundles(work, tiled, quotas), quotas, strict=True):
            own = Ascending(joined((block * size, (block + 1) * size) for block in half))
            inside = [(clip(tiles, own, own), times) for tiles, times in tiled]
            own_work, *axes = ([values[block] for block in half] for values in (work, *coordinates))
            found = self.assigned(own_work, inside, axes, quota.ranks)
            parts += ([half[i] for i in part] for part in found)
        return parts

    def _halved_in_bundles(
        self, work: list[int], tiled: TiledLayers, quotas: tuple[Quota, Quota]
    ) -> Parts:
        size = -(-len(work) // _BUNDLES)
        bundles = [range(i, min(i + size, len(work))) for i in range(0, len(work), size)]
        sums = [sum(work[bundle.start : bundle.stop]) for bundle in bundles]
        one, other = (
            Quota(ranks, most_work, -(-even // size), -(-most // size))
            for ranks, most_work, even, most in quotas
        )
        demand = demand_of(sums, tiled, size * self._block_size)
        _, parts = divide(demand, list(range(len(bundles))), (one, other))
        first, second = ([block for i in part for block in bundles[i]] for part in parts)
        # The quotas were rounded up, so a half may have to give a few blocks back.
        cut = min(max(len(first), len(work) - quotas[1].max_blocks), quotas[0].max_blocks)
        both = first + second
        return sorted(both[:cut]), sorted(both[cut:])

    def _halved(self, demand: Demand, blocks: list[int], ranks: int) -> list[list[int]]:
        if ranks == 1:
            return [blocks]
        one, other = self._quotas(ranks)
        _, (first, second) = divide(demand, blocks, (one, other))
        return self._halved(demand, first, one.ranks) + self._halved(demand, second, other.ranks)

    def _improve(self, demand: Demand, parts: list[list[int]]) -> None:
        quota = self._quota(1)
        ranks = [_Rank(demand, part, quota) for part in parts]
        tried: set[tuple[_Rank, _Rank]] = set()
        for _ in range(_ATTEMPTS_PER_RANK * len(parts)):
            pair = _next_pair(ranks, tried)
            if pair is None:
                break
            a, b = (ranks[i] for i in pair)
            tried.update([(a, b), (b, a)])
            cost, divided = divide(demand, sorted(a.blocks + b.blocks), (quota, quota))
            if cost < Cost(max(a.cost.overload, b.cost.overload), a.cost.price + b.cost.price):
                for i, part in zip(pair, divided, strict=True):
                    ranks[i], parts[i] = _Rank(demand, part, quota), part
                a, b = (ranks[i] for i in pair)
                tried.update([(a, b), (b, a)])


class _Rank:
    def __init__(self, demand: Demand, blocks: list[int], quota: Quota) -> None:
        self.blocks, self.cost = blocks, cost_of(demand, blocks, quota)
        self.work = sum(demand.work[block] for block in blocks)
        self.uses = reduce(
            or_, (read[block] | 1 << block for read in demand.reads for block in blocks), 0
        )
        self.turns = 0


def _next_pair(ranks: list[_Rank], tried: set[tuple[_Rank, _Rank]]) -> tuple[int, int] | None:
    """The next two ranks to divide anew: overloaded ones first, else those that share most keys."""
    order = sorted(
        range(len(ranks)),
        key=lambda i: (-ranks[i].cost.overload, ranks[i].turns, -ranks[i].cost.price),
    )
    for i in order:
        rank = ranks[i]
        untried = [j for j, other in enumerate(ranks) if j != i and (rank, other) not in tried]
        if not untried:
            continue
        rank.turns += 1
        if rank.cost.overload:
            return i, min(untried, key=lambda j: ranks[j].work)
        shared, j = max(((rank.uses & ranks[j].uses).bit_count(), j) for j in untried)
        if shared:
            return i, j
    return None
