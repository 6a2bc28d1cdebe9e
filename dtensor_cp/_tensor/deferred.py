"""Tensors that are computed on demand, so that a rank computes only its own part, or nothing."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._core.runs import Runs, select
from dtensor_cp._core.trees import map_tensors, tensors_in

_QUESTIONS = {"__get__", "__set__", "size", "dim", "numel", "is_floating_point", "__len__"}
_VALUE_PROPERTIES = {"T", "mT", "H", "mH", "data", "real", "imag"}
# What models do to a mask before they apply it. Each treats an element alone.
_CASTS = {"to", "bool", "float", "double", "half", "bfloat16", "long", "int", "type"}
_ELEMENTWISE = {
    *_CASTS,
    *("eq", "ne", "lt", "le", "gt", "ge", "__eq__", "__ne__", "__lt__", "__le__", "__gt__"),
    *("__ge__", "__invert__", "logical_not", "neg", "add", "sub", "__rsub__", "mul", "div"),
}


def is_question(func: Any) -> bool:
    """Whether a tensor's method or property asks for no values."""
    field = getattr(getattr(func, "__self__", None), "__name__", None)
    return func.__name__ in _QUESTIONS and field not in _VALUE_PROPERTIES


class DeferredTensor(Tensor):
    """It is built whole only if an op needs that. An op on shards asks for a `part`.

    Args:
        like: Gives the dtype and the device.
        build: Computes all of it.
        cut: Computes the entries at some runs along a dimension, or gives None if it cannot.
    """

    dense: Tensor | None = None
    _build: Callable[[], Tensor]
    _cut: Callable[[int, Runs], Tensor | None]

    @staticmethod
    def __new__(
        cls: Any,
        like: Tensor,
        shape: tuple[int, ...],
        build: Callable[[], Tensor],
        cut: Callable[[int, Runs], Tensor | None],
    ) -> Any:
        self = _compat.new_wrapper(cls, shape, None, like.dtype, like.device)
        self._build, self._cut = build, cut
        return self

    def __init__(self, *args: Any) -> None:
        pass

    def built(self) -> Tensor:
        if self.dense is None:
            self.dense = _compat.outside_modes(self._build)()
        return self.dense

    def part(self, dim: int, runs: Runs) -> Tensor:
        """A new tensor of the entries at ``runs`` along ``dim``, while it is not built."""
        part = _compat.outside_modes(self._cut)(dim, runs)
        return select(self.built(), dim, runs).clone() if part is None else part

    @classmethod
    @_compat.never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.detach:  # as a checkpoint does to its inputs
            return args[0]
        if is_question(func):
            with _compat.without_subclass_overrides():
                return func(*args, **(kwargs or {}))
        if any(hasattr(kind, "_split") for kind in types):
            return NotImplemented  # the sharded operand takes the call
        deferred = _deferred_call(func, args, kwargs or {})
        return cls.__torch_dispatch__(func, types, args, kwargs) if deferred is None else deferred

    @classmethod
    @_compat.never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def built(tensor: Tensor) -> Tensor:
            return tensor.built() if isinstance(tensor, DeferredTensor) else tensor

        args, kwargs = map_tensors(built, (args, kwargs or {}))
        return func(*args, **kwargs)


class DeferredShards(Tensor):
    """Stands for a sharded tensor, which is made when an op first reads it."""

    sharded: Any = None

    def make(self) -> Tensor:
        raise NotImplementedError

    @classmethod
    @_compat.never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_question(func):
            with _compat.without_subclass_overrides():
                return func(*args, **(kwargs or {}))
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    @_compat.never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return func(*map_tensors(as_sharded, args), **map_tensors(as_sharded, kwargs or {}))


def as_sharded(x: Tensor) -> Tensor:
    """The sharded tensor that a `DeferredShards` stands for. Any other tensor stays as it is."""
    if not isinstance(x, DeferredShards):
        return x
    if x.sharded is None:
        x.sharded = x.make()
    return x.sharded


def _deferred_call(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """The result of an op that needs no values yet, or None."""
    if not args or not isinstance(args[0], DeferredTensor) or tensors_in((args[1:], kwargs)):
        return None
    x, *rest = args
    if x.dense is not None:
        return None
    if func is Tensor.__getitem__:
        return x if _takes_all(rest[0], x.shape) else None
    if func.__name__ not in _ELEMENTWISE:
        return None

    def apply(tensor: Tensor | None) -> Any:
        return None if tensor is None else func(tensor, *rest, **kwargs)

    sample = torch.empty([0] * x.ndim, dtype=x.dtype, device=x.device)
    like = apply(sample)
    if like is sample or not isinstance(like, Tensor):
        return x if like is sample else None
    # Not through `built`: a later change to x in place must not reach the result.
    build, cut = x._build, x._cut
    return DeferredTensor(like, x.shape, lambda: apply(build()), lambda *at: apply(cut(*at)))


def _takes_all(index: Any, shape: tuple[int, ...]) -> bool:
    entries = list(index) if isinstance(index, tuple) else [index]
    if sum(entry is Ellipsis for entry in entries) == 1:
        at = next(i for i, entry in enumerate(entries) if entry is Ellipsis)
        entries[at : at + 1] = [slice(None)] * (len(shape) - len(entries) + 1)
    return len(entries) <= len(shape) and all(
        isinstance(entry, slice) and range(size)[entry] == range(size)
        for entry, size in zip(entries, shape, strict=False)
    )
