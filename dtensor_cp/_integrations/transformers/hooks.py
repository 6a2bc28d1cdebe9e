"""Patches Transformers' registries of masks, attention functions and expert functions.

No model's config changes, and all do as before outside a context-parallel forward pass.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import masking_utils, modeling_utils
from transformers.integrations import moe

from dtensor_cp._compat.dynamo import sees_shards
from dtensor_cp._integrations.transformers import routing, sparse
from dtensor_cp._integrations.transformers.attention_functions import route_attention
from dtensor_cp._integrations.transformers.masks import lazy_mask_function
from dtensor_cp._tensor.sharded import Sharded
from dtensor_cp.extension import token_wise


@functools.cache
def install() -> None:
    _wrap_lookup(modeling_utils.ALL_ATTENTION_FUNCTIONS, route_attention)
    _wrap_lookup(moe.ALL_EXPERTS_FUNCTIONS, _route_experts)
    routing.install([masking_utils], sparse.ROUTES)
    for name in ("sdpa", "eager"):
        original = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS[name]
        masking_utils.AttentionMaskInterface.register(name, lazy_mask_function(original, name))


def _wrap_lookup(registry: Any, route: Callable[..., Any]) -> None:
    """Sends each function that a model looks up through ``route``.

    A registered function could not replace "eager": that name stands for each model's own.
    """
    lookup = registry.get_interface

    def get_interface(*args: Any, **kwargs: Any) -> Callable[..., Any]:
        found = lookup(*args, **kwargs)
        # Threads may both have installed this, and wrapped twice, no function is recognised.
        is_ours = isinstance(found, functools.partial) and found.func is route
        return found if is_ours else functools.partial(route, found)

    registry.get_interface = get_interface


def _route_experts(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Runs experts on local tokens. ``args``: the module, tokens, their experts and weights."""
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
