"""The job's process groups, and what its ranks tell each other before and after a run.

Only tensors travel, because torch's object collectives need numpy and unpickle what arrives.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from dtensor_cp.replay._plan import Plan
from dtensor_cp.replay._topology import Parts

Groups = dict[tuple[str | None, str | None], dist.ProcessGroup]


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
    return [json.loads(text) for text in gather_bytes(json.dumps(value).encode(), device, group)]


def free_memory(device: torch.device) -> int | None:
    """Of this GPU or this host, where the system tells."""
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
def process_groups(plan: Plan, device: torch.device) -> Iterator[Groups]:
    """This rank's group for each kind that any stage uses. Kinds with the same ranks share one."""
    rows = {
        step.row for schedule in plan.schedules for step in set(schedule.steps) if step.row.group
    }
    kinds = {(row.group or "", row.subgroup) for row in rows if row.operation != "computation"}
    built: dict[Parts, dist.ProcessGroup] = {}
    created: list[dist.ProcessGroup] = []
    groups: Groups = {}
    for kind in sorted(kinds, key=str):
        parts = plan.topology.groups(*kind)
        if parts not in built:
            built[parts] = _build(parts, device, created)
            # Connects the group outside the timing. NCCL also needs this before a first batch.
            dist.all_reduce(torch.zeros(1, device=device), group=built[parts])
        groups[kind] = built[parts]
    yield groups
    for group in created:  # not after a failure, when it could wait for a peer for ever
        if group is not dist.group.WORLD:
            dist.destroy_process_group(group)


def _build(
    parts: Parts, device: torch.device, created: list[dist.ProcessGroup]
) -> dist.ProcessGroup:
    if len(parts) == 1:
        assert dist.group.WORLD is not None
        return dist.group.WORLD
    if len(set(map(len, parts))) > 1:  # the embedding's groups, which do not tile a mesh
        group: Any = dist.new_subgroups_by_enumeration(list(map(list, parts)))[0]
        created.append(group)
        return group
    mesh = DeviceMesh(device.type, list(map(list, parts)), mesh_dim_names=("groups", "members"))
    created += mesh.get_all_groups()
    return mesh.get_group("members")
