"""An Accelerator in which each context group counts as one process."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from accelerate import PartialState
from accelerate.data_loader import prepare_data_loader
from accelerate.utils import recursively_apply
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from dtensor_cp._integrations.transformers.training.processes import DataDimension
from dtensor_cp._tensor.sharded import replicate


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
        """See Note [Groups and ranks]."""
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

    def gather_for_metrics(self, values: Any, use_gather_object: bool = False) -> Any:
        """Without the samples that fill up the last batch."""
        state = self._real.gradient_state
        if getattr(state.active_dataloader, "is_read_by_each_group", False):
            return recursively_apply(replicate, values)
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
