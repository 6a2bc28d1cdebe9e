"""How long a collective takes. Calibration fits a profile to these same formulas."""

from typing import NamedTuple

from dtensor_cp._planning.outline import Sizes
from dtensor_cp._planning.profile import Profile


class Traffic(NamedTuple):
    """Of one all-to-all, in the units of its sizes. It is the same with every message reversed."""

    near: int  # the most that passes over one rank's link inside its node
    far: int  # and over its link to other nodes
    handled: list[int]  # what each rank sends and receives
    largest: int  # of the ranks' send and receive buffers

    @classmethod
    def of(cls, sizes: Sizes, profile: Profile, stride: int = 1) -> "Traffic":
        """The ranks of ``sizes`` lie ``stride`` apart."""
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
        """On the wire, with sizes in units of so many bytes."""
        return wire_seconds(self.near * unit, self.far * unit, profile)


def wire_seconds(near: float, far: float, profile: Profile) -> float:
    inside = profile.latency + max(near - profile.burst, 0) / profile.bandwidth
    across = profile.cross_latency + max(far - profile.cross_burst, 0) / profile.cross_bandwidth
    return max(inside, across) if far else inside


def all_reduce_seconds(size: int, ranks: int, profile: Profile) -> float:
    """A ring inside each node, and one across the nodes for each rank's share."""
    if ranks == 1:
        return 0.0
    node = min(ranks, profile.ranks_per_node)
    nodes = -(-ranks // node)
    near, far = size * (node - 1) / node, size / node * (nodes - 1) / nodes
    return 2 * wire_seconds(near, far, profile)
