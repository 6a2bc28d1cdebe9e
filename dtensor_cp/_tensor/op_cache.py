"""Remembers what the rules answered, since every layer of a model asks the same questions.

A rule looks only at shapes and placements, so a call with the same key has the same route.
Only the plainest routes are kept: one op on floating-point tensors, which changes nothing in place,
sends nothing, and gives one sharded result. They live in the cache of the tensors' context.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, is_inference_mode_enabled, nn

from dtensor_cp import _compat
from dtensor_cp._compat import are_overrides_on, has_function_modes, is_any_autocast_enabled
from dtensor_cp._core.calls import map_arguments
from dtensor_cp._core.collectives import Split, reshard
from dtensor_cp._core.trees import tensors_in
from dtensor_cp._tensor.meta import ShardMeta, in_memory_order, keep
from dtensor_cp._tensor.rule_table import AlongTokens, LocalLength, LocalOp
from dtensor_cp._tensor.sharded import Sharded, ShardedDTensor, shard_of, wrap_as
from dtensor_cp._tensor.views import note_view

_CONSTANTS = {bool, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format}
_SEQUENCES = {tuple, list, torch.Size}
_SHARDED, _PLAIN = {Sharded, ShardedDTensor}, {Tensor, nn.Parameter}
_STRIDED = torch.strided


@dataclass(slots=True)
class CachedRoute:
    """A `LocalOp` without its tensors, ready to run on others with the same metadata."""

    func: Callable[..., Any]
    in_list: bool  # whether the tensors come in one list, and not one by one
    rest: Sequence[Any]  # the arguments after the tensors
    kwargs: dict[str, Any]
    cuts: Sequence[Split | None]  # for each tensor; None for a plain one that is replicated
    anchor: int
    meta: ShardMeta
    own_strides: tuple[int, ...]  # the shard's, which were in the order of the meta's
    is_alias: bool
    is_view: bool


def run_cached(func: Any, args: Sequence[Any], kwargs: dict[str, Any] | None) -> Sharded | None:
    """The op's result by a cached route, or None if there is none."""
    tensors: list[Any] = []
    key = _key(func, args, kwargs, tensors)
    for tensor in tensors:
        if type(tensor) in _SHARDED:
            break
    else:
        return None
    if (route := tensor._context.cache.routes.get(key)) is None:
        return None
    anchor = tensors[route.anchor]
    context = anchor._context
    operands: list[Any] = []
    for tensor in tensors:
        if type(tensor) in _SHARDED:
            operands.append(shard_of(tensor, True))
        elif (cut := route.cuts[len(operands)]) is None:
            operands.append(context.all_reduce_grad(tensor))
        else:
            operands.append(reshard(tensor, None, cut, context.ranks))
    first = operands[0]
    if route.in_list:
        operands = [operands]
    operands += route.rest
    func, kwargs = route.func, route.kwargs
    shard = func(*operands, **kwargs) if kwargs else func(*operands)
    if shard is first and tensors[0] is anchor:
        return anchor
    return _result(shard, route, anchor)


def _result(shard: Tensor, route: CachedRoute, anchor: Sharded) -> Sharded:
    meta, context = route.meta, anchor._context
    if not route.is_alias and shard.stride() != route.own_strides:
        shard = in_memory_order(shard, meta.strides)
    if shard.dtype is not meta.dtype:  # as under an autocast to another dtype
        meta = context.cache.meta_of(shard, meta.split, meta.strides)
    result = wrap_as(shard, meta, context)
    if route.is_alias:
        note_view(result, anchor, not route.is_view)
    return result


def _key(func: Any, args: Any, kwargs: Any, tensors: list[Any]) -> tuple[Any, ...] | None:
    """The call's cache key, or None if it cannot be cached. Appends its tensors to ``tensors``."""
    key = [func, is_grad_enabled(), is_inference_mode_enabled(), is_any_autocast_enabled()]
    if kwargs:
        key += kwargs
        args = *args, *kwargs.values()
    return tuple(key) if _describe(args, key, tensors) else None


def _describe(values: Any, key: list[Any], tensors: list[Any]) -> bool:
    for value in values:
        kind = type(value)
        if kind in _SHARDED:
            key.append(value._meta)
            tensors.append(value)
        elif kind is int:
            key.append(value)
        elif kind in _CONSTANTS:
            key += kind, value
        elif kind in _PLAIN and value.layout is _STRIDED:
            key += value.shape, value.stride(), value.dtype
            tensors.append(value)
        elif kind is float:
            key += kind, value.hex()  # -0.0 equals 0.0
        elif kind in _SEQUENCES or kind is slice:
            items = (value.start, value.stop, value.step) if kind is slice else value
            key += kind, len(items)
            if not _describe(items, key, tensors):
                return False
        else:
            return False
    return True


def remember(func: Any, args: Any, kwargs: dict[str, Any], route: LocalOp, result: Any) -> None:
    """Caches ``route``, if it is one of the plain kind."""
    anchor, split = route.anchor, route.split
    if split is None or route.target is not None or route.random or route.checks_values:
        return
    # A function that a rule made may hold more than the key says.
    if not isinstance(result, Sharded) or getattr(route.func, "__module__", "") == "functools":
        return
    if "<locals>" in getattr(route.func, "__qualname__", "") and route.func is not func:
        return
    tensors: list[Any] = []
    if (key := _key(func, args, kwargs, tensors)) is None:
        return
    in_list = type(route.args[0]) in (list, tuple) if route.args else False
    operands = route.args[0] if in_list else route.args[: len(tensors)]
    given = [one.tensor if isinstance(one, AlongTokens) else one for one in operands]
    ids = list(map(id, tensors))
    if list(map(id, given)) != ids or len(set(ids)) < len(ids) or id(anchor) not in ids:
        return
    layout, cache = anchor._split.layout, anchor._context.cache
    cuts = [Split(one.dim, layout) if isinstance(one, AlongTokens) else None for one in operands]
    for tensor, cut in zip(tensors, cuts, strict=True):
        if not tensor.dtype.is_floating_point:
            return
        if type(tensor) in _SHARDED and (
            cut != tensor._split or tensor._context.cache is not cache
        ):
            return
    length = split.layout.sizes[anchor._context.ranks.rank]
    rest, kwargs = map_arguments(
        lambda value: length if value is LocalLength else value,
        route.args[1 if in_list else len(tensors) :],
        route.kwargs,
    )
    if tensors_in((rest, kwargs)):
        return
    meta = route.meta_views[0] if route.meta_views else None
    cached = CachedRoute(
        *(route.func, in_list, rest, kwargs, cuts, ids.index(id(anchor))),
        meta=cache.meta_of(result._shard, split, route.strides if meta is None else meta.stride()),
        own_strides=result._shard.stride(),
        is_alias=meta is not None,
        is_view=meta is not None and _compat.is_view(meta),
    )
    keep(cache.routes, key, cached)


def _looking_first(name: str, func: Any) -> Any:
    """A method that tries the cache before torch parses its arguments and calls us back."""
    general = getattr(Tensor, name)

    @_compat.never_compiled
    @wraps(general)
    def method(*args: Any, **kwargs: Any) -> Any:
        if are_overrides_on() and not has_function_modes():
            result = run_cached(func, args, kwargs)
            if result is not None:
                return result
        return general(*args, **kwargs)

    return method


# The commonest methods, and the name under which each reaches `__torch_function__`.
_METHODS = "__getitem__ contiguous float mean permute pow reshape sum to transpose unsqueeze view"
_OPERATORS = {f"__{name}__": name for name in ("add", "sub", "mul", "neg")}
for _name, _op in ({name: name for name in _METHODS.split()} | _OPERATORS).items():
    setattr(ShardedDTensor, _name, _looking_first(_name, getattr(Tensor, _op)))
