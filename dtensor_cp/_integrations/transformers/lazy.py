"""Stand-ins for the attention mask and the cached keys, which our attention never has to build.

A model that reads them in code of its own gets the real values, and so stays exact.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._compat.stand_ins import no_torch_function
from dtensor_cp._core.trees import map_tensors
from dtensor_cp._decode.layer import SEQ, Layer
from dtensor_cp._tensor.context import GatherWarning
from dtensor_cp._tensor.sharded import replicate
from dtensor_cp.masks._base import Mask

_QUESTIONS = {"__get__", "__set__", "size", "dim", "numel", "is_floating_point", "__len__"}
_VALUE_PROPERTIES = {"T", "mT", "H", "mH", "data", "real", "imag"}


class LazyTensor(Tensor):
    """A tensor that has a shape and a dtype, and gets its values when an op first reads them."""

    dense: Tensor | None = None
    build: Callable[[], Tensor]

    __torch_function__ = no_torch_function

    def built(self) -> Tensor:
        if self.dense is None:
            self.dense = self.build()
        return self.dense

    @classmethod
    @_compat.never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = map_tensors(materialize, (args, kwargs or {}))
        return func(*args, **kwargs)


def materialize(value: Any) -> Any:
    """The plain tensor that a `LazyTensor` stands for. Any other value stays as it is."""
    return value.built() if isinstance(value, LazyTensor) else value


class LazyMask(LazyTensor):
    """The ``[batch, 1, queries, keys]`` mask that a model passes to its layers."""

    mask: Mask  # the same mask, as tiles
    fully_masked_rows: Mask | None = None  # found by the first layer, and kept for the others

    @classmethod
    def of(cls, mask: Mask, shape: Any, dtype: torch.dtype, device: Any, build: Any) -> "LazyMask":
        self = _compat.new_wrapper(cls, shape, None, dtype, device)
        self.mask, self.build = mask, _compat.outside_modes(build)
        return self

    @classmethod
    @_compat.never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.detach:  # as a checkpoint does to its inputs
            return args[0]
        field = getattr(getattr(func, "__self__", None), "__name__", None)
        if func.__name__ in _QUESTIONS and field not in _VALUE_PROPERTIES:
            with _compat.without_subclass_overrides():
                return func(*args, **(kwargs or {}))
        return cls.__torch_dispatch__(func, types, args, kwargs)


class CachedTensor(LazyTensor):
    """All the keys, or all the values, in a layer of a sharded cache. Reading it gathers them."""

    layer: Layer
    start: int
    is_keys: bool

    @classmethod
    def pair(cls, layer: Layer, start: int) -> tuple[Tensor, Tensor]:
        def stand_in(like: Tensor) -> Any:
            shape = *like.shape[:SEQ], layer.length - start, like.size(3)
            return _compat.new_wrapper(cls, shape, None, like.dtype, like.device)

        k, v = map(stand_in, layer.filled().sample)
        for tensor in (k, v):
            tensor.layer, tensor.start, tensor.is_keys = layer, start, tensor is k
        return k, v

    def build(self) -> Tensor:
        if self.layer.ranks.size > 1:
            warnings.warn(
                "This model reads its cache outside an attention function that we know, so "
                "every decoding step gathers the whole cache. The result is exact, but slow.",
                GatherWarning,
                stacklevel=2,
            )
        parts = self.layer.as_sharded(self.start)
        return replicate(parts[0 if self.is_keys else 1])[:, :, : self.size(SEQ)]
