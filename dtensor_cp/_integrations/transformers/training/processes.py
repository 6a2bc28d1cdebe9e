"""Accelerate's own gathers and process state, with each context group as one process.

Note [Groups and ranks]
A trainer means two things by a process: who has a batch of its own, and who holds a part of the
model or writes a file. The first is a context group, and the second a rank. So groups are counted
while it builds a loader or runs a step, and ranks while it saves or loads.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, cast

import torch
import torch.distributed as dist
from accelerate.utils import operations, recursively_apply
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from dtensor_cp._core.failures import collective
from dtensor_cp._tensor.sharded import replicate

_counted: ContextVar["DataDimension | None"] = ContextVar("dtensor_cp_groups", default=None)


class DataDimension:
    """The ranks that hold the same place as this one in each context group of the job."""

    def __init__(self, mesh: DeviceMesh) -> None:
        listed: list[Any] = [None] * dist.get_world_size()
        with collective("listing the context groups", dist.group.WORLD):
            dist.all_gather_object(listed, tuple(dist.get_process_group_ranks(mesh.get_group())))
        groups = sorted(set(listed))
        if {len(group) for group in groups} != {len(listed) / len(groups)}:
            raise ValueError(
                f"The context groups {groups} do not divide the job's ranks into equal parts. Pass "
                "one dimension of a mesh over all ranks."
            )
        columns = [list(column) for column in zip(*groups, strict=True)]
        self._group = cast(dist.ProcessGroup, dist.new_subgroups_by_enumeration(columns)[0])
        self.first_ranks = columns[0]
        own = columns[mesh.get_local_rank()]
        self._order = [dist.get_group_rank(self._group, rank) for rank in own]
        self.index, self.size = own.index(dist.get_rank()), len(own)
        self.mesh = DeviceMesh.from_group(self._group, mesh.device_type)

    @contextmanager
    def counted(self) -> Iterator[None]:
        """In the block, Accelerate's ``gather`` and ``gather_object`` hear each group once."""
        _install()
        token = _counted.set(self)
        try:
            yield
        finally:
            _counted.reset(token)

    @property
    def is_counted(self) -> bool:
        return _counted.get() is self

    def as_processes(self, state: Any) -> Any:
        """Stands for Accelerate's ``PartialState``, with a process for each group."""
        return _GroupState(state, self)

    def gather(self, tensor: Tensor) -> Tensor:
        tensor = torch.atleast_1d(replicate(tensor)).contiguous()
        parts = [torch.empty_like(tensor) for _ in self._order]
        with collective("gathering for the Trainer", self._group, tensor):
            dist.all_gather(parts, tensor, self._group)
        return torch.cat([parts[i] for i in self._order])

    def gather_items(self, items: Any) -> list[Any]:
        parts: list[Any] = [None] * self.size
        with collective("gathering for the Trainer", self._group):
            dist.all_gather_object(parts, items, self._group)
        return [item for i in self._order for item in parts[i]]


class _GroupState:
    def __init__(self, state: Any, data: DataDimension) -> None:
        self._state, self.num_processes, self.process_index = state, data.size, data.index

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_state"), name)


def _install() -> None:
    """Trainers import both functions by name, so the ones that those call are wrapped."""
    if getattr(operations._gpu_gather, "func", None) is _gather:
        return
    operations._gpu_gather = functools.partial(_gather, operations._gpu_gather)
    operations._gpu_gather_object = functools.partial(_gather_items, operations._gpu_gather_object)


def _gather(stock: Callable[[Any], Any], tensors: Any) -> Any:
    if (data := _counted.get()) is None:
        return stock(tensors)

    def of_first_ranks(tensor: Tensor) -> Tensor:
        tensor = torch.atleast_1d(replicate(tensor))
        with collective("gathering for the Trainer", dist.group.WORLD, tensor):
            by_rank = stock(tensor).view(dist.get_world_size(), *tensor.shape)
        # A reward may differ between a group's ranks. All must go on with the same.
        return torch.cat([by_rank[rank] for rank in data.first_ranks])

    return recursively_apply(of_first_ranks, tensors, error_on_other_type=True)


def _gather_items(stock: Callable[[Any], Any], items: Any) -> Any:
    if (data := _counted.get()) is None:
        return stock(items)
    with collective("gathering for the Trainer", dist.group.WORLD):
        return stock(items if dist.get_rank() in data.first_ranks else [])
