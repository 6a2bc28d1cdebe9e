"""Names for ``torch.profiler``. Unless it runs they cost nothing, unlike ``record_function``."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])
_is_profiling = torch._C._autograd._profiler_enabled
_NOTHING = nullcontext()


def phase(name: str) -> AbstractContextManager[Any]:
    return torch.profiler.record_function(f"dtensor_cp::{name}") if _is_profiling() else _NOTHING


def in_phase(name: str) -> Callable[[_Function], _Function]:
    def decorate(function: Any) -> Any:
        @functools.wraps(function)
        def named(*args: Any) -> Any:
            if not _is_profiling():
                return function(*args)
            with phase(name):
                return function(*args)

        return named

    return decorate
