"""The rule for torch's fused linear cross-entropy, which gathering would defeat."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dtensor_cp._core.states import acc_dtype
from dtensor_cp._tensor.rule_table import LocalOp, OpCall, Route, functional, rule


@rule(functional("linear_cross_entropy"))
def linear_cross_entropy(
    call: OpCall, input: Tensor, linear_weight: Tensor, target: Tensor, **options: Any
) -> Route:
    from dtensor_cp._tensor.dispatch import run_local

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
