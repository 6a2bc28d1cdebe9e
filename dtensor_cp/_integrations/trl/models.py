"""Splits the sequence in all of a TRL trainer's models: references, teachers and rewards too."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import Any

from torch import nn
from torch.distributed.tensor.parallel import parallelize_module

from dtensor_cp._integrations.transformers.trainer import parallelize_model
from dtensor_cp._style.boundary import Boundary
from dtensor_cp._style.style import ContextParallel
from dtensor_cp._tensor.sharded import replicate
from dtensor_cp.placements import LoadBalancedShard


def parallelize_other_models(trainer: Any) -> None:
    """Applies the style of ``trainer.model`` to the trainer's other Transformers models."""
    first = Boundary.within(trainer.model)[0]
    options = first._options
    # A table of blocks fits one length, and a reward model reads another text.
    is_table = isinstance(options.placement, LoadBalancedShard)
    style = ContextParallel(
        placement=None if is_table else options.placement,
        strategy=options.strategy,
        profile=options.profile,
        check_ranks=options.check_ranks,
        strict=options.strict,
        tile_tokens=options.tile_tokens,
        offload_checkpoints=options.offload_checkpoints,
    )
    for model in filter(_is_of_transformers, _other_models(trainer)):
        if not Boundary.within(model):
            parallelize_module(model, first._mesh, style)
        parallelize_model(model, first._mesh)  # it checks a style of the user's
    for model in filter(_is_of_transformers, getattr(trainer, "reward_funcs", ())):
        model.register_forward_hook(_replicate_rewards)
    if hasattr(trainer, "_get_last_hidden_state"):
        stock = trainer._forward_redirection
        trainer._forward_redirection = functools.partial(_with_styled_backbone, stock)


def _other_models(trainer: Any) -> Iterator[Any]:
    yield getattr(trainer, "ref_model", None)
    yield getattr(trainer, "teacher_model", None)
    yield from getattr(trainer, "teacher_models", {}).values()
    yield from getattr(trainer, "reward_funcs", ())


def _is_of_transformers(model: Any) -> bool:
    kind = sys.modules["transformers"].PreTrainedModel
    return isinstance(model, nn.Module) and any(isinstance(part, kind) for part in model.modules())


def _replicate_rewards(model: nn.Module, args: Any, output: Any) -> None:
    """A row's reward lies on the rank that holds its last token."""
    if getattr(output, "logits", None) is not None:
        output.logits = replicate(output.logits)


def _with_styled_backbone(
    redirect: Callable[..., Any],
    wrapper: nn.Module,
    model: Any,
    method: Callable[..., Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Runs the style around the backbone, while distillation puts ``method`` in place of forward.

    The model is then called with a whole rollout, and only the backbone with the sequence.
    """
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    backbone = inner.base_model
    inside = Boundary.within(backbone)
    outside = [one for one in Boundary.within(model) if one.enabled and one not in inside]

    def switch(is_on: bool) -> None:
        for boundary in outside:
            boundary.enabled = is_on

    def styled(*args: Any, **kwargs: Any) -> Any:
        switch(True)
        with ExitStack() as hooks:
            for handle in (handle for one in outside for handle in one.hook(backbone)):
                hooks.enter_context(handle)
            return method(*args, **kwargs)

    switch(False)
    try:
        return redirect(wrapper, model, styled, *args, **kwargs)
    finally:
        switch(True)


@functools.cache
def install_precomputation() -> None:
    """``precompute_ref_log_probs`` runs in the constructor, before `parallelize_trainer` can."""
    for name in ("DPO", "KTO"):
        with suppress(AttributeError, RuntimeError):  # an old release, or one that cannot load it
            kind = getattr(sys.modules["trl"], f"{name}Trainer")
            kind._precompute_ref_logps = _by_groups(kind._precompute_ref_logps)


def _by_groups(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def precompute(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        styled = [one for one in Boundary.within(trainer.model) if one.enabled]
        if not styled or hasattr(trainer, "_groups"):
            return stock(trainer, *args, **kwargs)
        from dtensor_cp._integrations.transformers.accelerator import (
            DataDimension,
            GroupAccelerator,
        )

        parallelize_other_models(trainer)
        real = trainer.accelerator
        trainer.accelerator = GroupAccelerator(real, DataDimension(styled[0]._mesh), False)
        try:
            return stock(trainer, *args, **kwargs)
        finally:
            trainer.accelerator = real

    return precompute
