"""Which ranks of a group share a node.

Unlike attention, decoding asks the launcher: on one node, even its first step is one collective.
"""

import os
import weakref

import torch
import torch.distributed as dist

from dtensor_cp._core.collectives import Ranks, gather_integers

Peers = tuple[list[int], list[int]]
_known: weakref.WeakKeyDictionary[dist.ProcessGroup, Peers] = weakref.WeakKeyDictionary()


def peers_of(ranks: Ranks, device: torch.device) -> Peers:
    """The ranks on this one's node, and those that have its place on each node. Both ascend."""
    if ranks.group not in _known:
        _known[ranks.group] = _find(ranks, device)
    return _known[ranks.group]


def _find(ranks: Ranks, device: torch.device) -> Peers:
    as_one_node = list(range(ranks.size)), [ranks.rank]
    in_node = int(os.environ.get("LOCAL_WORLD_SIZE", 0))
    if ranks.size < 4 or not 0 < in_node < dist.get_world_size():
        return as_one_node
    # Nodes may differ in size, so no rank can work the others' nodes out by itself.
    own = int(os.environ.get("GROUP_RANK", dist.get_rank() // in_node))
    members: dict[int, list[int]] = {}
    for rank, (node,) in enumerate(gather_integers([own], ranks, device)):
        members.setdefault(node, []).append(rank)
    if len({len(node) for node in members.values()}) > 1:
        return as_one_node
    place = members[own].index(ranks.rank)
    across = [node[place] for node in members.values()]
    # Every rank must merge the nodes in one order, to end with the same bits.
    columns = zip(*members.values(), strict=True)
    is_ordered = all(list(column) == sorted(column) for column in columns)
    return (members[own], across) if is_ordered else as_one_node
