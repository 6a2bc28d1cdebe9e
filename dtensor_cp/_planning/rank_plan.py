"""One rank's part in an attention call. Ranks derive matching plans without talking."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import chain

from dtensor_cp._layout import Layout
from dtensor_cp._planning.clipping import clip, halve
from dtensor_cp._planning.schedules import Schedule
from dtensor_cp._planning.traffic import messages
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
    owned = Ascending(k_layout.runs[rank])
    sent = messages(tiles, q_layout, k_layout)
    travelled = {(reader - owner) % world_size for owner, reader in sent}
    tiles = tuple(tile for tile in tiles if rows.below(tile.rows[0]) < rows.below(tile.rows[1]))

    def message(owner: int, reader: int, distances: range) -> Runs:
        return sent.get((owner, reader), ()) if (reader - owner) % world_size in distances else ()

    stages = []
    ranks = range(world_size)
    for distances in schedule.stages(world_size):
        if travelled.isdisjoint(distances):
            continue
        incoming = [message(owner, rank, distances) for owner in ranks]
        keys = Ascending(union(chain.from_iterable(incoming)))
        stages.append(
            Stage(
                send=tuple(owned.offsets(message(rank, to, distances)) for to in ranks),
                receive=tuple(map(count, incoming)),
                keys=keys,
                arrival=keys.offsets(tuple(chain.from_iterable(incoming))),
                tiles=clip(tiles, rows, keys),
            )
        )
    local = clip(tiles, rows, owned)
    early, late = halve(local) if stages else (local, ())
    return RankPlan(rows, owned, early, late, tuple(stages))
