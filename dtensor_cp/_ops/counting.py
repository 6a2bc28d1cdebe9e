"""Ops that add tokens up in bins, as the auxiliary loss of a mixture of experts does."""

from typing import Any

import torch
from torch import Tensor

from dtensor_cp._core.calls import ops
from dtensor_cp._tensor import dispatch
from dtensor_cp._tensor.rule_table import AlongTokens, LocalOp, OpCall, Route, rule
from dtensor_cp._tensor.sharded import Sharded


@rule(ops("histc"))
def histc(call: OpCall, input: Sharded, bins: int = 100, min: Any = 0, max: Any = 0) -> Route:
    if not min < max:  # the range is then that of the values
        return None
    return LocalOp(
        torch.histc, (AlongTokens(input, input._split.dim), bins, min, max), {}, input, None
    )


@rule(ops("bincount"))
def bincount(call: OpCall, input: Tensor, weights: Any = None, minlength: int = 0) -> Route:
    is_integer = not (input.is_floating_point() or input.is_complex() or input.dtype == torch.bool)
    if weights is not None or input.ndim != 1 or not (is_integer and len(input) and minlength >= 0):
        return None

    def counted() -> Tensor:
        index = input.long()
        bins = torch.zeros(
            max(int(index.max()) + 1, minlength), dtype=torch.int64, device=index.device
        )
        return bins.scatter_add_(0, index, torch.ones_like(index))

    return counted


def add_to_bins(call: OpCall, bins: Tensor, index: Sharded, src: Tensor) -> Route:
    """``scatter_add`` into whole ``bins``. All three have one dimension."""
    if src.shape != index.shape or src.dtype != bins.dtype or bins.dtype == torch.bool:
        return None

    def added() -> Tensor:
        args = torch.zeros_like(bins), 0, AlongTokens(index, 0), AlongTokens(src, 0)
        route = LocalOp(torch.scatter_add, args, {}, index, None, checks_values=True)
        sums = dispatch.run_local(call.name, route)
        return bins.add_(sums) if call.target is bins else bins + sums

    return added
