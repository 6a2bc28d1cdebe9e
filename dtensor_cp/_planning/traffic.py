"""Which tokens travel, from whom to whom. The executor, the cost model and `Plan` go by this."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import accumulate, permutations

from dtensor_cp._core.layout import Layout
from dtensor_cp._core.runs import Run, Runs, count, union, without
from dtensor_cp._planning.schedules import Schedule
from dtensor_cp.masks._base import Kind, Tile

# For each (owner, reader) that has a message: the positions of its tokens, ascending.
Messages = dict[tuple[int, int], Runs]


def messages(
    tiles: tuple[Tile, ...], q_layout: Layout, k_layout: Layout, schedule: Schedule
) -> Messages:
    """The tokens that each owner sends each reader. The result is shared: do not change it."""
    if schedule.whole_shards:
        pairs = permutations(range(k_layout.world_size), 2)
        return {pair: k_layout.runs[pair[0]] for pair in pairs if k_layout.sizes[pair[0]]}
    return _needed(tiles, q_layout, k_layout, schedule.moves_queries)


def key_counts(
    tiles: tuple[Tile, ...], layout: Layout, schedule: Schedule
) -> list[tuple[int, int]]:
    """The keys that each rank receives and sends in `messages`, with no work for each pair."""
    if schedule.whole_shards:
        return [(layout.length - own, own * (layout.world_size - 1)) for own in layout.sizes]
    remote = remote_tokens(tiles, layout, layout, False)
    starts, stops = (sorted(run[end] for runs in remote for run in runs) for end in (0, 1))
    start_sums, stop_sums = (list(accumulate(ends, initial=0)) for ends in (starts, stops))

    def read_below(key: int) -> int:
        begun, ended = bisect_right(starts, key), bisect_right(stops, key)
        return (begun - ended) * key - start_sums[begun] + stop_sums[ended]

    return [
        (count(runs), sum(read_below(stop) - read_below(start) for start, stop in own))
        for runs, own in zip(remote, layout.runs, strict=True)
    ]


@lru_cache(maxsize=16)
def remote_tokens(
    tiles: tuple[Tile, ...], q_layout: Layout, k_layout: Layout, moves_queries: bool
) -> tuple[Runs, ...]:
    """For each rank, the keys or queries of others that it reads."""
    reads = _rows_read(tiles, k_layout) if moves_queries else _keys_read(tiles, q_layout)
    held = (q_layout if moves_queries else k_layout).ascending.runs
    return tuple(map(without, reads, held))


@lru_cache(maxsize=16)
def _needed(
    tiles: tuple[Tile, ...], q_layout: Layout, k_layout: Layout, moves_queries: bool
) -> Messages:
    owners = Owners(q_layout if moves_queries else k_layout)
    shared: dict[Runs, Runs] = {}  # many readers get the same from an owner
    result: Messages = {}
    for reader, read in enumerate(remote_tokens(tiles, q_layout, k_layout, moves_queries)):
        found: dict[int, list[Run]] = {}
        for run in read:
            for owner, part in owners.split(*run):
                found.setdefault(owner, []).append(part)
        for owner, parts in found.items():
            runs = tuple(parts)
            result[owner, reader] = shared.setdefault(runs, runs)
    return result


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
    """Finds the ranks that hold a run of positions."""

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
