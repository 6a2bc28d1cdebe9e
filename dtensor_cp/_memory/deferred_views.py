"""Views and copies of some rows of a deferred tensor. See Note [Deferred logits]."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._core.calls import ops
from dtensor_cp._core.trees import tensors_in
from dtensor_cp._memory.deferred import (
    DeferredLogits,
    computed,
    defer,
    derived,
    handles,
    inputs_with,
    learns,
    on_meta,
)
from dtensor_cp._memory.recipes import Operand, PickedRows, Recipe, RowOp

_RESHAPES = set(ops("flatten reshape"))


def _same(tile: Tensor) -> Tensor:
    return tile


def _picked(
    source: Recipe, inputs: dict[Any, Tensor], index: Tensor | None, is_learned: bool
) -> Recipe:
    """The rows at ``index``, which is added to ``inputs``, or all of them."""
    shared: Any = {"width": source.width, "requires_grad": is_learned}
    if index is None:
        return RowOp(_same, [source], {}, rows=source.rows, **shared)
    inputs[operand := Operand(has_rows=True)] = index.flatten()
    return PickedRows(source, operand, rows=index.numel(), **shared)


@handles(
    ops("__getitem__ chunk flatten movedim mT narrow permute reshape select split squeeze T"),
    ops("split_with_sizes transpose unbind unflatten unsqueeze view"),
)
def _view(func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """It runs on the meta device, where the strides then tell which rows it has taken."""
    if type(x) is not DeferredLogits or tensors_in((args, kwargs)):
        return None
    views = func(x.geometry, *args, **kwargs)
    if views is x.geometry:
        return x
    if isinstance(views, Tensor) and not _compat.is_view_of(views, x.geometry):
        is_reshape = func in _RESHAPES and not x.is_contiguous()
        copy = _copy(x) if is_reshape else None
        return _view(func, copy, *args, **kwargs) if type(copy) is DeferredLogits else None
    results = [_view_at(x, view, learns(x)) for view in tensors_in(views)]
    if any(result is None for result in results):
        return None
    return results[0] if isinstance(views, Tensor) else tuple(results)


def _view_at(x: DeferredLogits, view: Tensor, is_learned: bool) -> Tensor | None:
    whole = x.memory.recipe
    first_row, first_column = divmod(int(view.storage_offset()), whole.width)
    wide = [dim for dim in range(view.ndim) if view.stride(dim) == 1 and view.size(dim) > 1]
    if len(wide) != 1 or view.ndim < 2 or view.dtype != x.dtype:
        return None
    width, others = view.size(wide[0]), [dim for dim in range(view.ndim) if dim != wide[0]]
    sizes, strides = [view.size(dim) for dim in others], [view.stride(dim) for dim in others]
    is_empty = not math.prod(sizes)
    is_askew = any(n > 1 and step % whole.width for n, step in zip(sizes, strides, strict=True))
    if first_column + width > whole.width or (is_askew and not is_empty):
        return None
    steps = [stride // whole.width for stride in strides]
    index = None
    if is_empty:
        index = torch.empty(0, dtype=torch.int64, device=x.device)
    elif math.prod(sizes) < whole.rows or not _is_in_order(sizes, steps):
        index = (
            torch.arange(whole.rows, device=x.device).as_strided(sizes, steps, first_row).clone()
        )
    x.is_used = True
    inputs = (
        inputs_with(x.base if x.base is not None else x) if is_learned else {**x.memory.tensors}
    )
    recipe = _picked(whole, inputs, index, is_learned)
    if width < whole.width:
        columns = recipe, -1, first_column, width
        recipe = RowOp(
            torch.narrow, columns, {}, rows=recipe.rows, width=width, requires_grad=is_learned
        )
    return defer(recipe, inputs, view, wide[0], view_of=x)


def _is_in_order(sizes: Sequence[int], steps: Sequence[int]) -> bool:
    used = [step for size, step in zip(sizes, steps, strict=True) if size > 1]
    return used == sorted(used, reverse=True)


@handles(ops("detach data"))
def _detach(func: Any, x: DeferredLogits) -> Tensor | None:
    return _view_at(x, x.geometry, is_learned=False)


def _lead(x: DeferredLogits) -> Sequence[int] | None:
    return x.shape[:-1] if x.wide_dim == x.ndim - 1 else None


def _copy(x: DeferredLogits, index: Tensor | None = None) -> Tensor | None:
    if (lead := _lead(x)) is None:
        return None
    inputs = inputs_with(x)
    recipe = _picked(x.recipe, inputs, index, learns(x))
    return derived(recipe, inputs, lead if index is None else index.shape, x.dtype)


@handles(ops("clone"))
def _clone(func: Any, x: DeferredLogits, **options: Any) -> Tensor | None:
    return _copy(x) if func(x.geometry, **options).is_contiguous() else None


@handles(ops("contiguous"))
def _contiguous(func: Any, x: DeferredLogits, *args: Any, **options: Any) -> Tensor | None:
    result = func(x.geometry, *args, **options)
    return x if result is x.geometry else _copy(x) if result.is_contiguous() else None


@handles(ops("index_select"))
def _index_select(func: Any, x: Tensor, dim: int, index: Tensor) -> Tensor | None:
    if type(x) is not DeferredLogits or (lead := _lead(x)) is None or not -x.ndim <= dim < x.ndim:
        return None
    if dim % x.ndim == x.wide_dim:
        return None
    numbers = torch.arange(x.recipe.rows, device=x.device).view(lead)
    return _copy(x, numbers.index_select(dim % x.ndim, computed(index)))


@handles(ops("stack"))
def _stack(func: Any, tensors: Sequence[Any], dim: int = 0) -> Tensor | None:
    first = tensors[0]
    if dim or any(type(x) is not DeferredLogits or _lead(x) is None for x in tensors):
        return None
    if any(x.shape != first.shape or x.dtype != first.dtype for x in tensors):
        return None
    # Copies, which a later change to one of the tensors leaves alone.
    copies: list[Any] = [_copy(x) for x in tensors]
    if any(type(x) is not DeferredLogits for x in copies):
        return None
    rows = first.recipe.rows
    inputs: dict[Any, Tensor] = {}
    numbers = torch.arange(len(copies) * rows, device=first.device)
    for x in copies:
        inputs |= inputs_with(x)
    parts = [_picked(x.recipe, inputs, numbers % max(rows, 1), x.requires_grad) for x in copies]
    inputs[which := Operand(has_rows=True)] = numbers // max(rows, 1)
    is_learned = learns(*copies)
    recipe = RowOp(
        _one_of,
        [which, *parts],
        {},
        rows=len(numbers),
        width=first.size(-1),
        requires_grad=is_learned,
    )
    stack = defer(recipe, inputs, on_meta((len(copies), *first.shape), first.dtype))
    stack.stacked = copies
    return stack


def _one_of(which: Tensor, *tiles: Tensor) -> Tensor:
    return torch.stack(tiles)[which, torch.arange(len(which), device=which.device)]


def values_to_send(x: Tensor) -> Tensor:
    """For a reader that makes a copy: of a view, only its own rows are computed."""
    if type(x) is DeferredLogits and x.memory.values is None and x.is_view:
        x = x.clone(memory_format=torch.contiguous_format)
    return computed(x)
