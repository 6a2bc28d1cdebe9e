"""Predicts an attention call's time and memory, by simulating each rank's work and transfers."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from dtensor_cp._core.layout import Layout
from dtensor_cp._planning.outline import (
    Act,
    Load,
    Outline,
    Shape,
    Sizes,
    events,
    least_load,
    member_shapes,
    swaps_of,
)
from dtensor_cp._planning.profile import Profile
from dtensor_cp._planning.schedules import Schedule
from dtensor_cp.masks._base import Tile

BACKWARD = 2.5  # five matrix products, for the forward's two
_COPIES = 2  # of each byte of a message, on either side: into its buffer, and out of it


class Traffic(NamedTuple):
    """What one all-to-all puts on the links, in its sizes' units. Its transpose has the same."""

    near: int  # the most that passes over one rank's link inside its node
    far: int  # and over its link to other nodes
    handled: list[int]  # what each rank sends and receives
    largest: int  # of the ranks' send and receive buffers

    @classmethod
    def of(cls, sizes: Sizes, profile: Profile, stride: int = 1) -> "Traffic":
        """The traffic for sizes by (sender, receiver), whose ranks lie ``stride`` apart."""
        ranks, takes_turns = 1 + max(map(max, sizes)), not profile.full_duplex
        nodes = [rank * stride // profile.ranks_per_node for rank in range(ranks)]
        near, far = ([[0] * ranks for _ in range(3)] for _ in range(2))
        for (sender, receiver), n in sizes.items():
            sent, received, both_ways = near if nodes[sender] == nodes[receiver] else far
            sent[sender] += n
            received[receiver] += n
            if takes_turns:
                both_ways[sender] += min(n, sizes.get((receiver, sender), 0))
        most_near, most_far = (
            max(max(sent, received) + turns for sent, received, turns in zip(*link, strict=True))
            for link in (near, far)
        )
        buffers = [(near[0][r] + far[0][r], near[1][r] + far[1][r]) for r in range(ranks)]
        return cls(most_near, most_far, list(map(sum, buffers)), max(map(max, buffers)))

    def seconds(self, profile: Profile, unit: int = 1) -> float:
        """The time on the wire, with sizes in units of so many bytes."""
        return wire_seconds(self.near * unit, self.far * unit, profile)


def wire_seconds(near: float, far: float, profile: Profile) -> float:
    inside = profile.latency + max(near - profile.burst, 0) / profile.bandwidth
    across = profile.cross_latency + max(far - profile.cross_burst, 0) / profile.cross_bandwidth
    return max(inside, across) if far else inside


def all_reduce_seconds(size: int, ranks: int, profile: Profile) -> float:
    """The time of a ring inside each node, and of one across nodes for each rank's share."""
    if ranks == 1:
        return 0.0
    node = min(ranks, profile.ranks_per_node)
    nodes = -(-ranks // node)
    near, far = size * (node - 1) / node, size / node * (nodes - 1) / nodes
    return 2 * wire_seconds(near, far, profile)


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


@lru_cache(maxsize=64)
def estimate(
    tiles: tuple[Tile, ...],
    q_layout: Layout,
    k_layout: Layout,
    shape: Shape,
    schedule: Schedule,
    profile: Profile,
) -> Estimate:
    outline = Outline(tiles, q_layout, k_layout, shape, schedule)
    busiest = max(outline.members)
    work = stage_work(outline, busiest, profile)
    stages = [Traffic.of(stage, profile, outline.ulysses_size) for stage in outline.stages]
    swaps = [Traffic.of(swap, profile) for swap in outline.swaps]
    fixed = _fixed_seconds(swaps, profile)
    forward, backward = (
        fixed + _finish(work, scale, stages, outline.token_bytes(busiest, is_backward), profile)
        for is_backward, scale in ((False, 1), (True, BACKWARD))
    )
    # A stage is at work and the next travels. Gradients are summed, sorted and sent.
    tokens = max((stage.largest for stage in stages), default=0)
    held = [tokens * sum(outline.token_bytes(busiest, True)), *(swap.largest for swap in swaps)]
    received = _bytes_received(outline, q_layout.world_size)
    return Estimate(forward + backward, forward, received, 3 * max(held))


def least_seconds(
    tiles: tuple[Tile, ...],
    q_layout: Layout,
    k_layout: Layout,
    shape: Shape,
    schedule: Schedule,
    profile: Profile,
) -> float:
    """A lower bound of `estimate` that clips no tile: the swaps, and an even share of the work."""
    members = member_shapes(shape, schedule.ulysses_size)
    groups = q_layout.world_size // schedule.ulysses_size
    work = forward_seconds(least_load(tiles, shape.batch), max(members), profile) / groups
    swaps = (Traffic.of(swap, profile) for swap in swaps_of(q_layout, k_layout, members))
    return 2 * _fixed_seconds(swaps, profile) + (1 + BACKWARD) * work


def forward_seconds(load: Load, shape: Shape, profile: Profile, parts: int = 1) -> float:
    """The kernel's time for a load, with reading its tokens and adding to the running sums."""
    width = shape.head_dim + shape.value_dim
    touched = (shape.heads * load.rows + shape.kv_heads * load.keys / 2) * width
    calls = min(load.tiles, 1)  # a kernel takes all tiles of a stage at once
    return (
        shape.heads * load.pairs * (2 * width / profile.attention_flops + profile.score_time)
        + touched * shape.acc_itemsize / profile.memory_bandwidth
        + parts * calls * profile.call_time
    )


def stage_work(outline: Outline, member: Shape, profile: Profile) -> list[list[float]]:
    """A member's forward seconds for each stage and Ulysses group. `EARLY` and `LATE` index it too.

    The remote work is shared out by the tokens received, and each stage needs a call of its own.
    """
    loads, parts = outline.loads, outline.calls_a_tile
    received: list[Counter[int]] = [Counter() for _ in loads]
    for i, stage in enumerate(outline.stages):
        for (_, reader), n in stage.items():
            received[reader][i] += n
    work = [[0.0] * len(loads) for _ in outline.stages]
    work += [[forward_seconds(own[i], member, profile, parts) for own in loads] for i in (0, 1)]
    for group, ((*_, remote), own) in enumerate(zip(loads, received, strict=True)):
        if remote.tiles:
            tiles = remote.tiles + len(own) - 1
            split = remote._replace(rows=remote.rows * tiles // remote.tiles, tiles=tiles)
            each = forward_seconds(split, member, profile, parts) / own.total()
            for i, n in own.items():
                work[i][group] = n * each
    return work


def _bytes_received(outline: Outline, world_size: int) -> tuple[int, ...]:
    size, received = outline.ulysses_size, [0] * world_size
    read, owned = [0] * (world_size // size), [0] * (world_size // size)
    for stage in outline.stages:
        for (owner, reader), n in stage.items():
            read[reader] += n
            owned[owner] += n
    for i, member in enumerate(outline.members):
        there, back = outline.token_bytes(member, False)
        received[i::size] = [r * there + o * back for r, o in zip(read, owned, strict=True)]
    for swap in outline.swaps:
        for (_, receiver), n in swap.items():
            received[receiver] += n
    return tuple(received)


def _copying(size: int, profile: Profile) -> float:
    """A rank's own time for a message, which nothing hides."""
    return profile.call_time + profile.message_time + _COPIES * size / profile.memory_bandwidth


def _fixed_seconds(swaps: Iterable[Traffic], profile: Profile) -> float:
    each = (swap.seconds(profile) + _copying(max(swap.handled), profile) for swap in swaps)
    return profile.setup_time + sum(each)


def _finish(
    work: Sequence[Sequence[float]],
    scale: float,
    stages: Sequence[Traffic],
    token_bytes: tuple[int, int],
    profile: Profile,
) -> float:
    """The slowest rank's time for one pass. A transfer needs all ranks to post, and a free link."""
    clocks, link = [0.0] * len(work[0]), 0.0
    arrivals: dict[tuple[int, bool], float] = {}
    for act, stage, returning in events(len(stages), token_bytes[1] > 0):
        if act is Act.WORK:
            for rank, seconds in enumerate(work[stage]):
                clocks[rank] += scale * seconds
        elif act is Act.WAIT:
            clocks = [max(clock, arrivals[stage, returning]) for clock in clocks]
        else:
            traffic, each = stages[stage], token_bytes[returning]
            link = arrivals[stage, returning] = max(link, *clocks) + traffic.seconds(profile, each)
            for rank, tokens in enumerate(traffic.handled):
                size = tokens * each
                clocks[rank] += _copying(size, profile) + size * profile.transport_time
    return max(clocks)
