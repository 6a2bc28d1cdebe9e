"""Python numbers in a call that differ between ranks.

One may well be the rank's own, as for a log. But nothing can follow it through Python's arithmetic
to see whether it changes the result. So the module gets a stand-in that allows no arithmetic.
"""

import math
import operator
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NoReturn

_CURE = (
    "The module computes with it, so pass the same on every rank. For a value that is the rank's "
    "own, as for logging, set an attribute of the module instead."
)
_BINARY = "add sub mul truediv floordiv mod pow and or xor lshift rshift"
_OTHERS = "neg pos abs invert index eq ne lt le gt ge getitem contains"
_CONVERSIONS = bool, int, float, complex, hash, round, divmod, len, iter, reversed


class PerRankNumber:
    """Stands in for a number. Until the call ends, any use but printing or appending raises."""

    def __init__(self, value: Any, difference: str) -> None:
        self._value, self._difference, self._is_released = value, difference, False

    def _release(self) -> None:
        self._is_released = True

    def _used(self) -> Any:
        if not self._is_released:
            self._refuse()
        return self._value

    def _refuse(self) -> NoReturn:
        raise ValueError(f"{self._difference} {_CURE}")

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`. Not for a list: code that looks for tensors would go through it."""
        return PerRankNumber if isinstance(self._value, list | tuple) else type(self._value)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def plain(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(plain, value))
            return value._used() if type(value) is PerRankNumber else value

        return func(*plain(args), **{name: plain(x) for name, x in (kwargs or {}).items()})

    def __getattr__(self, name: str) -> Any:
        found = getattr(vars(self).get("_value"), name)
        if name not in ("append", "extend"):
            self._used()
        return found

    def __repr__(self) -> str:
        return repr(self._value)

    def __format__(self, spec: str) -> str:
        return format(self._value, spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return operator.getitem, ([self._used()], 0)


def _forward(name: str, function: Callable[..., Any]) -> None:
    setattr(PerRankNumber, f"__{name}__", lambda self, *others: function(self._used(), *others))


def _reflected(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda value, other: function(other, value)


for _name in (*_BINARY.split(), *_OTHERS.split()):
    _forward(_name, getattr(operator, f"__{_name}__"))
for _name in _BINARY.split():
    _forward(f"r{_name}", _reflected(getattr(operator, f"__{_name}__")))
for _function in (*_CONVERSIONS, math.floor, math.ceil, math.trunc):
    _forward(_function.__name__, _function)  # type: ignore[attr-defined, arg-type]


def guarded(name: str, value: Any, differences: Mapping[str, str], scopes: ExitStack) -> Any:
    """The argument ``name``, with stand-ins for the numbers that ``differences`` names.

    A dict or list stays the caller's own, since the module may write to it. It holds the stand-ins
    until ``scopes`` close.
    """
    if name in differences:
        number = PerRankNumber(value, differences[name])
        scopes.callback(number._release)
        return number
    if not any(other.startswith(f"{name}[") for other in differences):
        return value
    given = dict(value.items() if isinstance(value, Mapping) else enumerate(value))
    made = {key: guarded(f"{name}[{key!r}]", x, differences, scopes) for key, x in given.items()}
    if isinstance(value, tuple):
        kind: Any = type(value)
        return kind(*made.values()) if hasattr(value, "_fields") else kind(made.values())
    if not hasattr(value, "__setitem__"):
        return made
    for key, new in made.items():
        if new is not given[key]:
            value[key] = new
            scopes.callback(_put_back, value, new, given[key])
    return value


def _put_back(container: Any, stand_in: Any, original: Any) -> None:
    entries = container.items() if isinstance(container, Mapping) else enumerate(container)
    for key in [key for key, item in entries if item is stand_in]:
        container[key] = original
