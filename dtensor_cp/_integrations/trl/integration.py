"""The `Integration` for TRL. Its trainers count groups, where their constructors counted ranks."""

import functools
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from dtensor_cp._integrations.trl import heads, models
from dtensor_cp._ops.custom_functions import route_functions
from dtensor_cp._style.batches import first_ranks_value
from dtensor_cp._style.integration import Integration

_ON_DATASETS = {"SFT", "DPO", "KTO", "Reward", "CPO", "ORPO", "GKD"}
_ON_ROLLOUTS = {"GRPO", "RLOO", "GMPO", "Distillation"}
# A trainer is listed once each of its uses of a rank has been checked.
_KNOWN = _ON_DATASETS | _ON_ROLLOUTS | {"_Base", "Base"}

_OWN_GENERATION = "generates outside the context groups. Leave it out"
_OUTSIDE_EFFECTS = (
    "each rank of a group would call, so that each action would be taken several times. Leave it "
    "out, or train without context parallelism"
)
_REFUSED = {
    "use_vllm": ("use_vllm", _OWN_GENERATION),
    "use_transformers_continuous_batching": ("continuous batching", _OWN_GENERATION),
    "environment_factories": ("an environment_factory", _OUTSIDE_EFFECTS),
    "tools": ("tools", _OUTSIDE_EFFECTS),
}


class Trl(Integration):
    model_class = ()

    @staticmethod
    def prepare(module: nn.Module) -> None:
        route_functions("trl", heads.route)
        if any(hasattr(part, "generate") for part in module.modules()):
            models.install_precomputation()

    @staticmethod
    def check_trainer(trainer: Any, mesh: DeviceMesh) -> None:
        """Raises if a trainer of TRL's would not train as with one process for each group."""
        kinds = _kinds(trainer)
        for kind in kinds:
            if kind not in _KNOWN:
                known = ", ".join(f"{name}Trainer" for name in sorted(_ON_DATASETS | _ON_ROLLOUTS))
                raise NotImplementedError(
                    f"parallelize_trainer does not work with TRL's {kind}Trainer, which may "
                    f"divide its data between the ranks of a group. Use one of {known}."
                )
        if _ON_ROLLOUTS.isdisjoint(kinds):
            return
        for field, (setting, reason) in _REFUSED.items():
            if getattr(trainer, field, None):
                raise NotImplementedError(
                    f"parallelize_trainer does not work with {setting}, which {reason}."
                )
        if hasattr(trainer.args, "steps_per_generation"):
            _check_generation_batch(trainer.args, dist.get_world_size() // mesh.size())

    @staticmethod
    def prepare_trainer(trainer: Any, mesh: DeviceMesh) -> None:
        """Styles its other models, and sizes and seeds the rollouts as for a process a group."""
        if kinds := _kinds(trainer):
            models.parallelize_other_models(trainer)
        if _ON_ROLLOUTS.isdisjoint(kinds):
            return
        from transformers import set_seed

        # The generations of a prompt may lie in several groups, in evaluation too.
        trainer.accelerator.splits_streams = True
        groups, index = trainer._groups.size, trainer._groups.index
        args, size = trainer.args, _generation_batch_size(trainer.args, groups)
        if hasattr(args, "generation_batch_size"):
            args.generation_batch_size = size
        last_batch: Any = functools.partial(deque, maxlen=size)
        for name, log in trainer._logs.items():
            trainer._logs[name] = (
                last_batch() if isinstance(log, deque) else defaultdict(last_batch)
            )
        # TRL seeds by rank. A seed that the user has set since then stays.
        if torch.initial_seed() == args.seed + dist.get_rank() != args.seed + index:
            set_seed(args.seed + index)
        if getattr(trainer, "rollout_func", None) is not None:
            trainer.rollout_func = functools.partial(
                _first_ranks_rollout, trainer.rollout_func, mesh
            )


def _kinds(trainer: Any) -> list[str]:
    """TRL's classes among the trainer's, by name, since releases move them between modules."""
    theirs = (kind.__name__ for kind in type(trainer).__mro__ if kind.__module__.startswith("trl."))
    return [name.removesuffix("Trainer") for name in theirs if name.endswith("Trainer")]


def _generation_batch_size(args: Any, groups: int) -> int:
    steps = getattr(args, "steps_per_generation", args.gradient_accumulation_steps)
    return args.per_device_train_batch_size * groups * steps


def _check_generation_batch(args: Any, groups: int) -> None:
    size, steps = _generation_batch_size(args, groups), args.steps_per_generation
    if args.generation_batch_size != size and steps != args.gradient_accumulation_steps:
        same_size = args.generation_batch_size // (args.per_device_train_batch_size * groups)
        raise ValueError(
            f"{type(args).__name__} worked out one of generation_batch_size="
            f"{args.generation_batch_size} and steps_per_generation={steps} from the other by "
            "counting ranks, and does not record which. Before parallelize_trainer, set "
            f"trainer.args.generation_batch_size = {size} to keep the steps, or "
            f"trainer.args.steps_per_generation = {same_size} to keep the size."
        )
    batches = [("generation", size, args.num_generations, "gradient_accumulation_steps")]
    if args.do_eval and args.eval_strategy != "no":
        each = getattr(args, "num_generations_eval", None) or args.num_generations
        rows = args.per_device_eval_batch_size * groups
        batches.append(("evaluation", rows, each, "per_device_eval_batch_size"))
    for name, rows, each, cure in batches:
        if rows % each:
            raise ValueError(
                f"With {groups} context group(s), the {name} batch has {rows} row(s), which is no "
                f"multiple of the {each} generations of a prompt. The ranks of a group share "
                f"their rows, so raise {cure}."
            )


def _first_ranks_rollout(rollout: Callable[..., Any], mesh: DeviceMesh, *args: Any) -> Any:
    """Every rank takes part, since the function may call the model."""
    return first_ranks_value(rollout(*args), mesh)
