"""Runs a mixture of experts on each rank's own tokens."""

import functools
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from dtensor_cp._compat.dynamo import sees_shards
from dtensor_cp._tensor.sharded import Sharded
from dtensor_cp.extension import token_wise


def install() -> None:
    """Wraps the lookup, as for attention: "eager" names each model's own function."""
    registry = getattr(
        import_module("transformers.integrations.moe"), "ALL_EXPERTS_FUNCTIONS", None
    )
    if registry is None or not hasattr(registry, "get_interface"):
        return
    lookup = registry.get_interface

    def get_interface(*args: Any, **kwargs: Any) -> Callable[..., Any]:
        return functools.partial(_experts_function, lookup(*args, **kwargs))

    registry.get_interface = get_interface


def _experts_function(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Its arguments are the module, the tokens, their experts and those experts' weights."""
    if len(args) != 4 or kwargs:
        return original(*args, **kwargs)
    ours = (
        sees_shards(args[1])
        if torch.compiler.is_dynamo_compiling()
        else isinstance(args[1], Sharded)
    )
    return _on_own_tokens(original, *args) if ours else original(*args)


@torch.compiler.disable
def _on_own_tokens(original: Callable[..., Tensor], module: nn.Module, *operands: Tensor) -> Tensor:
    x = operands[0]
    by_token = all(operand.ndim == 2 and len(operand) == len(x) for operand in operands)
    if not (isinstance(x, Sharded) and x._split.dim == 0 and by_token and _is_replicated(module)):
        return original(module, *operands)
    return token_wise(original, in_dims=(None, 0, 0, 0))(module, *operands)


def _is_replicated(module: nn.Module) -> bool:
    """Whether all the experts lie on this rank."""
    is_split = any(isinstance(parameter, DTensor) for parameter in module.parameters())
    return not (is_split or getattr(module, "_is_expert_parallel", False))
