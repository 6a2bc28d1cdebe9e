"""The attention mask that a Transformers model passes to its layers."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._core.trees import map_tensors
from dtensor_cp.masks._base import Mask

_QUESTIONS = {"__get__", "__set__", "size", "dim", "numel", "is_floating_point", "__len__"}
_VALUE_PROPERTIES = {"T", "mT", "H", "mH", "data", "real", "imag"}


class LazyMask(Tensor):
    """Looks like the ``[batch, 1, queries, keys]`` tensor, which is built only if an op reads it.

    So a model that edits its mask, or has attention code of its own, stays exact.
    """

    mask: Mask
    dense: Tensor | None = None
    blind_rows: Mask | None = None  # kept by `attention`, for all layers
    _build: Callable[[], Tensor]

    @staticmethod
    def __new__(
        cls: Any, mask: Mask, like: Tensor, shape: tuple[int, ...], build: Callable[[], Tensor]
    ) -> Any:
        self = _compat.new_wrapper(cls, shape, None, like.dtype, like.device)
        self.mask, self._build = mask, build
        return self

    def __init__(self, *args: Any) -> None:
        pass

    def built(self) -> Tensor:
        if self.dense is None:
            self.dense = _compat.outside_modes(self._build)()
        return self.dense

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

    @classmethod
    @_compat.never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def built(tensor: Tensor) -> Tensor:
            return tensor.built() if isinstance(tensor, LazyMask) else tensor

        args, kwargs = map_tensors(built, (args, kwargs or {}))
        return func(*args, **kwargs)
