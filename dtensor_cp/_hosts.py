"""Small messages between the hosts of a group of GPUs, through the group's store.

A collective would queue behind the device's work, and reading its result would wait for all that.
"""

import json
import secrets
import weakref
from collections.abc import Iterator
from itertools import count

import torch
import torch.distributed as dist

from dtensor_cp._compat.groups import store_of

_rounds: weakref.WeakKeyDictionary[dist.ProcessGroup, tuple[int, Iterator[int]]]
_rounds = weakref.WeakKeyDictionary()


def gather_on_hosts(
    values: list[int], group: dist.ProcessGroup, rank: int, device: torch.device
) -> list[list[int]]:
    """Each rank's ``values``. Only a group's first call waits for the device."""
    if group not in _rounds:
        # A store outlives a restart of the job, and its keys must not be taken for ours.
        name = torch.tensor([secrets.randbits(63)], device=device)
        dist.broadcast(name, group=group, group_src=0)
        _rounds[group] = int(name), count()
    (prefix, rounds), store = _rounds[group], store_of(group)
    number = next(rounds)
    store.set(f"{prefix}/{number}/{rank}", json.dumps(values))
    everyone = store.multi_get([f"{prefix}/{number}/{peer}" for peer in range(group.size())])
    store.delete_key(f"{prefix}/{number - 1}/{rank}")  # all have come, so all have read that
    return list(map(json.loads, everyone))
