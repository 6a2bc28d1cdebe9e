"""Losses: each rank computes its tokens' terms, and a mean divides by the global count."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dtensor_cp._core.calls import functional
from dtensor_cp._core.states import acc_dtype
from dtensor_cp._memory.deferred import DeferredLogits
from dtensor_cp._memory.deferred_ops import summed_loss
from dtensor_cp._memory.recipes import autocast_dtype
from dtensor_cp._ops.pointwise import pointwise
from dtensor_cp._tensor.dispatch import run_local
from dtensor_cp._tensor.rule_table import LocalOp, OpCall, Route, rule


def _summed(call: OpCall, divisor: Any) -> Tensor:
    terms = call.func(*call.args, **{**call.kwargs, "reduction": "none"})
    return (terms.sum(dtype=acc_dtype(terms.dtype)) / divisor(terms)).to(terms.dtype)


@rule(functional("cross_entropy nll_loss"))
def classification(
    call: OpCall,
    input: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Route:
    anchor, soft = call.sharded[0], target.shape == input.shape
    if size_average is not None or reduce is not None or anchor is weight or input.ndim < 2:
        return None
    if not soft and target.shape != (input.size(0), *input.shape[2:]):
        return None
    own = anchor._split.dim
    if anchor.ndim == input.ndim:  # it has the class dimension, which the result lacks
        if own == 1:
            return None
        own -= own > 1

    def cut(tensor: Tensor) -> int | None:
        return None if tensor is weight else own + (own > 0 and tensor.ndim == input.ndim)

    def count(terms: Tensor) -> Any:
        if reduction == "sum" or soft:
            return 1 if reduction == "sum" else terms.numel()
        counted = target != ignore_index
        if weight is None:
            return counted.sum()
        return (weight[target.long().where(counted, 0)] * counted).sum(
            dtype=acc_dtype(weight.dtype)
        )

    if reduction == "none":
        return call.local(anchor, own, cut, checks_values=not soft)
    if reduction not in ("mean", "sum"):
        return None
    if (
        soft
        or anchor is not input
        or not input.numel()
        or type(anchor._shard) is not DeferredLogits
    ):
        return lambda: _summed(call, count)

    def of_deferred() -> Tensor:
        # It sends what `_summed` does, since other ranks may have computed their logits.
        terms = call.local(anchor, own, cut, checks_values=True)
        summed = run_local(
            call.name, replace(terms, func=partial(summed_loss, call.func), split=None)
        )
        dtype = summed.dtype if autocast_dtype(input.device) else input.dtype
        return (summed.squeeze() / count(summed)).to(dtype)

    return of_deferred


@rule(
    functional(
        "mse_loss l1_loss smooth_l1_loss huber_loss soft_margin_loss poisson_nll_loss kl_div "
        "binary_cross_entropy binary_cross_entropy_with_logits"
    )
)
def elementwise(call: OpCall, input: Tensor, target: Tensor, **options: Any) -> Route:
    reduction = options.get("reduction", "mean")
    if options.get("size_average") is not None or options.get("reduce") is not None:
        return None
    if options.get("weight") is not None and "binary" not in call.name:
        return None  # these divide by the sum of the weights
    if input.shape != target.shape:
        return None
    if reduction == "none":
        route = pointwise(call)
        if route is not None:
            route.checks_values = call.name == "binary_cross_entropy"
        return route
    divisors = {"sum": lambda _: 1, "mean": torch.numel}
    if call.name == "kl_div":
        divisors["batchmean"] = len
    return (lambda: _summed(call, divisors[reduction])) if reduction in divisors else None


@rule(functional("linear_cross_entropy"))
def linear_cross_entropy(
    call: OpCall, input: Tensor, linear_weight: Tensor, target: Tensor, **options: Any
) -> Route:

    anchor, reduction = call.sharded[0], options.get("reduction", "mean")
    if input.ndim != 2 or target.shape[:1] != input.shape[:1] or anchor._split.dim:
        return None
    if not (anchor is input or anchor is target) or reduction not in ("none", "mean", "sum"):
        return None
    soft = target.is_floating_point()
    terms = call.local(
        anchor, 0, lambda t: 0 if t is input or t is target else None, checks_values=not soft
    )
    if reduction == "none":
        return terms

    def count() -> Any:
        if soft:
            return target.numel() // target.size(1)
        ignored, weight = options.get("ignore_index"), options.get("weight")
        counted = target != (-100 if ignored is None else ignored)
        if weight is None:
            return counted.sum()
        return (weight[target.long().where(counted, 0)] * counted).sum(
            dtype=acc_dtype(weight.dtype)
        )

    def reduced(how: str, **changes: Any) -> Tensor:
        route: LocalOp = replace(terms, kwargs={**terms.kwargs, "reduction": how}, **changes)
        return run_local(call.name, route)

    def loss() -> Tensor:
        # The fused sum saves a pass over the logits, but it would overflow in fp16.
        if input.dtype == acc_dtype(input.dtype) and not torch.is_autocast_enabled(
            input.device.type
        ):
            summed = like = reduced("sum", split=None)
        else:
            like = reduced("none")
            summed = like.sum(dtype=acc_dtype(like.dtype))
        return (summed if reduction == "sum" else summed / count()).to(like.dtype)

    return loss
