"""Divides blocks between two groups of ranks, with two cuts.

Note [Two cuts]
Bend the blocks into a ring, and slide an arc with one group's share of the blocks around it. The
arc's work averages that share of all the work, so somewhere it equals it. Two cuts therefore
balance tokens and work at once, for any mask. The slack in both leaves many arcs to choose from,
and the one that moves the fewest keys wins. For a causal mask it is the middle, as in zigzag.

The blocks need not lie on the ring in their own order. For a video they are also tried by height,
which moves fewer keys when the frames are few and large.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from operator import or_
from typing import NamedTuple

from dtensor_cp._planning.traffic import keys_seen
from dtensor_cp.masks._base import Tile

TiledLayers = list[tuple[tuple[Tile, ...], int]]  # each mask's tiles, and how many layers use it

# The price of a block of remote keys, and of one more run, which makes tiles smaller and slower.
_KEYS, _RUN = 4, 16
# That of a block beyond a group's even share, for each percent that it is over. The fullest rank
# sets the pace of every layer that is not attention, and no overlap hides that.
_EXTRA = 4


@dataclass(frozen=True)
class Demand:
    """Each block's work and the blocks that it reads. A set of blocks is the bits of an integer."""

    work: list[int]  # for each block
    reads: list[list[int]]  # for each mask and block: the blocks that it reads
    layers: list[int]  # for each mask: how many layers use it
    coordinates: Sequence[list[int]]  # for each further axis and block: where it lies


class Quota(NamedTuple):
    """What a group of ranks may take."""

    ranks: int
    work: int  # more is overload
    even_blocks: int  # more have a price
    max_blocks: int  # more are ruled out


class Cost(NamedTuple):
    """What a division of blocks costs. Overload is compared first."""

    overload: int  # for each rank of the group that has more
    price: int


Parts = tuple[list[int], list[int]]


def divide(demand: Demand, blocks: list[int], quotas: tuple[Quota, Quota]) -> tuple[Cost, Parts]:
    """The cheapest division of ``blocks``, which ascend and fit into the quotas."""
    orders = [blocks, *(sorted(blocks, key=axis.__getitem__) for axis in demand.coordinates)]
    found = (_divide_in_order(demand, order, quotas) for order in orders)
    cost, (first, second) = min(found, key=lambda division: division[0])
    return cost, (sorted(first), sorted(second))


def _divide_in_order(
    demand: Demand, blocks: list[int], quotas: tuple[Quota, Quota]
) -> tuple[Cost, Parts]:
    ring = _Ring(demand, blocks)
    first, second = quotas
    cost, start, stop = ring.best_arc(first, second)
    parts = blocks[start:stop], blocks[:start] + blocks[stop:]
    if first != second:  # the first group's arc may also wrap around
        other, start, stop = ring.best_arc(second, first)
        if other < cost:
            return other, (blocks[:start] + blocks[stop:], blocks[start:stop])
    return cost, parts


def cost_of(demand: Demand, part: list[int], quota: Quota) -> Cost:
    own = sum(1 << block for block in part)
    reads = [reduce(or_, (read[block] for block in part), 0) for read in demand.reads]
    work = sum(demand.work[block] for block in part)
    return Cost(_overload(work, quota), _price(demand.layers, own, reads, len(part), quota))


def _overload(work: int, quota: Quota) -> int:
    return max(work - quota.work, 0) // quota.ranks


def _price(layers: list[int], own: int, reads: list[int], blocks: int, quota: Quota) -> int:
    runs = (own ^ own << 1).bit_count() // 2
    extra = max(blocks - quota.even_blocks, 0)
    price = sum(layers) * (_RUN * runs + _EXTRA * 100 * extra**2 // max(quota.even_blocks, 1))
    for times, read in zip(layers, reads, strict=True):
        price += _KEYS * times * ((read | own).bit_count() - blocks)
    return price


class _Ring:
    """Blocks bent into a ring, to price its arcs. ``(start, stop)`` is ``blocks[start:stop]``."""

    def __init__(self, demand: Demand, blocks: list[int]) -> None:
        self._size, self._layers = len(blocks), demand.layers
        self._work = list(accumulate((demand.work[block] for block in blocks), initial=0))
        self._own = list(accumulate((1 << block for block in blocks), or_, initial=0))
        self._reads = [_Unions([read[block] for block in blocks]) for read in demand.reads]
        # The keys that would cross a single cut at each place.
        self._crossing = [0] * len(self._own)
        for times, reads in zip(self._layers, self._reads, strict=True):
            for i, own in enumerate(self._own):
                crossing = reads.after[i] & own | reads.before[i] & (self._own[-1] ^ own)
                self._crossing[i] += times * crossing.bit_count()

    def best_arc(self, inside: Quota, outside: Quota) -> tuple[Cost, int, int]:
        arcs = list(self._candidates(inside, outside))
        least = min(overload for overload, _, _ in arcs)
        price, start, stop = min(
            (self._price(start, stop, inside, outside), start, stop)
            for overload, start, stop in arcs
            if overload == least
        )
        return Cost(least, price), start, stop

    def _candidates(self, inside: Quota, outside: Quota) -> Iterator[tuple[int, int, int]]:
        """For each start, the one or two most promising stops, each with its overload."""
        size, work, total = self._size, self._work, self._work[-1]
        ranks = inside.ranks + outside.ranks
        shortest, longest = max(size - outside.max_blocks, 0), min(inside.max_blocks, size)
        for start in range(size - shortest + 1):
            low, high = start + shortest, min(start + longest, size)
            first = bisect_left(work, work[start] + total - outside.work, low, high + 1)
            end = bisect_right(work, work[start] + inside.work, low, high + 1)
            if first < end:
                even = min(max(start + size * inside.ranks // ranks, first), end - 1)
                yield 0, start, even
                narrowest = self._crossing.index(min(self._crossing[first:end]), first, end)
                if narrowest != even:
                    yield 0, start, narrowest
                continue
            above = bisect_left(work, work[start] + total * inside.ranks // ranks, low, high)
            for stop in range(max(above - 1, low), above + 1):
                held = work[stop] - work[start]
                yield max(_overload(held, inside), _overload(total - held, outside)), start, stop

    def _price(self, start: int, stop: int, inside: Quota, outside: Quota) -> int:
        own, blocks = self._own[stop] ^ self._own[start], stop - start
        within = [reads.between(start, stop) for reads in self._reads]
        around = [reads.before[start] | reads.after[stop] for reads in self._reads]
        return _price(self._layers, own, within, blocks, inside) + _price(
            self._layers, self._own[-1] ^ own, around, self._size - blocks, outside
        )


class _Unions:
    """The union of any slice of a list of sets, in one step."""

    def __init__(self, sets: Sequence[int]) -> None:
        self._sets = sets
        self._around: dict[int, tuple[list[int], list[int]]] = {}
        self.before = self._outwards(0)[1]
        self.after = self._outwards(len(sets))[0][::-1]

    def between(self, start: int, stop: int) -> int:
        # The roundest index in the slice: long slices share few of them.
        shift = max((start ^ stop).bit_length() - 1, 0)
        pivot = stop >> shift << shift
        left, right = self._outwards(pivot)
        return left[pivot - start] | right[stop - pivot]

    def _outwards(self, pivot: int) -> tuple[list[int], list[int]]:
        if pivot not in self._around:
            reach = pivot & -pivot if 0 < pivot < len(self._sets) else len(self._sets)
            left = reversed(self._sets[max(pivot - reach, 0) : pivot])
            right = self._sets[pivot : pivot + reach]
            self._around[pivot] = (
                list(accumulate(left, or_, initial=0)),
                list(accumulate(right, or_, initial=0)),
            )
        return self._around[pivot]


def demand_of(
    work: list[int], tiled: TiledLayers, block_size: int, coordinates: Sequence[list[int]] = ()
) -> Demand:
    reads = [_blocks_read(tiles, len(work), block_size) for tiles, _ in tiled]
    return Demand(work, reads, [times for _, times in tiled], coordinates)


def _blocks_read(tiles: Iterable[Tile], blocks: int, size: int) -> list[int]:
    reads = [0] * blocks
    for tile in tiles:
        top, bottom = tile.rows
        for block in range(top // size, -(-bottom // size)):
            start, stop = keys_seen(tile, min(bottom, (block + 1) * size))
            if start < stop:
                reads[block] |= (1 << -(-stop // size)) - (1 << start // size)
    return reads
