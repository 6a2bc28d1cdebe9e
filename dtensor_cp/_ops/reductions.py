"""Reductions. Over other dimensions they are local; over the tokens, small results travel."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._core.calls import ops
from dtensor_cp._core.collectives import Split, all_reduce, reshard
from dtensor_cp._core.layout import consecutive
from dtensor_cp._core.states import acc_dtype
from dtensor_cp._ops.pointwise import pointwise
from dtensor_cp._tensor.rule_table import OpCall, Route, axes, rule
from dtensor_cp._tensor.sharded import Sharded, shard_of

Dims = tuple[int, ...]
# Reduces a sharded tensor over dimensions that include the tokens, and keeps them.
Across = Callable[[Sharded, Dims], Any]


def _reduction(call: OpCall, x: Tensor, dim: Any, keepdim: bool, across: Across | None) -> Route:
    dims = axes(dim, x.ndim)
    if dims is None or not isinstance(x, Sharded) or len(call.tensors) > 1:
        return None
    own = x._split.dim
    if own not in dims:
        return call.local(x, own if keepdim else own - sum(d < own for d in dims))
    if across is None or not x.numel():
        return None

    def reduced() -> Any:
        result = across(x, dims)
        if isinstance(result, Tensor):
            return result if keepdim else result.squeeze(dims)
        return type(result)([part if keepdim else part.squeeze(dims) for part in result])

    return reduced


def _sum(x: Sharded, dims: Dims, dtype: torch.dtype | None = None, divisor: int = 1) -> Tensor:
    shard = shard_of(x, may_defer=True).to(dtype or x.dtype)
    result_dtype = shard.new_empty(0).sum(dtype=dtype).dtype  # integers and autocast widen it
    summed = all_reduce(
        shard.sum(dims, keepdim=True, dtype=acc_dtype(result_dtype)), x._context.ranks
    )
    return (summed if divisor == 1 else summed / divisor).to(result_dtype)


def _count(x: Tensor, dims: Dims) -> int:
    return math.prod(x.size(dim) for dim in dims)


def _twice(reduce: Callable[[Tensor, Dims], Tensor], x: Sharded, dims: Dims) -> Tensor:
    """Reduces each shard, and then the ranks' results with the same op."""
    (own, layout), shard = x._split, shard_of(x)
    if shard.size(own):
        part = reduce(shard, dims)
    else:  # no result to offer, but backward must still pass through this rank
        others = tuple(dim for dim in dims if dim != own)
        part = shard.sum(others, keepdim=True) if others else shard
        part = part.to(reduce(shard.new_zeros([1] * x.ndim), dims).dtype)
    one_each = Split(own, consecutive([min(size, 1) for size in layout.sizes]))
    return reduce(reshard(part, one_each, None, x._context.ranks), dims)


@rule(ops("sum"))
def sum_(
    call: OpCall, input: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Route:
    return _reduction(
        call, input, dim, keepdim, None if dtype is torch.bool else partial(_sum, dtype=dtype)
    )


@rule(ops("mean"))
def mean(
    call: OpCall, input: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Route:
    result = dtype or input.dtype
    if not (result.is_floating_point or result.is_complex):
        return None
    return _reduction(
        call, input, dim, keepdim, lambda x, dims: _sum(x, dims, dtype, _count(x, dims))
    )


@rule(ops("nansum nanmean"))
def skipping_nan(call: OpCall, input: Tensor, dim: Any = None, keepdim: bool = False) -> Route:
    def across(x: Any, dims: Dims) -> Tensor:
        summed = x.masked_fill(x.isnan(), 0).sum(dims, keepdim=True)
        return summed if call.name == "nansum" else summed / (~x.isnan()).sum(dims, keepdim=True)

    return _reduction(call, input, dim, keepdim, across)


@rule(ops("count_nonzero"))
def count_nonzero(call: OpCall, input: Tensor, dim: Any = None) -> Route:
    return _reduction(call, input, dim, False, lambda x, dims: (x != 0).sum(dims, keepdim=True))


@rule(ops("any all"))
def logical(call: OpCall, input: Tensor, dim: Any = None, keepdim: bool = False) -> Route:
    if dim in ((), []):  # here, that reduces nothing
        return None
    op = getattr(torch, call.name)
    return _reduction(call, input, dim, keepdim, partial(_twice, lambda t, dims: op(t, dims, True)))


@rule([_compat.is_any_true])
def any_true(call: OpCall, input: Tensor) -> Route:
    """The op with which anomaly detection looks for NaN in a gradient."""
    return input.any


@rule([Tensor.__contains__])
def contains(call: OpCall, x: Tensor, element: Any) -> Route:
    return (
        (lambda: bool((x == element).any())) if isinstance(element, (Tensor, int, float)) else None
    )


@rule(ops("prod"))
def prod(
    call: OpCall, input: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Route:
    def product(tensor: Tensor, dims: Dims) -> Tensor:
        for each in dims:
            tensor = tensor.prod(each, keepdim=True, dtype=dtype)
        return tensor

    return _reduction(call, input, dim, keepdim, partial(_twice, product))


class _WithGradientOf(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, carrier: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return None, grad


def _peak(name: str, x: Any, dims: Dims) -> Tensor:
    op = torch.amax if "max" in name else torch.amin
    return _twice(lambda tensor, dims: op(tensor, dims, True), x.detach(), dims)


def _reaches(x: Tensor, peak: Tensor) -> Tensor:
    return (x == peak) | x.isnan()


def _extreme(name: str, x: Sharded, dims: Dims) -> Tensor:
    peak = _peak(name, x, dims)
    if not (x.requires_grad and torch.is_grad_enabled()):
        return peak
    hits = _reaches(x, peak)  # ties share the gradient, whichever ranks hold them
    carrier = x.where(hits, 0).sum(dims, keepdim=True) / hits.sum(dims, keepdim=True)
    return _WithGradientOf.apply(peak, carrier.to(peak.dtype))


def _positions(x: Tensor, dims: Dims) -> Tensor:
    shape = [size if dim in dims else 1 for dim, size in enumerate(x.shape)]
    return torch.arange(math.prod(shape), device=x.device).view(shape)


def _first_extreme(name: str, x: Sharded, dims: Dims) -> Tensor:
    hits = _reaches(x, _peak(name, x, dims))
    return _positions(x, dims).where(hits, _count(x, dims)).amin(dims, keepdim=True)


@rule(ops("amax amin"))
def extreme(call: OpCall, input: Tensor, dim: Any = None, keepdim: bool = False) -> Route:
    return _reduction(call, input, dim, keepdim, partial(_extreme, call.name))


@rule(ops("aminmax"))
def both_extremes(call: OpCall, input: Tensor, *, dim: Any = None, keepdim: bool = False) -> Route:
    def across(x: Sharded, dims: Dims) -> Any:
        return torch.return_types.aminmax((_extreme("min", x, dims), _extreme("max", x, dims)))

    return _reduction(call, input, dim, keepdim, across)


@rule(ops("argmax argmin"))
def arg_extreme(
    call: OpCall, input: Tensor, dim: int | None = None, keepdim: bool = False
) -> Route:
    return _reduction(call, input, dim, keepdim, partial(_first_extreme, call.name))


@rule(ops("max min"))
def max_or_min(
    call: OpCall, input: Tensor, dim: Any = None, keepdim: bool = False, *, other: Any = None
) -> Route:
    if isinstance(dim, Tensor) or other is not None:
        return pointwise(call)
    if dim is None:
        return extreme(call, input)

    def across(x: Sharded, dims: Dims) -> Any:
        indices = _first_extreme(call.name, x, dims)
        chosen = x.masked_fill(_positions(x, dims) != indices, 0)
        values = chosen.sum(dims, keepdim=True).to(x.dtype)
        return getattr(torch.return_types, call.name)([values, indices])

    return _reduction(call, input, dim, keepdim, across)


@rule(ops("logsumexp"), ops("logsumexp", torch.special))
def logsumexp(call: OpCall, input: Tensor, dim: Any, keepdim: bool = False) -> Route:
    def across(x: Sharded, dims: Dims) -> Tensor:
        peak = _peak("max", x, dims).nan_to_num(0, 0, 0).to(acc_dtype(x.dtype))
        return ((x - peak).exp().sum(dims, keepdim=True).log() + peak).to(x.dtype)

    return _reduction(call, input, dim, keepdim, across if input.is_floating_point() else None)


@rule(ops("var std var_mean std_mean"))
def spread(
    call: OpCall,
    input: Tensor,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Route:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    lost = unbiased if correction is None else correction

    def across(x: Sharded, dims: Dims) -> Any:
        values = x.to(acc_dtype(x.dtype))
        centre, freedom = values.mean(dims, keepdim=True), max(_count(x, dims) - lost, 0)
        # Through the norm, whose gradient at zero is zero, as that of std is.
        norm = torch.linalg.vector_norm(values - centre, 2, dims, True)
        result = norm / math.sqrt(freedom) if "std" in call.name else norm.square() / freedom
        if call.name.endswith("mean"):
            return result.to(x.dtype), centre.to(x.dtype)
        return result.to(x.dtype)

    return _reduction(call, input, dim, keepdim, across if input.is_floating_point() else None)


@rule(ops("vector_norm", torch.linalg))
def vector_norm(
    call: OpCall,
    x: Tensor,
    ord: Any = 2,
    dim: Any = None,
    keepdim: bool = False,
    *,
    dtype: Any = None,
) -> Route:
    def across(x: Sharded, dims: Dims) -> Tensor:
        values: Any = x.to(acc_dtype(dtype or x.dtype))
        if ord == math.inf:
            return values.abs().amax(dims, keepdim=True).to(dtype or x.dtype)
        norm = _twice(lambda t, dims: torch.linalg.vector_norm(t, ord, dims, True), values, dims)
        return norm.to(dtype or x.dtype)

    usual = x.is_floating_point() and isinstance(ord, (int, float)) and ord >= 1
    return _reduction(call, x, dim, keepdim, across if usual else None)


@rule(ops("norm"))
def norm(
    call: OpCall,
    input: Tensor,
    p: Any = "fro",
    dim: Any = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Route:
    if p == "nuc":
        return None
    return vector_norm(call, input, 2 if p in ("fro", None) else p, dim, keepdim, dtype=dtype)


@rule(ops("norm", torch.linalg))
def linalg_norm(
    call: OpCall,
    input: Tensor,
    ord: Any = None,
    dim: Any = None,
    keepdim: bool = False,
    *,
    dtype: Any = None,
) -> Route:
    if ord is not None and type(dim) is not int:  # it may be a matrix norm
        return None
    return vector_norm(call, input, 2 if ord is None else ord, dim, keepdim, dtype=dtype)


@rule(ops("median nanmedian mode"))
def order_statistic(call: OpCall, input: Tensor, dim: int = -1, keepdim: bool = False) -> Route:
    given = len(call.args) > 1 or "dim" in call.kwargs or call.name == "mode"
    return _reduction(call, input, dim, keepdim, None) if given and input.numel() else None
