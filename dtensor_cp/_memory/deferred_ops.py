"""The ops that a deferred tensor takes without being computed. See Note [Deferred logits].

A handler that is unsure answers None, and the op then runs on the computed values.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._core.calls import functional, map_arguments, op_name, ops
from dtensor_cp._core.states import acc_dtype
from dtensor_cp._core.trees import map_tensors, tensors_in
from dtensor_cp._memory.deferred import (
    DeferredLogits,
    computed,
    defer,
    derived,
    handles,
    inputs_with,
    latest,
    learns,
    on_meta,
)
from dtensor_cp._memory.recipes import (
    LinearRecipe,
    Operand,
    RowOp,
    autocast_dtype,
)
from dtensor_cp._memory.tiled_backward import in_tiles, recorded, summed

_MAX_INPUTS = 64  # a loop that goes on extending a recipe is better off with the values


def deferred_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``F.linear``, computed only where it is read."""
    input = computed(input)
    if not (input.numel() and _compat.is_ordinary(weight)):
        return F.linear(input, weight, bias)
    with _compat.outside_selective_checkpoint():
        rows = input.flatten(0, -2)
        with torch.no_grad():  # it raises what torch would, and tells what autocast chooses
            dtype = F.linear(rows[:0], weight[:1], None if bias is None else bias[:1]).dtype
        given = [rows, weight] if bias is None else [rows, weight, bias]
        inputs = {Operand(t is rows): t.to(dtype, copy=True) for t in given}
        x, w, b = [*inputs, None][:3]
        assert x is not None and w is not None
        is_learned = any(tensor.requires_grad for tensor in inputs.values())
        recipe = LinearRecipe(x, w, b, rows=len(rows), width=len(weight), requires_grad=is_learned)
        return defer(recipe, inputs, on_meta((*input.shape[:-1], len(weight)), dtype))


class _RowCall:
    """A call whose tensors broadcast to the rows ``lead``, and have one dimension after them."""

    def __init__(self, lead: Sequence[int], width: int, copies: bool) -> None:
        self.lead, self._width, self._copies = tuple(lead), width, copies
        self.inputs: dict[Any, Tensor] = {}

    @staticmethod
    def of(args: Any, kwargs: Any, copies: bool) -> "_RowCall | None":
        tensors = tensors_in((args, kwargs))
        deferred = [tensor for tensor in tensors if type(tensor) is DeferredLogits]
        shape = deferred[0].shape
        if any(x.shape != shape or x.wide_dim != x.ndim - 1 for x in deferred):
            return None
        for tensor in tensors:
            sizes = zip(reversed(tensor.shape[:-1]), reversed(shape[:-1]), strict=False)
            if tensor.ndim > len(shape) or any(own not in (1, size) for own, size in sizes):
                return None
        is_short = sum(len(x.inputs) for x in deferred) < _MAX_INPUTS
        return _RowCall(shape[:-1], shape[-1], copies) if is_short else None

    def recipe(self, func: Any, args: Any, kwargs: Any) -> RowOp:
        tensors = tensors_in((args, kwargs))
        device = next(tensor.device for tensor in tensors if type(tensor) is DeferredLogits)
        return RowOp(
            func,
            *map_arguments(self._part, args, kwargs),
            len(self.lead) + 1,
            autocast_dtype(device),
            rows=math.prod(self.lead),
            width=self._width,
            requires_grad=learns(*tensors),
        )

    def _part(self, value: Any) -> Any:
        if type(value) is DeferredLogits:
            self.inputs |= inputs_with(value)
            return value.recipe
        if not isinstance(value, Tensor):
            return value
        if value.ndim and value.dtype == torch.bool and not value.stride(-1):
            value = value[..., :1]  # a mask that was expanded stays small
        operand = Operand(self._has_rows(value))
        if operand.has_rows:
            value = value.expand(*self.lead, -1).flatten(0, -2)
        elif value.ndim:
            value = value.flatten()
        self.inputs[operand] = value.clone() if self._copies else value
        return operand

    def _has_rows(self, tensor: Tensor) -> bool:
        return tensor.shape[:-1] == self.lead or math.prod(tensor.shape[:-1]) != 1

    def trial(self, func: Any, args: Any, kwargs: Any) -> tuple[Any, bool]:
        """The result for no rows, which has the dtype, and whether it is the first argument."""

        def blank(t: Tensor) -> Tensor:
            shape = *[1] * (len(self.lead) - 1), 0, *t.shape[-1:]
            return torch.empty(shape, dtype=t.dtype, device=t.device) if self._has_rows(t) else t

        args, kwargs = map_tensors(blank, (args, kwargs))
        with torch.no_grad():
            result = func(*args, **kwargs)
        return result, bool(args) and result is args[0]


_ELEMENTWISE = """
    abs add clamp clamp_max clamp_min clip div divide eq exp expm1 ge gt isfinite isinf isnan le
    lerp log log1p logaddexp logical_and logical_not logical_or lt masked_fill maximum minimum mul
    multiply nan_to_num ne neg negative pow sigmoid square sub subtract tanh true_divide where xlogy
"""
_METHODS = """
    __abs__ __add__ __and__ __eq__ __ge__ __gt__ __invert__ __le__ __lt__ __mul__ __ne__ __neg__
    __or__ __pow__ __radd__ __rmul__ __rsub__ __rtruediv__ __sub__ __truediv__
    bfloat16 double float half to
"""


@handles(ops(_ELEMENTWISE), ops(_METHODS, Tensor), ops("entr xlogy", torch.special))
def _elementwise(func: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    if (call := _RowCall.of(args, kwargs, copies=True)) is None:
        return None
    trial, is_unchanged = call.trial(func, args, kwargs)
    first = next(tensor for tensor in tensors_in((args, kwargs)) if type(tensor) is DeferredLogits)
    if not isinstance(trial, Tensor) or trial.device != first.device:
        return None
    if is_unchanged:  # as `float` of a float
        return args[0]
    recipe = call.recipe(func, args, kwargs)
    recipe.requires_grad &= trial.is_floating_point()
    return derived(recipe, call.inputs, call.lead, trial.dtype)


@handles(functional("kl_div mse_loss l1_loss"))
def _elementwise_loss(func: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    is_old_form = kwargs.get("size_average") is not None or kwargs.get("reduce") is not None
    if is_old_form or kwargs.get("reduction") != "none":
        return None
    return _elementwise(func, *args, **kwargs)


def _dims(func: Any, args: Any, kwargs: Any) -> list[int] | None:
    """The dimensions that an op on its first argument works along, if the call names them."""
    place = 2 if op_name(func) in ("topk", "take_along_dim") else 1
    dim = args[place] if len(args) > place else kwargs.get("dim", kwargs.get("axis"))
    dim = -1 if dim is None and op_name(func) == "topk" else dim
    dims = list(dim) if isinstance(dim, (list, tuple)) else [dim]
    if not (args and type(args[0]) is DeferredLogits and dims):
        return None
    ndim = args[0].ndim
    is_valid = all(type(one) is int and -ndim <= one < ndim for one in dims)
    return [one % ndim for one in dims] if is_valid else None


def _is_along_rows(func: Any, args: Any, kwargs: Any) -> bool:
    return (dims := _dims(func, args, kwargs)) is not None and dims == [args[0].ndim - 1]


@handles(
    ops("softmax log_softmax"),
    ops("softmax log_softmax", torch.special),
    functional("softmax log_softmax"),
)
def _softmax(func: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    return _elementwise(func, *args, **kwargs) if _is_along_rows(func, args, kwargs) else None


def _consumed(recipe: RowOp, inputs: dict[Any, Tensor]) -> Sequence[Tensor]:
    tensors = {key: tensor for key, tensor in inputs.items() if isinstance(key, Operand)}
    if not recipe.requires_grad:
        return in_tiles(recipe, tensors)
    return recorded(recipe, inputs, lambda _: in_tiles(recipe, tensors))


@handles(ops("all amax amin any argmax argmin gather max mean min std take_along_dim topk var"))
def _reduction(func: Any, *args: Any, **kwargs: Any) -> Any:
    """Each row gives a few values."""
    if not _is_along_rows(func, args, kwargs) or kwargs.get("sparse_grad"):
        return None
    x, call = args[0], _RowCall.of(args, kwargs, copies=False)
    # An index does not broadcast, and must keep its dimensions.
    others = tensors_in((args[1:], kwargs))
    if call is None or any(
        t.shape[:-1] != x.shape[:-1] or type(t) is DeferredLogits for t in others
    ):
        return None
    trial, _ = call.trial(func, args, kwargs)
    recipe = call.recipe(func, args, kwargs)
    recipe.requires_grad &= any(t.is_floating_point() for t in tensors_in(trial))
    results = [t.unflatten(0, call.lead) for t in _consumed(recipe, call.inputs)]
    return results[0] if isinstance(trial, Tensor) else type(trial)(results)


@handles(ops("sum"))
def _sum(func: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    x, dims = args[0] if args else None, _dims(func, args, kwargs)
    if dims is None or len(dims) == 1 or x is None or x.ndim - 1 not in dims:
        return _reduction(func, *args, **kwargs)
    if len(args) > 2 or len(set(dims)) < len(dims) or not x.is_floating_point():
        return None
    dtype = kwargs.get("dtype") or torch.empty(0, dtype=x.dtype, device=x.device).sum().dtype
    rows = _reduction(torch.sum, x, -1, keepdim=True, dtype=acc_dtype(dtype))
    return None if rows is None else rows.sum(dims, kwargs.get("keepdim", False)).to(dtype)


@handles(ops("logsumexp"), ops("logsumexp", torch.special))
def _logsumexp(func: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    """Over a stack, it is how the Jensen-Shannon divergence mixes two distributions."""
    if _dims(func, args, kwargs) != [0] or not args[0].stacked:
        return _reduction(func, *args, **kwargs)
    if len(args) > 2 or kwargs.get("keepdim") or args[0].recipe.is_watched:
        return None
    args[0].is_used = True
    return _elementwise(_mixed, *args[0].stacked)


def _mixed(*tiles: Tensor) -> Tensor:
    return torch.stack(tiles).logsumexp(0)


@handles(functional("cross_entropy nll_loss"))
def _classification(func: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    if kwargs.get("reduction") != "none" or (found := _loss_terms(func, *args, **kwargs)) is None:
        return None
    x = args[0]
    return _consumed(*found)[0].view(x.size(0), *x.shape[2:])


def _loss_terms(
    func: Any, x: Tensor, target: Tensor, **options: Any
) -> tuple[RowOp, dict[Any, Tensor]] | None:
    if type(x) is not DeferredLogits or x.wide_dim != 1:
        return None
    if options.get("size_average") is not None or options.get("reduce") is not None:
        return None
    rows, inputs = x.recipe.rows, inputs_with(x)

    def part(value: Any, has_rows: bool = False) -> Any:
        if isinstance(value, Tensor):
            inputs[operand := Operand(has_rows)] = value
            return operand
        return value

    if type(target) is DeferredLogits and target.shape == x.shape and target.wide_dim == 1:
        inputs |= inputs_with(target)
        labels = target.recipe
    elif target.shape == x.shape and type(target) is not DeferredLogits:
        labels = part(target.movedim(1, -1).flatten(0, -2), has_rows=True)
    elif target.shape == (x.size(0), *x.shape[2:]) and type(target) is not DeferredLogits:
        labels = part(target.flatten(), has_rows=True)
    else:
        return None
    kwargs = {name: part(value) for name, value in options.items()}
    is_learned, autocast = learns(x, target), autocast_dtype(x.device)
    recipe = RowOp(
        func,
        (x.recipe, labels),
        kwargs,
        2,
        autocast,
        rows=rows,
        width=x.size(1),
        requires_grad=is_learned,
    )
    return recipe, inputs


def summed_loss(func: Any, input: Tensor, target: Tensor, **options: Any) -> Tensor:
    """The sum of the terms of a classification loss, in fp32 or wider, with a size of 1 for each
    of their dimensions."""
    options["reduction"] = "none"
    with _compat.outside_selective_checkpoint():
        found = _loss_terms(func, latest(input), target, **options)
        if found is not None:
            # A mean of no labels sends back an infinite gradient, which ignored labels drop.
            is_counted = (target != options.get("ignore_index", -100)).any()
            return summed(*found).where(is_counted, 0).view([1] * target.ndim)
    terms = func(input, target, **options)
    return terms.sum(tuple(range(terms.ndim)), keepdim=True, dtype=acc_dtype(terms.dtype))
