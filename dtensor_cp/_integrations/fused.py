"""Runs a library's fused kernel, a custom ``autograd.Function``, on each rank's own tokens."""

import inspect
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from torch import Tensor

from dtensor_cp._tensor.dispatch import make_call
from dtensor_cp._tensor.gathering import run_gathered
from dtensor_cp._tensor.sharded import Sharded
from dtensor_cp.extension import token_wise


class FusedCall:
    """A call of ``function.apply`` that has a sharded argument.

    An argument is known by its position, which a kernel's backends have in common, or by its name.
    """

    def __init__(self, function: Any, args: Any, kwargs: Mapping[str, Any]) -> None:
        self.function, signature = function, _signature(function)
        bound = signature.bind(None, *args, **kwargs)
        bound.apply_defaults()
        self._names, self._values = list(signature.parameters)[1:], list(bound.args[1:])
        # Backward returns a gradient for each argument that was passed, so none is added lightly.
        self._passed = len(self._values) if kwargs else len(args)

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def __getitem__(self, key: int | str) -> Any:
        return self._values[self.position(key)]

    def __setitem__(self, key: int | str, value: Any) -> None:
        self._values[self.position(key)] = value
        self._passed = max(self._passed, self.position(key) + 1)

    def get(self, name: str, default: Any = None) -> Any:
        return self._values[self.position(name)] if name in self else default

    def position(self, key: int | str) -> int:
        return self._names.index(key) if isinstance(key, str) else key

    def token_dim(self, *keys: int | str) -> int | None:
        """The dimension along which the first sharded one of these arguments is split."""
        return next((x._split.dim for key in keys if isinstance(x := self[key], Sharded)), None)

    def fits(self, dims: Mapping[Any, int]) -> bool:
        """Whether these arguments have the same tokens along ``dims``, and no other is sharded."""
        given, lengths = self._in_dims(dims), set()
        for value, dim in zip(self._values, given, strict=False):
            if isinstance(value, Sharded) and dim != value._split.dim:
                return False
            if isinstance(value, Tensor) and dim is not None:
                lengths.add(value.size(dim) if 0 <= dim < value.ndim else None)
        return len(lengths) == 1 and None not in lengths

    def _in_dims(self, dims: Mapping[Any, int]) -> list[int | None]:
        by_position = {self.position(key): dim for key, dim in dims.items()}
        return [by_position.get(i) for i in range(self._passed)]

    def on_tokens(
        self, dims: Mapping[Any, int], then: Callable[..., Any] | None = None, **options: Any
    ) -> Any:
        """The results, with the tokens of each argument in ``dims`` along that dimension.

        Arguments that do not fit that are gathered. ``then(results, *arguments)`` changes a rank's
        results, and ``options`` go to `token_wise`.
        """
        if not self.fits(dims):
            return self.gathered()
        run = token_wise(self._kernel(then), in_dims=self._in_dims(dims), **options)
        return run(*self._values[: self._passed])

    def gathered(self) -> Any:
        """The results for the whole sequence, with a `GatherWarning`."""
        return run_gathered(make_call(self._kernel(None), tuple(self._values[: self._passed]), {}))

    def _kernel(self, then: Callable[..., Any] | None) -> Callable[..., Any]:
        apply = self.function.apply

        def kernel(*args: Any) -> Any:
            return apply(*args) if then is None else then(apply(*args), *args)

        kernel.__name__ = self.function.__name__
        return kernel


@lru_cache(maxsize=256)
def _signature(function: Any) -> inspect.Signature:
    """That of ``forward``, whose first parameter is the context."""
    return inspect.signature(function.forward)
