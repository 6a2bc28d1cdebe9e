"""What a replay needs of the live job: its device, clock, free memory and process groups.

Only tensors travel, because torch's object collectives need numpy and unpickle what arrives.
"""

import json
import time
from array import array
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from dtensor_cp.replay._plan import ReplayPlan
from dtensor_cp.replay._topology import Parts

Groups = dict[tuple[str | None, str | None], dist.ProcessGroup]
_PENDING_EVENTS = 4096


def device_of(group: dist.ProcessGroup | None = None) -> torch.device:
    if "nccl" in dist.get_backend(group) and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def gather_bytes(
    data: bytes, device: torch.device, group: dist.ProcessGroup | None = None
) -> list[bytearray]:
    ranks = range(dist.get_world_size(group))
    sizes = [torch.zeros(1, dtype=torch.int64, device=device) for _ in ranks]
    dist.all_gather(sizes, torch.tensor([len(data)], device=device), group)
    longest = max(1, *map(int, sizes))
    mine = torch.frombuffer(bytearray(data.ljust(longest)), dtype=torch.uint8).to(device)
    parts = [torch.empty_like(mine) for _ in ranks]
    dist.all_gather(parts, mine, group)
    results = []
    for size in sizes:
        result = bytearray(longest)
        torch.frombuffer(result, dtype=torch.uint8).copy_(parts.pop(0))
        results.append(result[: int(size)])
    return results


def gather(value: Any, device: torch.device, group: dist.ProcessGroup | None = None) -> list[Any]:
    """Each rank's ``value``, which JSON must be able to hold."""
    return [json.loads(text) for text in gather_bytes(json.dumps(value).encode(), device, group)]


def free_memory(device: torch.device) -> int | None:
    """The free bytes of this GPU or this host, or None if the system does not tell."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    bounds = []
    with suppress(OSError, ValueError, IndexError):
        available = Path("/proc/meminfo").read_text().split("MemAvailable:")[1]
        bounds.append(int(available.split()[0]) * 1024)
    with suppress(OSError, ValueError):  # a container's limit
        bounds.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(bounds, default=None)


@contextmanager
def process_groups(plan: ReplayPlan, device: torch.device) -> Iterator[Groups]:
    """This rank's group for each kind that any stage uses. Kinds with the same ranks share one."""
    rows = {
        step.row for schedule in plan.schedules for step in set(schedule.steps) if step.row.group
    }
    kinds = {(row.group or "", row.subgroup) for row in rows if row.operation != "computation"}
    built: dict[Parts, dist.ProcessGroup] = {}
    groups: Groups = {}
    for kind in sorted(kinds, key=str):
        parts = plan.topology.groups(*kind)
        if parts not in built:
            built[parts] = _own_group(parts)
            # Connects the group outside the timing. NCCL also needs this before a first batch.
            dist.all_reduce(torch.zeros(1, device=device), group=built[parts])
        groups[kind] = built[parts]
    yield groups
    for group in built.values():  # not after a failure, when it could wait for a peer for ever
        if group is not dist.group.WORLD:
            dist.destroy_process_group(group)


def _own_group(parts: Parts) -> Any:
    if len(parts) == 1:
        return dist.group.WORLD
    return dist.new_subgroups_by_enumeration(list(map(list, parts)))[0]


class HostClock:
    """Takes marks in time, by the host's clock."""

    def __init__(self) -> None:
        self._times = array("d")

    def mark(self) -> None:
        self._times.append(time.perf_counter())

    def read(self) -> "array[float]":
        """Each mark's seconds since the first."""
        return array("d", (mark - self._times[0] for mark in self._times))


class CudaClock(HostClock):
    """Marks by CUDA events, read long afterwards so that the host does not wait for the GPU."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._pending: deque[Any] = deque()
        self._last: Any = None

    def mark(self) -> None:
        spare = self._settle() if len(self._pending) >= _PENDING_EVENTS else None
        event = torch.cuda.Event(enable_timing=True) if spare is None else spare
        event.record(torch.cuda.current_stream(self._device))
        self._pending.append(event)

    def _settle(self) -> Any:
        """Reads the oldest event. Returns the one before it, which is then free."""
        previous, self._last = self._last, self._pending.popleft()
        self._last.synchronize()
        if previous is None:
            self._times.append(0.0)
        else:  # from neighbour to neighbour, as the result is a float32
            self._times.append(self._times[-1] + previous.elapsed_time(self._last) / 1e3)
        return previous

    def read(self) -> "array[float]":
        while self._pending:
            self._settle()
        return self._times


def clock_for(device: torch.device) -> HostClock:
    return CudaClock(device) if device.type == "cuda" else HostClock()
