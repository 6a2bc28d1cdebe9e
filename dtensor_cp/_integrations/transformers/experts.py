"""Runs a mixture of experts on each rank's own tokens.

Note [Work that differs between ranks]
Which experts run depends on a rank's tokens, so the ranks' graphs differ. No collective lies among
those nodes: the weights are shared before them. And one node after them ties the result to every
operand, so that backward reaches the same collectives on each rank, in the same order.
"""

import functools
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from dtensor_cp import _compat
from dtensor_cp._compat import patches
from dtensor_cp._compat.modules import with_tensors
from dtensor_cp._tensor.meta import CONTIGUOUS
from dtensor_cp._tensor.sharded import Sharded, shard_as, wrap

_tracing_shards = torch.compiler.assume_constant_result(patches.tracing_shards)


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
    if len(args) != 4 or kwargs:
        return original(*args, **kwargs)
    if torch.compiler.is_dynamo_compiling():
        # Reading `ndim` makes Dynamo look at the input, which it does lazily.
        ours = args[1].ndim and _tracing_shards()
    else:
        ours = isinstance(args[1], Sharded)
    return _on_own_tokens(original, *args) if ours else original(*args)


@torch.compiler.disable
def _on_own_tokens(original: Callable[..., Tensor], module: nn.Module, *operands: Tensor) -> Tensor:
    """The operands are the tokens, their experts and those experts' weights, a row for each."""
    x = operands[0]
    by_token = all(operand.ndim == 2 and len(operand) == len(x) for operand in operands)
    if not (isinstance(x, Sharded) and x._split.dim == 0 and by_token and _is_plain(module)):
        return original(module, *operands)
    split, context = x._split, x._context
    weights: list[Tensor] = []

    def shared(weight: Tensor) -> Tensor:
        weights.append(context.all_reduce_grad(weight))
        return weights[-1]

    stand_in = with_tensors(module, shared)
    rows = [shard_as(operand, split, context) for operand in operands]
    if len(rows[0]):
        result = original(stand_in, *rows)
    else:  # the implementations need a token
        result = original(stand_in, *(row.new_zeros(1, row.size(1)) for row in rows))[:0]
    return wrap(_Tied.apply(result.contiguous(), *rows, *weights), split, context, CONTIGUOUS)


def _is_plain(module: nn.Module) -> bool:
    """Whether the experts are whole on this rank, and a stand-in would reach all their weights."""
    if getattr(module, "_is_expert_parallel", False):
        return False
    if any(isinstance(parameter, DTensor) for parameter in module.parameters()):
        return False
    parts = (part for part in module.modules() if part is not module)
    weighted = (part for part in parts if next(part.parameters(), None) is not None)
    return not any(_compat.has_forward_hooks(part) or "forward" in vars(part) for part in weighted)


class _Tied(torch.autograd.Function):
    """See Note [Work that differs between ranks]."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, *operands: Tensor) -> Tensor:
        ctx.save_for_backward(result.new_empty(0))
        return result.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        _ = ctx.saved_tensors  # so a checkpoint recomputes, with its collectives, here on each rank
        return grad, *[None] * (len(ctx.needs_input_grad) - 1)
