"""The two functions that every op of a model passes through also exist in C++.

Note [Twins]
The Python function is the definition. Its twin does the commonest case, calls Python for the rest,
and acts alike, so a process may change over at any moment and ranks need not agree. Compiling takes
seconds, which a short program would never win back. So the twins are loaded if the cache has them,
and otherwise built in the background, once a process has made enough calls.
"""

import ctypes
import itertools
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from dtensor_cp._compat import extension
from dtensor_cp._kernels.native import compiling

_WORTH_BUILDING = 200_000  # calls
_calls = itertools.count()
_ALL: list["Twins"] = []


class Twins:
    """``call`` is the faster of the two that is at hand. The twin looks names up in ``given``."""

    def __init__(self, original: Callable[..., Any], **given: Any) -> None:
        self.original, self.given = original, {"original": original, **given}
        self.call: Callable[..., Any] = self._counting
        _ALL.append(self)

    def _counting(self, *args: Any) -> Any:
        count = next(_calls)
        if count == 0 and (recipe := _recipe()) and (library := recipe.kept()):
            use(library)
        elif count == _WORTH_BUILDING:
            _build_in_background()
        return self.original(*args)


def built() -> ctypes.CDLL | None:
    """None without a compiler, or without the headers of Python and torch."""
    recipe = _recipe()
    return recipe.built_or_warning("op dispatch") if recipe else None


def use(library: ctypes.CDLL | None) -> None:
    """From now on the twins in ``library`` run, or without one the Python functions."""
    factory = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)
    for twins in _ALL:
        name = f"twin_of_{twins.original.__name__}"
        twins.call = factory((name, library))(twins.given) if library else twins.original


def _build_in_background() -> None:
    # Exit waits for it, so that no compiler is left running.
    thread = threading.Thread(target=lambda: use(built()), name="dtensor_cp build", daemon=False)
    with suppress(RuntimeError):  # no thread can start, as during exit
        thread.start()


def _recipe() -> compiling.Recipe | None:
    compiler, flags = compiling.compiler(), extension.flags()
    if compiler is None or flags is None:
        return None
    return compiling.Recipe(compiler, extension.SOURCE, flags, extension.BASIS)
