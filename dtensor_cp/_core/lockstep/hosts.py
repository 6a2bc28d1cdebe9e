"""Small messages between the hosts of a group, through the group's store.

On GPUs a collective would queue behind the device's work, and reading its result would wait for all
that. And ranks that are stuck in a collective cannot use another.
"""

import json
import secrets
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from dtensor_cp._compat.groups import store_of


class HostChannel:
    """A group's store, under a prefix that its ranks have agreed on."""

    def __init__(self, group: dist.ProcessGroup, name: int) -> None:
        self.rank, self.size, self.name = group.rank(), group.size(), name
        self.store = dist.PrefixStore(f"dtensor_cp/{name}", store_of(group))
        self._round = 0

    def gather(self, values: list[int]) -> list[list[int]]:
        """Each rank's ``values``."""
        self._round += 1
        self.store.set(f"{self._round}/{self.rank}", json.dumps(values))
        everyone = list(map(json.loads, self.store.multi_get(self._keys(self._round))))
        if None in everyone:
            raise RuntimeError("Another rank has given up.")
        # All have come, so all have read the round before.
        self.store.delete_key(f"{self._round - 1}/{self.rank}")
        return everyone

    def release(self, store: dist.Store) -> None:
        """Ends a `gather` that waits, or is about to. ``store`` is another thread's connection."""
        keys = self._keys(self._round) + self._keys(self._round + 1)
        store.multi_set(keys, ["null"] * len(keys))  # type: ignore[attr-defined]

    def _keys(self, number: int) -> list[str]:
        return [f"{number}/{peer}" for peer in range(self.size)]


@contextmanager
def meeting(group: dist.ProcessGroup, device: torch.device) -> Iterator[HostChannel]:
    """Opens a group's channel. No rank leaves the block until all have run it."""

    def summed(own: int) -> int:
        value = torch.tensor([own], device=device)
        group.allreduce([value]).wait()
        return int(value)

    # A store outlives a restart of the job, and its keys must not be taken for ours.
    yield HostChannel(group, summed(secrets.randbits(63) // group.size()))
    summed(0)
