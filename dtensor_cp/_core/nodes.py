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
        _known[ranks.group] = _ask(ranks, device)
    return _known[ranks.group]


@_compat.outside_modes
def _ask(ranks: Ranks, device: torch.device) -> int:
    return neighbours_per_host(gather_integers([derive_seed(socket.gethostname())], ranks, device))


def neighbours_per_host(hosts: Iterable[object]) -> int:
    return math.gcd(*(len(list(block)) for _, block in groupby(hosts)))
