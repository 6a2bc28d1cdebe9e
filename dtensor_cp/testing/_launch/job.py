"""A rank's view of its job: its device, its threads and its process groups.

Only tensors travel between ranks here, because torch's object collectives need numpy.
"""

import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from dtensor_cp._compat.groups import set_default_timeout

T = TypeVar("T")


@dataclass
class Job:
    rank: int
    size: int
    local_rank: int
    local_size: int
    timeout: timedelta
    store_file: str | None = None  # None: meet where torchrun's variables say
    phase: str = "joining the group"  # set it as work goes on: a failure's message names it
    device_type: str | None = None  # None: GPUs, if each rank can have its own
    shares_gpus: bool = False  # whether ranks that cannot would rather share them, over gloo
    device: torch.device = field(init=False)
    mesh: DeviceMesh = field(init=False)
    _host_group: Any = field(init=False)  # gloo, which waits asleep where NCCL spins

    def join(self) -> None:
        """Chooses this rank's threads and device, and makes the process groups and the mesh."""
        set_default_timeout(self.timeout)
        if "OMP_NUM_THREADS" not in os.environ:
            cores = min(torch.get_num_threads(), usable_cores())
            torch.set_num_threads(max(1, cores // self.local_size))
        if self.local_size == self.size:
            _listen_on_loopback()
        store = dist.FileStore(self.store_file, self.size) if self.store_file else None
        self.device, backend = torch.device("cpu"), "gloo"
        if self.device_type != "cpu" and (gpus := torch.cuda.device_count()):
            store = (
                store
                or next(dist.rendezvous("env://", self.rank, self.size, timeout=self.timeout))[0]
            )
            backend, self.device = self._choose(gpus, store)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        dist.init_process_group(
            backend,
            store=store,
            rank=self.rank,
            world_size=self.size,
            timeout=self.timeout,
            device_id=self.device if backend == "nccl" else None,
        )
        self._host_group = dist.new_group(backend="gloo", timeout=self.timeout)
        self.mesh = init_device_mesh(self.device.type, (self.size,))

    def leave(self) -> None:
        self.phase = "leaving the group"
        self.barrier()
        dist.destroy_process_group()

    def _choose(self, gpus: int, store: dist.Store) -> tuple[str, torch.device]:
        """The backend and the device: NCCL only if each rank has a GPU of its own."""
        # Counting them won't tell: under Slurm, each rank may see just its own.
        gpu = torch.device("cuda", self.local_rank % gpus)
        keys = [f"dtensor_cp/gpu/{rank}" for rank in range(self.size)]
        store.set(keys[self.rank], str(torch.cuda.get_device_properties(gpu).uuid))
        store.wait(keys, self.timeout)
        if len(set(store.multi_get(keys))) == self.size and dist.is_nccl_available():
            return "nccl", gpu
        return "gloo", gpu if self.shares_gpus else torch.device("cpu")

    def barrier(self) -> None:
        self.largest(0)

    def largest(self, value: float) -> float:
        """The largest of the ranks' values. NaN counts as infinite, so that it cannot get lost."""
        values = torch.tensor([value], dtype=torch.float64)
        values[values.isnan()] = torch.inf
        dist.all_reduce(values, dist.ReduceOp.MAX, group=self._host_group)
        return values.item()

    def alone(self, work: Callable[[], T]) -> T | None:
        """Runs ``work`` on rank 0 while the other ranks sleep, and get None.

        It may outlast the group's timeout: rank 0 keeps saying that it is alive, so the timeout
        still ends the others if it stops.
        """
        self.barrier()
        if self.rank != 0:
            while self.largest(0):
                pass
            return None
        finished = threading.Event()

        def reassure() -> None:
            with suppress(RuntimeError):  # the barrier below meets the same fault, and raises
                while not finished.wait(self.timeout.total_seconds() / 10):
                    self.largest(1)

        heartbeat = threading.Thread(target=reassure, daemon=True)
        heartbeat.start()
        try:
            result = work()
        finally:
            finished.set()
        heartbeat.join()
        self.barrier()
        return result


def now(device: torch.device) -> float:
    """The time in seconds, once ``device`` has finished its queued work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _listen_on_loopback() -> None:
    """Keeps gloo and NCCL from accepting connections from the network, as they do by default."""
    for _, name in socket.if_nameindex():
        if name in ("lo", "lo0"):
            os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = name
