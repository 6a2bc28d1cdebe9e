"""Remembers what the rules answered, since every layer of a model asks the same questions.

A rule looks only at shapes and placements, so a call with the same signature has the same route.
Only the plainest routes are kept: one op on floating-point tensors, which changes nothing in place,
sends nothing, and gives one sharded result. They live in the tensors' context, and end with it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dtensor_cp import _compat
from dtensor_cp._collectives import Split, move
from dtensor_cp._tensor.routes import Cut, Local, LocalLength, map_arguments
from dtensor_cp._tensor.sharded import (
    Sharded,
    ShardedDTensor,
    in_memory_order,
    note_view,
    shard_of,
    wrap,
)
from dtensor_cp._trees import tensors_in

_MOST = 1024  # in one context
_CONSTANTS = {int, bool, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format}
_SEQUENCES = {tuple, list, torch.Size}
_SHARDED, _PLAIN = {Sharded, ShardedDTensor}, {Tensor, nn.Parameter}


class Signature(NamedTuple):
    key: tuple[Any, ...]
    tensors: list[Any]
    known: dict[Any, Shortcut]


def signature_of(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Signature | None:
    """None if the call has an argument that no shortcut could stand for."""
    key: list[Any] = [func, *_compat.op_modes()]
    tensors: list[Any] = []
    if not _describe(args, key, tensors):
        return None
    if kwargs:
        key += kwargs
        if not _describe(kwargs.values(), key, tensors):
            return None
    context = None
    for tensor in tensors:
        if type(tensor) in _SHARDED:
            if context is not None and tensor._context is not context:
                return None
            context = tensor._context
    return context and Signature(tuple(key), tensors, context.shortcuts)  # type: ignore[return-value]


def _describe(values: Any, key: list[Any], tensors: list[Any]) -> bool:
    for value in values:
        kind = type(value)
        if kind in _SHARDED:
            key += value._split, value._shape, tuple(value._strides), value._shard.dtype
            tensors.append(value)
        elif kind in _CONSTANTS:
            key += kind, value
        elif kind in _PLAIN and value.layout is torch.strided:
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


class Shortcut(NamedTuple):
    func: Callable[..., Any]
    in_list: bool  # whether the tensors come in one list, and not one by one
    rest: Sequence[Any]  # the arguments after the tensors
    kwargs: dict[str, Any]
    cuts: Sequence[Split | None]  # for each tensor; None for a plain one that is used whole
    anchor: int
    split: Split
    strides: Sequence[int]
    is_alias: bool
    is_view: bool

    def take(self, tensors: list[Any]) -> Sharded:
        """As `dispatch.run_local` would."""
        func, in_list, rest, kwargs, cuts, place, split, strides, is_alias, is_view = self
        anchor = tensors[place]
        context = anchor._context
        operands = [
            shard_of(tensor)
            if type(tensor) in _SHARDED
            else context.share(tensor)
            if cut is None
            else move(tensor, None, cut, context.ranks)
            for tensor, cut in zip(tensors, cuts, strict=True)
        ]
        shard = func(operands, *rest, **kwargs) if in_list else func(*operands, *rest, **kwargs)
        if shard is operands[0] and tensors[0] is anchor:
            return anchor
        if not is_alias:
            return wrap(in_memory_order(shard, strides), split, context, strides)
        result = wrap(shard, split, context, strides)
        note_view(result, anchor, detached=not is_view)
        return result


def remember(signature: Signature, route: Local, result: Any) -> None:
    tensors, anchor, split = signature.tensors, route.anchor, route.split
    if split is None or route.target is not None or route.random or route.checks_values:
        return
    # A function that a rule made may hold more than the signature says.
    if not isinstance(result, Sharded) or getattr(route.func, "__module__", "") == "functools":
        return
    if "<locals>" in getattr(route.func, "__qualname__", "") and route.func is not signature.key[0]:
        return
    in_list = type(route.args[0]) in (list, tuple) if route.args else False
    operands = route.args[0] if in_list else route.args[: len(tensors)]
    given = [one.tensor if isinstance(one, Cut) else one for one in operands]
    ids = list(map(id, tensors))
    if list(map(id, given)) != ids or len(set(ids)) < len(ids) or id(anchor) not in ids:
        return
    layout = anchor._split.layout
    cuts = [Split(one.dim, layout) if isinstance(one, Cut) else None for one in operands]
    for tensor, cut in zip(tensors, cuts, strict=True):
        if not tensor.is_floating_point() or (isinstance(tensor, Sharded) and cut != tensor._split):
            return
    length = split.layout.sizes[anchor._context.ranks.rank]
    rest, kwargs = map_arguments(
        lambda value: length if value is LocalLength else value,
        route.args[1 if in_list else len(tensors) :],
        route.kwargs,
    )
    if tensors_in((rest, kwargs)):
        return
    twin = route.twins[0] if route.twins else None
    if len(signature.known) >= _MOST:
        signature.known.clear()
    signature.known[signature.key] = Shortcut(
        *(route.func, in_list, rest, kwargs, cuts, ids.index(id(anchor)), split),
        strides=route.strides if twin is None else twin.stride(),
        is_alias=twin is not None,
        is_view=twin is not None and _compat.is_view(twin),
    )
