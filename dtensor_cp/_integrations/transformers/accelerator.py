"""Accelerate's loaders, gathers and process state, with each context group as one process.

Note [Groups and ranks]
A trainer means two things by a process: who has a batch of its own, and who holds a part of the
model or writes a file. The first is a context group, and the second a rank. So groups are counted
while it builds a loader or runs a step, and ranks while it saves or loads.
"""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, cast

import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.data_loader import prepare_data_loader
from accelerate.utils import operations, recursively_apply
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import DataLoader, IterableDataset
from transformers import TrainerCallback

from dtensor_cp._core.collectives import Split
from dtensor_cp._core.failures import collective
from dtensor_cp._core.layout import chunked
from dtensor_cp._core.trees import map_tensors
from dtensor_cp._tensor.sharded import Sharded, replicate
from dtensor_cp._tensor.views import resplit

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
        """In the block, Accelerate's ``gather`` and ``gather_object`` count each group once."""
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


class GroupAccelerator:
    """What a Trainer sees: loaders, gathers and the number of processes span the data dimension.

    The real accelerator still wraps the model over all ranks. The ranks of a group have equal
    gradients, so their mean over all ranks is that over the groups.
    """

    def __init__(self, accelerator: Any, data: DataDimension, splits_streams: bool) -> None:
        vars(self).update(_real=accelerator, _data=data, num_processes=data.size)
        vars(self).update(splits_streams=splits_streams)

    @property
    def process_index(self) -> int:
        """The index of the group or of the rank. See Note [Groups and ranks]."""
        return self._data.index if self._data.is_counted else self._real.process_index

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_real"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            vars(self)[name] = value
        else:
            setattr(self._real, name, value)

    def prepare(self, *objects: Any, **options: Any) -> Any:
        loaders = (self.prepare_data_loader(x) if isinstance(x, DataLoader) else x for x in objects)
        return self._real.prepare(*loaders, **options)

    def prepare_data_loader(self, loader: Any) -> Any:
        if getattr(loader, "_is_accelerate_prepared", False):
            return loader
        real, config = self._real, self._real.dataloader_config
        # Splitting a stream repeats samples at its end, which metrics would count twice.
        is_whole = isinstance(loader.dataset, IterableDataset) and not self.splits_streams
        prepared = prepare_data_loader(
            loader,
            real.device,
            num_processes=1 if is_whole else self._data.size,
            process_index=0 if is_whole else self._data.index,
            split_batches=config.split_batches,
            put_on_device=real.device_placement,
            rng_types=list(real.rng_types),
            dispatch_batches=False,  # it would deal rows to all ranks
            even_batches=config.even_batches,
            use_seedable_sampler=config.use_seedable_sampler,
            data_seed=config.data_seed,
            non_blocking=config.non_blocking,
            use_stateful_dataloader=config.use_stateful_dataloader,
        )
        prepared._is_accelerate_prepared, prepared.is_read_by_each_group = True, is_whole
        return prepared

    @contextmanager
    def split_between_processes(self, inputs: Any, apply_padding: bool = False) -> Iterator[Any]:
        state = self._data.as_processes(PartialState())
        split = PartialState.split_between_processes(state, inputs, apply_padding)
        with self._data.counted(), split as part:
            yield part

    def gather(self, tensors: Any) -> Any:
        return recursively_apply(self._data.gather, tensors, error_on_other_type=True)

    def pad_across_processes(
        self, tensor: Any, dim: int = 0, pad_index: Any = 0, pad_first: bool = False
    ) -> Any:
        """As Accelerate's, but a sharded tensor stays sharded."""

        def padded(x: Tensor) -> Tensor:
            if not (isinstance(x, Sharded) and -x.ndim <= dim < x.ndim):
                return self._real.pad_across_processes(x, dim, pad_index, pad_first)
            along = dim % x.ndim
            empty = [size if i == along else 0 for i, size in enumerate(x.shape)]
            longest = self._real.pad_across_processes(torch.empty(empty, device=x.device), dim)
            if not (missing := longest.size(dim) - x.size(dim)):
                return x
            split = Split(along, chunked(missing, x._context.ranks.size))
            filler = torch.full((), pad_index, dtype=x.dtype, device=x.device)
            filler = filler.expand(split.resized(x.shape, missing))
            if along == x._split.dim:
                filler = resplit(filler, split, x._context)
            return torch.cat([filler, x] if pad_first else [x, filler], dim)

        return recursively_apply(padded, tensor, error_on_other_type=True)

    def gather_for_metrics(self, values: Any, use_gather_object: bool = False) -> Any:
        """Gathers from the groups, and drops the samples that pad the last batch."""
        state, values = self._real.gradient_state, map_tensors(replicate, values)
        if getattr(state.active_dataloader, "is_read_by_each_group", False):
            return values
        kept = state.remainder if state.end_of_dataloader and state.remainder > 0 else None
        if use_gather_object or not _holds_only_tensors(values):
            return self._data.gather_items(values)[:kept]
        return recursively_apply(lambda tensor: self._data.gather(tensor)[:kept], values)

    def reduce(self, tensors: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        def reduced(tensor: Tensor) -> Tensor:
            summed = self._data.gather(tensor[None]).sum(0, dtype=tensor.dtype)
            return summed / self._data.size if reduction == "mean" else summed

        if reduction not in ("sum", "mean"):
            return self._real.reduce(tensors, reduction, scale)
        return recursively_apply(reduced, tensors, error_on_other_type=True)


def _holds_only_tensors(values: Any) -> bool:
    try:
        recursively_apply(lambda tensor: tensor, values, error_on_other_type=True)
    except TypeError:
        return False
    return True


class EvaluationSpeed(TrainerCallback):
    """Corrects an evaluation's steps a second, which Trainer works out from the number of ranks.

    It is a callback, to see the metrics of ``predict`` before the user's callbacks do.
    """

    def __init__(self) -> None:
        self._steps: dict[str, int] = {}

    def note(self, prefix: str, samples: int, batch_size: int) -> None:
        self._steps[prefix] = math.ceil(samples / batch_size)

    def correct(self, metrics: dict[str, float]) -> None:
        for prefix in list(self._steps):
            if (name := f"{prefix}_steps_per_second") in metrics:
                steps = self._steps.pop(prefix)
                metrics[name] = round(steps / max(metrics[f"{prefix}_runtime"], 1e-4), 3)

    def on_predict(self, args: Any, state: Any, control: Any, metrics: Any, **_: Any) -> None:
        self.correct(metrics)
