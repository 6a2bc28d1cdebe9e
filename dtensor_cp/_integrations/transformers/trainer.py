"""`parallelize_trainer`: Transformers' Trainer, with each context group as one process."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import parallelize_module

from dtensor_cp._core.trees import map_tensors
from dtensor_cp._style.batches import check_sampler, first_ranks_batches, first_ranks_value
from dtensor_cp._style.boundary import Boundary
from dtensor_cp._style.integration import loaded_integrations
from dtensor_cp._style.style import ContextParallel
from dtensor_cp._tensor.context import ranks_of
from dtensor_cp._tensor.sharded import replicate

_Trainer = TypeVar("_Trainer")


def parallelize_trainer(trainer: _Trainer, mesh: DeviceMesh) -> _Trainer:
    """Makes a Transformers ``Trainer`` split each sequence over the ranks of ``mesh``.

    Each context group then acts as one of the trainer's processes: its ranks share a batch of
    ``per_device_train_batch_size`` rows, and losses, gradients, metrics and the counts of tokens
    and steps are those of a job with one process for each group.

    `ContextParallel` is applied to ``trainer.model``, unless you have applied it already. TRL's
    trainers work too, and their reference, teacher and reward models get the same style. A trainer
    that cannot be made exact raises, and so does such a setting.

    Args:
        trainer: A ``Trainer`` or an instance of a subclass. It is changed in place, and returned.
        mesh: The 1-D mesh of this rank's context group. If the job has more ranks, the groups are
            data-parallel.

    Example::

        trainer = Trainer(model, args, train_dataset=dataset)
        mesh = init_device_mesh("cuda", (2, 4), mesh_dim_names=("dp", "cp"))
        parallelize_trainer(trainer, mesh["cp"]).train()
    """
    ranks_of(mesh)
    _check_trainer(trainer)
    for integration in loaded_integrations():
        integration.check_trainer(trainer, mesh)
    from dtensor_cp._integrations.transformers.accelerator import DataDimension, EvaluationSpeed

    changed: Any = trainer
    parallelize_model(changed.model, mesh)
    data = DataDimension(mesh)
    changed._context_mesh, changed._groups, changed._speed = mesh, data, EvaluationSpeed()
    changed.callback_handler.callbacks.insert(0, changed._speed)
    changed.__class__ = type(type(trainer).__name__, (_GroupTrainer, type(trainer)), {})
    changed._wrap_accelerator(splits_streams=False)
    for integration in loaded_integrations():
        integration.prepare_trainer(trainer, mesh)
    return trainer


def _check_trainer(trainer: Any) -> None:
    module = sys.modules.get("transformers.trainer")
    if module is None or not isinstance(trainer, module.Trainer):
        raise TypeError(f"Expected a Transformers Trainer, not {type(trainer).__name__}.")
    if isinstance(trainer, _GroupTrainer):
        raise ValueError("This trainer is context-parallel already. Call parallelize_trainer once.")
    args, accelerator = trainer.args, trainer.accelerator
    if accelerator.num_processes != dist.get_world_size():
        raise ValueError(
            f"The trainer sees {accelerator.num_processes} of the job's {dist.get_world_size()} "
            "ranks. Start the job with torchrun or `accelerate launch`; on CPUs, set use_cpu=True."
        )
    others = getattr(accelerator, "parallelism_config", None)
    sizes = [getattr(others, f"{kind}_size", 1) for kind in ("cp", "sp", "tp")]
    sampling = getattr(args, "train_sampling_strategy", None)
    refused = {
        "deepspeed": trainer.is_deepspeed_enabled,
        "cp_size, sp_size or tp_size in parallelism_config": max(sizes) > 1,
        "a model that was loaded with a tp_plan": trainer.get_tp_size() > 1,
        "dispatch_batches=True": accelerator.dispatch_batches,
        'train_sampling_strategy="batch_rebalance"': sampling == "batch_rebalance",
    }
    for setting, is_set in refused.items():
        if is_set:
            raise NotImplementedError(
                f"parallelize_trainer does not work with {setting}, which divides the work between "
                "ranks in a way of its own. Leave it out."
            )


def parallelize_model(model: nn.Module, mesh: DeviceMesh) -> None:
    """Applies the style, or checks that the one the model has suits a trainer."""
    boundaries = Boundary.within(model)
    if not boundaries:
        parallelize_module(model, mesh, ContextParallel())
    for boundary in boundaries:
        if boundary._mesh.mesh.tolist() != mesh.mesh.tolist():
            raise ValueError(
                f"The model is context-parallel over {boundary._mesh}, not {mesh}. Pass that mesh."
            )
        if boundary._options.input_layouts is not None or boundary._options.use_local_output:
            raise ValueError(
                "A trainer passes whole batches, and needs one loss for each context group. Apply "
                "ContextParallel without input_layouts and use_local_output."
            )


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def _counting_ranks(name: str) -> Callable[..., Any]:
    """The trainer's method, on the real accelerator. See Note [Groups and ranks]."""

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        with _replaced(self, "accelerator", getattr(self.accelerator, "_real", self.accelerator)):
            return getattr(self._stock, name)(*args, **kwargs)

    return method


class _GroupTrainer:
    """A mixin, put before the trainer's class, that makes it count groups instead of ranks."""

    accelerator: Any
    args: Any
    _context_mesh: DeviceMesh
    _groups: Any
    _speed: Any
    _keeps_logits_sharded = False
    preprocess_logits_for_metrics: Any

    @property
    def _stock(self) -> Any:
        return super()

    # FSDP shards the weights and the optimizer's state over all ranks.
    _load_best_model = _counting_ranks("_load_best_model")
    _load_from_checkpoint = _counting_ranks("_load_from_checkpoint")
    _load_optimizer_and_scheduler = _counting_ranks("_load_optimizer_and_scheduler")
    _save_optimizer_and_scheduler = _counting_ranks("_save_optimizer_and_scheduler")

    def _wrap_accelerator(self, splits_streams: bool) -> None:
        from dtensor_cp._integrations.transformers.accelerator import GroupAccelerator

        self.accelerator = GroupAccelerator(self.accelerator, self._groups, splits_streams)
        self.gather_function = functools.partial(
            self.accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
        )

    def create_accelerator_and_postprocess(self) -> None:
        """Each trial of a hyperparameter search gets a new accelerator."""
        splits_streams = self.accelerator.splits_streams
        self._stock.create_accelerator_and_postprocess()
        self._wrap_accelerator(splits_streams)

    def call_model_init(self, *args: Any, **kwargs: Any) -> nn.Module:
        model = self._stock.call_model_init(*args, **kwargs)
        parallelize_model(model, self._context_mesh)
        return model

    def get_train_dataloader(self) -> Any:
        with _replaced(self.accelerator, "splits_streams", True):
            return self._groups_loader(self._stock.get_train_dataloader)

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        return self._groups_loader(self._stock.get_eval_dataloader, *args, **kwargs)

    def get_test_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        return self._groups_loader(self._stock.get_test_dataloader, *args, **kwargs)

    def _groups_loader(self, make: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Samplers and workers' seeds also go by ``args.world_size`` and ``args.process_index``."""
        state = self._groups.as_processes(self.args.distributed_state)
        with self._groups.counted(), _replaced(self.args, "distributed_state", state):
            loader = make(*args, **kwargs)
        check_sampler(loader, self._context_mesh, self._groups.mesh)
        return loader

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        # The ranks of a group read the same rows, but a collator may draw random numbers.
        shared = first_ranks_batches(epoch_iterator, self._context_mesh, self._groups.mesh)
        with self._groups.counted():
            return self._stock.get_batch_samples(shared, *args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._groups.counted():
            return self._stock.training_step(*args, **kwargs)

    def prediction_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = first_ranks_value(inputs, self._context_mesh)
        with self._groups.counted():
            outputs = self._stock.prediction_step(model, inputs, *args, **kwargs)
        if not self._keeps_logits_sharded:
            return map_tensors(replicate, outputs)
        loss, logits, labels = outputs
        return map_tensors(replicate, loss), logits, map_tensors(replicate, labels)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        # This function exists to save memory, so only its result is gathered.
        is_reduced = self.preprocess_logits_for_metrics is not None
        with _replaced(self, "_keeps_logits_sharded", is_reduced):
            output = self._stock.evaluation_loop(*args, **kwargs)
        batch_size = self.args.eval_batch_size * self._groups.size
        self._speed.note(kwargs.get("metric_key_prefix", "eval"), output.num_samples, batch_size)
        return output

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        self._speed.correct(logs)
        self._stock.log(logs, *args, **kwargs)

    def get_total_train_batch_size(self, args: Any) -> int:
        return self._stock.get_total_train_batch_size(args) // self._context_mesh.size()

    def floating_point_ops(self, inputs: Any) -> float:
        return self._stock.floating_point_ops(inputs) / self._context_mesh.size()
