"""Which ranks of a group share a machine."""

import math
import socket
import weakref
from collections.abc import Iterable
from itertools import groupby

import torch
import torch.distributed as dist

from dtensor_cp import _compat
from dtensor_cp._core.collectives import Ranks, gather_integers
from dtensor_cp._core.seeds import derive_seed

_known: weakref.WeakKeyDictionary[dist.ProcessGroup, int] = weakref.WeakKeyDictionary()


def ranks_per_node(ranks: Ranks, device: torch.device) -> int:
    """The largest number such that each block of so many neighbouring ranks lies on one machine.

    The first call for a group is a collective. Launchers' variables would not do: they may differ
    between nodes, and say nothing of a group whose ranks are not neighbours.
    """
    if ranks.group not in _known:
        host = derive_seed(socket.gethostname())
        hosts = _compat.outside_modes(gather_integers)([host], ranks, device)
        _known[ranks.group] = neighbours_per_host(hosts)
    return _known[ranks.group]


def assume_ranks_per_node(group: dist.ProcessGroup, size: int) -> None:
    """For a fake group, which has no hosts to ask."""
    _known[group] = size


def neighbours_per_host(hosts: Iterable[object]) -> int:
    """`ranks_per_node`, given the host of each rank."""
    return math.gcd(*(len(list(block)) for _, block in groupby(hosts)))
