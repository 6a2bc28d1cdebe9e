"""One rank's part in an attention call. Ranks derive matching plans without talking."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain

from dtensor_cp._core.layout import Layout
from dtensor_cp._core.runs import Ascending, Runs, count, joined, union
from dtensor_cp._planning.clipping import clip, halve
from dtensor_cp._planning.schedules import Schedule
from dtensor_cp._planning.traffic import messages
from dtensor_cp._planning.ulysses import pooled
from dtensor_cp.masks._base import Tile


@dataclass(frozen=True)
class Stage:
    """One exchange of tokens among all ranks, and this rank's work on what it receives."""

    send: tuple[Runs, ...]  # for each rank, the local offsets that it is sent
    receive: tuple[int, ...]  # for each rank, how many tokens come from it
    positions: Ascending  # of the received tokens, once sorted
    arrival: Runs  # where each received token goes in the sorted order
    tiles: tuple[Tile, ...]
    in_pairs: bool  # whether each rank of the group has at most one sender, and one receiver

    @cached_property
    def sent_offsets(self) -> Runs:
        """In the order of the message."""
        return tuple(chain.from_iterable(self.send))

    @cached_property
    def sent_counts(self) -> tuple[int, ...]:
        return tuple(map(count, self.send))


@dataclass(frozen=True, eq=False)
class RankPlan:
    """A rank's tiles and exchanges. With Ulysses, its own rows and keys are those of its group."""

    rows: Ascending
    keys: Ascending
    # The work on own tokens. In backward, one part hides the first fetch and one the last return.
    early_tiles: tuple[Tile, ...]
    late_tiles: tuple[Tile, ...]
    stages: tuple[Stage, ...]
    moves_queries: bool = False


@lru_cache(maxsize=64)
def plan_rank(
    tiles: tuple[Tile, ...], q_layout: Layout, k_layout: Layout | int, rank: int, schedule: Schedule
) -> RankPlan:
    """One rank's plan, for ascending layouts. An int ``k_layout`` counts replicated keys."""
    if isinstance(k_layout, int):
        rows, keys = Ascending(q_layout.runs[rank]), Ascending(joined([(0, k_layout)]))
        return RankPlan(rows, keys, clip(tiles, rows, keys), (), ())

    # A rank exchanges with the members of the other Ulysses groups that have its heads.
    group, member = divmod(rank, schedule.ulysses_size)
    places = (divmod(peer, schedule.ulysses_size) for peer in range(q_layout.world_size))
    peers = [other if place == member else None for other, place in places]
    q_layout, k_layout = (pooled(layout, schedule.ulysses_size) for layout in (q_layout, k_layout))
    groups = q_layout.world_size
    rows, keys = Ascending(q_layout.runs[group]), Ascending(k_layout.runs[group])
    sent = messages(tiles, q_layout, k_layout, schedule)
    travelled = {(reader - owner) % groups for owner, reader in sent}
    if not schedule.moves_queries:
        tiles = tuple(t for t in tiles if rows.below(t.rows[0]) < rows.below(t.rows[1]))

    def message(owner: int | None, reader: int | None, distances: range) -> Runs:
        if owner is None or reader is None or (reader - owner) % groups not in distances:
            return ()
        return sent.get((owner, reader), ())

    stages = []
    own = rows if schedule.moves_queries else keys
    for distances in schedule.stages(groups):
        if travelled.isdisjoint(distances):
            continue
        incoming = [message(owner, group, distances) for owner in peers]
        received = Ascending(union(chain.from_iterable(incoming)))
        sides = (received, keys) if schedule.moves_queries else (rows, received)
        stages.append(
            Stage(
                send=tuple(own.offsets(message(group, reader, distances)) for reader in peers),
                receive=tuple(map(count, incoming)),
                positions=received,
                arrival=received.offsets(tuple(chain.from_iterable(incoming))),
                tiles=clip(tiles, *sides),
                in_pairs=len(travelled.intersection(distances)) == 1,
            )
        )
    local = clip(tiles, rows, keys)
    early, late = halve(local) if stages else (local, ())
    return RankPlan(rows, keys, early, late, tuple(stages), schedule.moves_queries)
