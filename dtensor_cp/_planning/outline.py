"""Counts each rank's work and messages in an attention call, without running it.

The cost model turns the counts into times, and ``dtensor-cp trace`` into a workload's rows.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from enum import Enum, auto
from functools import cache, lru_cache
from itertools import permutations
from typing import NamedTuple

from dtensor_cp._core.layout import Layout
from dtensor_cp._core.runs import Ascending, count
from dtensor_cp._planning.clipping import clip, halve
from dtensor_cp._planning.schedules import Schedule
from dtensor_cp._planning.traffic import Owners, keys_seen, messages, remote_tokens
from dtensor_cp._planning.ulysses import pooled, split_heads
from dtensor_cp.masks._base import Kind, Tile

_DIAGONAL = 64  # kernels compute whole blocks of about this side on the diagonal
_PARTIAL_COST = 1.5  # building and reading the mask included
Sizes = Mapping[tuple[int, int], int]  # for each (sender, receiver)
EARLY, LATE = -2, -1  # the two parts of the work on a rank's own tokens


class Load(NamedTuple):
    """The size of some kernel work, for one head and summed over batch rows."""

    pairs: float
    rows: int
    keys: int
    tiles: int


def load_of(tiles: tuple[Tile, ...], batch: int) -> Load:
    """The load of tiles that are clipped to a rank."""
    pairs, rows, keys = 0.0, 0, 0
    for tile in tiles:
        height, width = (stop - start for start, stop in (tile.rows, tile.keys))
        times = batch if tile.batch is None else 1
        if tile.kind is Kind.CAUSAL:
            pairs += times * height * (width + min(width, _DIAGONAL)) / 2
        else:
            pairs += times * height * width * (_PARTIAL_COST if tile.kind is Kind.PARTIAL else 1)
        rows, keys = rows + times * height, keys + times * width
    return Load(pairs, rows, keys, len(tiles))


@lru_cache(maxsize=16)
def least_load(tiles: tuple[Tile, ...], batch: int) -> Load:
    """A lower bound of the ranks' loads together, however these global tiles are clipped."""
    pairs, rows, keys = 0.0, 0, 0
    for tile in tiles:
        (top, bottom), (left, right) = tile.rows, keys_seen(tile, tile.rows[1])
        share = _PARTIAL_COST if tile.kind is Kind.PARTIAL else 1
        if tile.kind is Kind.CAUSAL:
            top, share = max(top, left - tile.diagonal), 0.5
        if top < bottom and left < right:
            times = batch if tile.batch is None else 1
            pairs += times * share * (bottom - top) * (right - left)
            rows, keys = rows + times * (bottom - top), keys + times * (right - left)
    return Load(pairs, rows, keys, 0)


@lru_cache(maxsize=16)
def loads(
    tiles: tuple[Tile, ...], q_layout: Layout, k_layout: Layout, batch: int, moves_queries: bool
) -> list[tuple[Load, ...]]:
    """Each rank's early, late and remote load, as if all of its messages came in one stage."""
    owners = Owners(k_layout if moves_queries else q_layout)
    touched: list[list[Tile]] = [[] for _ in q_layout.runs]
    for tile in tiles:
        for rank in {rank for rank, _ in owners.split(*tile.keys if moves_queries else tile.rows)}:
            touched[rank].append(tile)
    incoming = remote_tokens(tiles, q_layout, k_layout, moves_queries)
    is_sent = any(incoming)

    result = []
    for rank, own in enumerate(touched):
        rows, keys = Ascending(q_layout.runs[rank]), Ascending(k_layout.runs[rank])
        received = Ascending(incoming[rank])
        remote = clip(own, received, keys) if moves_queries else clip(own, rows, received)
        local = clip(own, rows, keys)
        parts = *(halve(local) if is_sent else (local, ())), remote
        result.append(tuple(load_of(part, batch) for part in parts))
    return result


class Shape(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    itemsize: int

    @property
    def acc_itemsize(self) -> int:
        return max(self.itemsize, 4)


class Outline:
    """The stages, loads and swaps of a call. Stages and loads are by Ulysses group, not by rank."""

    def __init__(
        self,
        tiles: tuple[Tile, ...],
        q_layout: Layout,
        k_layout: Layout,
        shape: Shape,
        schedule: Schedule,
    ) -> None:
        self.ulysses_size, self._moves_queries = schedule.ulysses_size, schedule.moves_queries
        shares = split_heads(shape.heads, shape.kv_heads, self.ulysses_size)
        self.members = member_shapes(shape, self.ulysses_size)
        self.calls_a_tile = max(len(own.parts) for own in shares)
        groups = pooled(q_layout, self.ulysses_size), pooled(k_layout, self.ulysses_size)
        self.stages = _stage_tokens(tiles, *groups, schedule)
        self.loads = loads(tiles, *groups, shape.batch, schedule.moves_queries)
        self.swaps = swaps_of(q_layout, k_layout, self.members)

    def token_bytes(self, member: Shape, backward: bool) -> tuple[int, int]:
        """The bytes that travel for a token: to its reader, and back."""
        batch, heads, kv_heads, key, value, itemsize = member
        if self._moves_queries:
            acc = batch * heads * member.acc_itemsize
            if backward:
                return acc * (key + 2 * value + 1), acc * key
            return batch * heads * key * itemsize, acc * (value + 1)
        kv = batch * kv_heads * (key + value)
        return kv * itemsize, kv * member.acc_itemsize if backward else 0

    def rank_bytes(self, stage: int, backward: bool, returning: bool) -> Sizes:
        """The bytes of a stage's all-to-all, for each pair of ranks."""
        size, sizes = self.ulysses_size, {}
        for i, member in enumerate(self.members):
            each = self.token_bytes(member, backward)[returning]
            for (owner, reader), n in self.stages[stage].items():
                sizes[owner * size + i, reader * size + i] = n * each
        return transposed(sizes) if returning else sizes


class Act(Enum):
    WORK = auto()
    START = auto()
    WAIT = auto()


class Event(NamedTuple):
    act: Act
    stage: int  # or EARLY or LATE
    returning: bool = False


def events(stages: int, returns: bool) -> Iterator[Event]:
    """The executor's order in one pass. ``returns`` says whether results travel back."""
    returns = returns and stages > 0
    if stages:
        yield Event(Act.START, 0)
    yield Event(Act.WORK, EARLY)
    if not returns:
        yield Event(Act.WORK, LATE)
    for i in range(stages):
        yield Event(Act.WAIT, i)
        if i + 1 < stages:
            yield Event(Act.START, i + 1)
        yield Event(Act.WORK, i)
        if returns and i:
            yield Event(Act.WAIT, i - 1, returning=True)
        if returns:
            yield Event(Act.START, i, returning=True)
    if returns:
        yield Event(Act.WORK, LATE)
        yield Event(Act.WAIT, stages - 1, returning=True)


def member_shapes(shape: Shape, ulysses_size: int) -> list[Shape]:
    shares = split_heads(shape.heads, shape.kv_heads, ulysses_size)
    return [shape._replace(heads=count((own.query,)), kv_heads=count((own.kv,))) for own in shares]


def transposed(sizes: Sizes) -> Sizes:
    return {(receiver, sender): n for (sender, receiver), n in sizes.items()}


def _stage_tokens(
    tiles: tuple[Tile, ...], q_layout: Layout, k_layout: Layout, schedule: Schedule
) -> list[Sizes]:
    groups = q_layout.world_size
    stage_of = {distance: i for i, each in enumerate(schedule.stages(groups)) for distance in each}
    stages: dict[int, dict[tuple[int, int], int]] = defaultdict(dict)
    counted = cache(count)  # many readers get the same from an owner
    for pair, runs in messages(tiles, q_layout, k_layout, schedule).items():
        stages[stage_of[(pair[1] - pair[0]) % groups]][pair] = counted(runs)
    return [stages[i] for i in sorted(stages)]


def swaps_of(q_layout: Layout, k_layout: Layout, shapes: list[Shape]) -> list[Sizes]:
    """The bytes of the two swaps in Ulysses groups: q, k and v for heads, and the output back."""
    size, inputs, outputs = len(shapes), {}, {}
    for first in range(0, q_layout.world_size if size > 1 else 0, size):
        for owner, taker in permutations(range(first, first + size), 2):
            batch, heads, kv_heads, key, value, itemsize = shapes[taker - first]
            rows, keys = heads * q_layout.sizes[owner], kv_heads * k_layout.sizes[owner]
            inputs[owner, taker] = batch * itemsize * (rows * key + keys * (key + value))
            outputs[taker, owner] = batch * itemsize * rows * value
    return [inputs, outputs] if inputs else []
