"""An LRU cache that is bounded in bytes, for results that grow with the sequence."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])

MAX_BYTES = 2**27  # in each cache, besides its newest entry
RUN_BYTES = 128  # a tuple of two ints, and its place in another


def sized_cache(maxsize: int, nbytes: Callable[[Any], int]) -> Callable[[_Function], _Function]:
    """An `lru_cache` that starts afresh once it has taken `MAX_BYTES`. A hit costs no more."""

    def decorate(function: Any) -> Any:
        taken = 0

        @functools.lru_cache(maxsize)
        @functools.wraps(function)
        def cached(*args: Any) -> Any:
            nonlocal taken
            result = function(*args)
            if taken > MAX_BYTES:
                cached.cache_clear()
                taken = 0
            taken += nbytes(result)
            return result

        return cached

    return decorate
