"""Which tokens travel, from whom to whom. The executor, the cost model and `Plan` go by this."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import permutations

from dtensor_cp._layout import Layout
from dtensor_cp._planning.schedules import SPARSE, Schedule
from dtensor_cp._runs import Run, Runs, union
from dtensor_cp.masks._base import Kind, Tile

# For each (owner, reader) that has a message: the positions of its tokens, ascending.
Messages = dict[tuple[int, int], Runs]


def messages(
    tiles: tuple[Tile, ...], q_layout: Layout, k_layout: Layout, schedule: Schedule = SPARSE
) -> Messages:
    """Callers share the result, so none may change it."""
    if schedule.whole_shards:
        pairs = permutations(range(k_layout.world_size), 2)
        return {pair: k_layout.runs[pair[0]] for pair in pairs if k_layout.sizes[pair[0]]}
    return _needed(tiles, q_layout, k_layout, schedule.moves_queries)


@lru_cache(maxsize=16)
def _needed(
    tiles: tuple[Tile, ...], q_layout: Layout, k_layout: Layout, moves_queries: bool
) -> Messages:
    reads = _rows_read(tiles, k_layout) if moves_queries else _keys_read(tiles, q_layout)
    owners = Owners(q_layout if moves_queries else k_layout)
    found: dict[tuple[int, int], list[Run]] = {}
    for reader, read in enumerate(reads):
        for run in read:
            for owner, part in owners.split(*run):
                if owner != reader:
                    found.setdefault((owner, reader), []).append(part)
    return {pair: tuple(runs) for pair, runs in found.items()}


def keys_seen(tile: Tile, bottom: int) -> Run:
    """The keys that the tile's rows above ``bottom`` may see. The run may be empty."""
    start, stop = tile.keys
    return start, min(stop, bottom + tile.diagonal) if tile.kind is Kind.CAUSAL else stop


def _keys_read(tiles: Iterable[Tile], q_layout: Layout) -> list[Runs]:
    owners = Owners(q_layout)
    read: list[list[Run]] = [[] for _ in q_layout.runs]
    for tile in tiles:
        for rank, (_, bottom) in owners.split(*tile.rows):
            read[rank].append(keys_seen(tile, bottom))
    return [union(runs) for runs in read]


def _rows_read(tiles: Iterable[Tile], k_layout: Layout) -> list[Runs]:
    owners = Owners(k_layout)
    read: list[list[Run]] = [[] for _ in k_layout.runs]
    for tile in tiles:
        top, bottom = tile.rows
        for rank, (left, _) in owners.split(*tile.keys):
            first = max(top, left - tile.diagonal) if tile.kind is Kind.CAUSAL else top
            read[rank].append((first, bottom))
    return [union(runs) for runs in read]


class Owners:
    def __init__(self, layout: Layout) -> None:
        self._runs = sorted((*run, rank) for rank, own in enumerate(layout.runs) for run in own)
        self._stops = [stop for _, stop, _ in self._runs]

    def split(self, start: int, stop: int) -> Iterator[tuple[int, Run]]:
        """The parts of a run, each with its owner."""
        i = bisect_right(self._stops, start)
        while start < stop:
            _, end, owner = self._runs[i]
            yield owner, (start, min(end, stop))
            start, i = end, i + 1
