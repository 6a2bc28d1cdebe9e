"""Which ranks of a group share a machine."""

import math
import socket
import weakref
from collections.abc import Hashable
from functools import lru_cache
from itertools import groupby

import torch
import torch.distributed as dist

from dtensor_cp import _compat
from dtensor_cp._collectives import Ranks, gather_integers
from dtensor_cp._random import derive_seed

Peers = tuple[list[int], list[int]]
_known: weakref.WeakKeyDictionary[dist.ProcessGroup, tuple[int, ...]] = weakref.WeakKeyDictionary()


def ranks_per_node(ranks: Ranks, device: torch.device) -> int:
    return neighbours_per_host(_hosts(ranks, device))


@lru_cache(maxsize=16)
def neighbours_per_host(hosts: tuple[Hashable, ...]) -> int:
    """The largest number such that each block of so many neighbouring ranks lies on one machine."""
    return math.gcd(*(len(list(block)) for _, block in groupby(hosts)))


def peers_of(ranks: Ranks, device: torch.device) -> Peers:
    """The ranks on this one's node, and those that have its place on each node. Both ascend."""
    # Fewer than four cannot be several nodes of several ranks.
    return _peers(_hosts(ranks, device) if ranks.size >= 4 else (0,) * ranks.size, ranks.rank)


@lru_cache(maxsize=64)
def _peers(hosts: tuple[int, ...], rank: int) -> Peers:
    as_one_node = list(range(len(hosts))), [rank]
    members: dict[int, list[int]] = {}
    for peer, host in enumerate(hosts):
        members.setdefault(host, []).append(peer)
    if len({len(node) for node in members.values()}) > 1:
        return as_one_node
    # Every rank must merge the nodes in one order, to end with the same bits.
    columns = [list(column) for column in zip(*members.values(), strict=True)]
    if any(column != sorted(column) for column in columns):
        return as_one_node
    own = members[hosts[rank]]
    return own, columns[own.index(rank)]


def _hosts(ranks: Ranks, device: torch.device) -> tuple[int, ...]:
    """The first call for a group is a collective.

    Launchers' variables would not do: they may differ between nodes, or be missing.
    """
    if ranks.group not in _known:
        _known[ranks.group] = _ask(ranks, device)
    return _known[ranks.group]


@_compat.bookkeeping
def _ask(ranks: Ranks, device: torch.device) -> tuple[int, ...]:
    answers = gather_integers([derive_seed(socket.gethostname())], ranks, device)
    return tuple(host for (host,) in answers)
