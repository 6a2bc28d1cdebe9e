"""The cost model: it follows the executor's order of work and transfers, with a clock per rank."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import NamedTuple

from dtensor_cp._layout import Layout
from dtensor_cp._planning.loads import Load, loads
from dtensor_cp._planning.profile import Profile
from dtensor_cp._planning.schedules import Schedule
from dtensor_cp._planning.teams import pooled, split_heads
from dtensor_cp._planning.traffic import messages
from dtensor_cp._runs import count
from dtensor_cp.masks._base import Tile

_BACKWARD = 2.5  # five matrix products, for the forward's two
_COPIES = 2  # of each byte of a message, on either side: packing or sorting, and the transport's

Sizes = Mapping[tuple[int, int], int]  # for each (sender, receiver)


class Shape(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    itemsize: int

    @property
    def wide_itemsize(self) -> int:
        return max(self.itemsize, 4)


@dataclass(frozen=True)
class Estimate:
    """What the cost model predicts for attention under one strategy.

    Attributes:
        seconds: Forward plus backward, on the slowest rank.
        forward_seconds: The forward's part of that.
        bytes_received: By each rank in forward. These are counted, not predicted.
        memory: The most bytes that a rank holds in messages at one time.
    """

    seconds: float
    forward_seconds: float
    bytes_received: tuple[int, ...]
    memory: int


def estimate(
    tiles: tuple[Tile, ...],
    q_layout: Layout,
    k_layout: Layout,
    shape: Shape,
    schedule: Schedule,
    profile: Profile,
) -> Estimate:
    size, moves_queries = schedule.team_size, schedule.moves_queries
    shares = split_heads(shape.heads, shape.kv_heads, size)
    member_shapes = [
        shape._replace(heads=count((own.query,)), kv_heads=count((own.kv,))) for own in shares
    ]
    busiest = max(member_shapes)
    calls = max(len(own.parts) for own in shares)
    layouts = pooled(q_layout, size), pooled(k_layout, size)
    tokens = _stage_tokens(tiles, *layouts, schedule)
    work = _stage_work(
        loads(tiles, *layouts, shape.batch, moves_queries), tokens, busiest, profile, calls
    )

    def transfers(each: int) -> list[_Transfer]:
        return [_Transfer.of(stage, each, size, profile) for stage in tokens]

    there, back, there_again, back_again = _token_bytes(busiest, moves_queries)
    forward = _finish(work, transfers(there), transfers(back) if back else [])
    fetches, returns = transfers(there_again), transfers(back_again)
    backward = _finish([[_BACKWARD * s for s in step] for step in work], fetches, returns)
    # A stage is at work and the next travels. Gradients are summed, sorted and sent.
    memory = 3 * max((t.largest for t in fetches), default=0)
    memory += 3 * max((t.largest for t in returns), default=0)

    received = [0] * q_layout.world_size
    for member, own in enumerate(member_shapes):
        there, back, *_ = _token_bytes(own, moves_queries)
        for (owner, reader), n in (item for stage in tokens for item in stage.items()):
            received[reader * size + member] += n * there
            received[owner * size + member] += n * back
    for swap in _swaps(q_layout, k_layout, member_shapes):
        transfer = _Transfer.of(swap, 1, 1, profile)
        seconds = transfer.seconds + max(transfer.copying)
        forward, backward = forward + seconds, backward + seconds
        memory = max(memory, 3 * transfer.largest)
        for (_, receiver), n in swap.items():
            received[receiver] += n
    return Estimate(forward + backward, forward, tuple(received), memory)


def forward_seconds(load: Load, shape: Shape, profile: Profile, parts: int = 1) -> float:
    """A kernel call also reads its tokens, and adds its results to running sums."""
    width = shape.head_dim + shape.value_dim
    touched = (shape.heads * load.rows + shape.kv_heads * load.keys / 2) * width
    return (
        2 * width * shape.heads * load.pairs / profile.attention_flops
        + touched * shape.wide_itemsize / profile.memory_bandwidth
        + parts * load.calls * profile.call_time
    )


def _token_bytes(shape: Shape, moves_queries: bool) -> tuple[int, int, int, int]:
    """What travels for a token in forward, there and back, and then the same in backward."""
    batch, heads, kv_heads, key, value, itemsize = shape
    if moves_queries:
        wide = batch * heads * shape.wide_itemsize
        q = batch * heads * key * itemsize
        return q, wide * (value + 1), wide * (key + 2 * value + 1), wide * key
    kv = batch * kv_heads * (key + value)
    return kv * itemsize, 0, kv * itemsize, kv * shape.wide_itemsize


def _stage_tokens(
    tiles: tuple[Tile, ...], q_layout: Layout, k_layout: Layout, schedule: Schedule
) -> list[Sizes]:
    teams = q_layout.world_size
    stage_of = {distance: i for i, each in enumerate(schedule.stages(teams)) for distance in each}
    stages: dict[int, dict[tuple[int, int], int]] = {}
    for (owner, reader), runs in messages(tiles, q_layout, k_layout, schedule).items():
        stages.setdefault(stage_of[(reader - owner) % teams], {})[owner, reader] = count(runs)
    return [stages[i] for i in sorted(stages)]


def _stage_work(
    loads: Sequence[tuple[Load, Load]],
    tokens: Sequence[Sizes],
    shape: Shape,
    profile: Profile,
    parts: int,
) -> list[list[float]]:
    """Forward seconds for each rank: on its own tokens, then in each stage.

    The remote work is shared out by the tokens received, and each stage needs a call of its own.
    """
    received: list[Counter[int]] = [Counter() for _ in loads]
    for i, stage in enumerate(tokens):
        for (_, reader), n in stage.items():
            received[reader][i] += n
    work = [[forward_seconds(local, shape, profile, parts) for local, _ in loads]]
    work += [[0.0] * len(loads) for _ in tokens]
    for rank, ((_, remote), own) in enumerate(zip(loads, received, strict=True)):
        if remote.calls:
            calls = remote.calls + len(own) - 1
            split = remote._replace(rows=remote.rows * calls // remote.calls, calls=calls)
            each = forward_seconds(split, shape, profile, parts) / own.total()
            for i, n in own.items():
                work[1 + i][rank] = n * each
    return work


def _swaps(q_layout: Layout, k_layout: Layout, shapes: Sequence[Shape]) -> list[Sizes]:
    """The bytes of the two swaps inside teams: q, k and v for heads, and the output back."""
    size, inputs, outputs = len(shapes), {}, {}
    for first in range(0, q_layout.world_size if size > 1 else 0, size):
        for owner, taker in permutations(range(first, first + size), 2):
            batch, heads, kv_heads, key, value, itemsize = shapes[taker - first]
            rows, keys = heads * q_layout.sizes[owner], kv_heads * k_layout.sizes[owner]
            inputs[owner, taker] = batch * itemsize * (rows * key + keys * (key + value))
            outputs[taker, owner] = batch * itemsize * rows * value
    return [inputs, outputs] if inputs else []


class _Transfer(NamedTuple):
    seconds: float  # on the wire
    copying: Sequence[float]  # each rank's own time, which nothing hides
    largest: int  # of the ranks' send and receive buffers

    @classmethod
    def of(cls, sizes: Sizes, each: int, stride: int, profile: Profile) -> "_Transfer":
        """``sizes`` count in units of ``each`` bytes, between ranks that lie ``stride`` apart."""
        ranks = 1 + max(max(pair) for pair in sizes)
        near, far = ([[0] * ranks for _ in range(3)] for _ in range(2))
        for (sender, receiver), n in sizes.items():
            nodes = (rank * stride // profile.ranks_per_node for rank in (sender, receiver))
            sent, received, both_ways = near if len(set(nodes)) == 1 else far
            sent[sender] += n * each
            received[receiver] += n * each
            if not profile.full_duplex:
                both_ways[sender] += min(n, sizes.get((receiver, sender), 0)) * each
        most_near, most_far = (
            max(max(sent, received) + turns for sent, received, turns in zip(*link, strict=True))
            for link in (near, far)
        )
        seconds = profile.latency + most_near / profile.bandwidth
        if most_far:
            seconds = max(seconds, profile.cross_latency + most_far / profile.cross_bandwidth)
        buffers = [(near[0][r] + far[0][r], near[1][r] + far[1][r]) for r in range(ranks)]
        copying = [profile.call_time + _COPIES * sum(n) / profile.memory_bandwidth for n in buffers]
        return cls(seconds, copying, max(map(max, buffers)))


def _finish(
    work: Sequence[Sequence[float]], fetches: Sequence[_Transfer], returns: Sequence[_Transfer]
) -> float:
    """When the last rank is done. A transfer starts when all have posted it, on a free link."""
    clocks, link = [0.0] * len(work[0]), 0.0

    def spend(seconds: Sequence[float], share: float = 1) -> None:
        for rank, more in enumerate(seconds):
            clocks[rank] += share * more

    def post(transfer: _Transfer) -> float:
        nonlocal link
        link = max(link, *clocks) + transfer.seconds
        spend(transfer.copying)
        return link

    def wait(until: float) -> None:
        clocks[:] = [max(clock, until) for clock in clocks]

    fetched, returned = post(fetches[0]) if fetches else 0.0, 0.0
    spend(work[0], 0.5 if returns else 1)
    for i, stage in enumerate(work[1:]):
        wait(fetched)
        if i + 1 < len(fetches):
            fetched = post(fetches[i + 1])
        spend(stage)
        if returns:
            wait(returned)
            returned = post(returns[i])
    spend(work[0], 0.5 if returns else 0)
    return max(returned, *clocks)
