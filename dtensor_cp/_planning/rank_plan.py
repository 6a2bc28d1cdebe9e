"""One rank's part in an attention call. Ranks derive matching plans without talking."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import chain

from dtensor_cp._layout import Layout
from dtensor_cp._planning.clipping import clip, halve, keys_read
from dtensor_cp._planning.schedules import Schedule
from dtensor_cp._runs import Ascending, Runs, count, joined, union
from dtensor_cp.masks._base import Tile


@dataclass(frozen=True)
class Stage:
    """One exchange of K/V among all ranks, and this rank's work on what it receives."""

    send: tuple[Runs, ...]  # for each rank, the local offsets that it is sent
    receive: tuple[int, ...]  # for each rank, how many keys come from it
    keys: Ascending  # the positions of the received keys, once sorted
    arrival: Runs  # where each received key goes in the sorted order
    tiles: tuple[Tile, ...]


@dataclass(frozen=True)
class RankPlan:
    rows: Ascending
    keys: Ascending
    # The work on local keys. In backward, one part hides the first fetch and one the last return.
    early_tiles: tuple[Tile, ...]
    late_tiles: tuple[Tile, ...]
    stages: tuple[Stage, ...]


@lru_cache(maxsize=64)
def plan_rank(
    tiles: tuple[Tile, ...], q_layout: Layout, k_layout: Layout | int, rank: int, schedule: Schedule
) -> RankPlan:
    """Layouts are ascending. An int for ``k_layout`` is the number of keys that every rank has."""
    rows = Ascending(q_layout.runs[rank])
    if isinstance(k_layout, int):
        keys = Ascending(joined([(0, k_layout)]))
        return RankPlan(rows, keys, clip(tiles, rows, keys), (), ())

    world_size = q_layout.world_size
    owned = [Ascending(runs) for runs in k_layout.runs]
    read = [keys_read(tiles, Ascending(runs)) for runs in q_layout.runs]

    def message(owner: int, reader: int, distances: range) -> Runs:
        if (reader - owner) % world_size not in distances:
            return ()
        return tuple(chain.from_iterable(owned[owner].within(*run) for run in read[reader]))

    stages = []
    ranks = range(world_size)
    for distances in schedule.stages(world_size):
        if not any(message(owner, reader, distances) for owner in ranks for reader in ranks):
            continue
        incoming = [message(owner, rank, distances) for owner in ranks]
        keys = Ascending(union(chain.from_iterable(incoming)))
        stages.append(
            Stage(
                send=tuple(owned[rank].offsets(message(rank, to, distances)) for to in ranks),
                receive=tuple(map(count, incoming)),
                keys=keys,
                arrival=keys.offsets(tuple(chain.from_iterable(incoming))),
                tiles=clip(tiles, rows, keys),
            )
        )
    local = clip(tiles, rows, owned[rank])
    early, late = halve(local) if stages else (local, ())
    return RankPlan(rows, owned[rank], early, late, tuple(stages))
