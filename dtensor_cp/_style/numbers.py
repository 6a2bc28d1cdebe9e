"""Python numbers in a call that differ between ranks.

One may well be the rank's own, as for a log. But nothing can follow it through Python's arithmetic
to see whether it changes the result. So the module gets a stand-in that allows no arithmetic.
"""

import copy
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

_CURE = (
    "The module computes with it, so pass the same on every rank. For a value that is the rank's "
    "own, as for logging, set an attribute of the module instead."
)
_BINARY = "add sub mul truediv floordiv mod pow and or xor lshift rshift"
_OTHERS = "neg pos abs invert index eq ne lt le gt ge getitem contains"
_CONVERSIONS = bool, int, float, complex, hash, round, divmod, len, iter, reversed


class Unlike:
    """It can be printed and passed on. Any other use raises, until the call is over."""

    def __init__(self, value: Any, difference: str) -> None:
        self._value, self._difference, self._is_released = value, difference, False

    def release(self) -> None:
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
        return Unlike if isinstance(self._value, list | tuple) else type(self._value)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def plain(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(plain, value))
            return value._used() if type(value) is Unlike else value

        return func(*plain(args), **{name: plain(x) for name, x in (kwargs or {}).items()})

    def __repr__(self) -> str:
        return repr(self._value)

    def __format__(self, spec: str) -> str:
        return format(self._value, spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return operator.getitem, ([self._used()], 0)


def _forward(name: str, function: Callable[..., Any]) -> None:
    setattr(Unlike, f"__{name}__", lambda self, *others: function(self._used(), *others))


def _reflected(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda value, other: function(other, value)


for _name in (*_BINARY.split(), *_OTHERS.split()):
    _forward(_name, getattr(operator, f"__{_name}__"))
for _name in _BINARY.split():
    _forward(f"r{_name}", _reflected(getattr(operator, f"__{_name}__")))
for _function in (*_CONVERSIONS, math.floor, math.ceil, math.trunc):
    _forward(_function.__name__, _function)  # type: ignore[attr-defined, arg-type]


def guarded(name: str, value: Any, differences: Mapping[str, str], made: list[Unlike]) -> Any:
    """The argument ``name``, with stand-ins for the numbers that ``differences`` names."""
    if name in differences:
        made.append(Unlike(value, differences[name]))
        return made[-1]
    if not any(other.startswith(f"{name}[") for other in differences):
        return value
    if isinstance(value, Mapping):
        result: Any = dict(value) if not hasattr(value, "__setitem__") else copy.copy(value)
        for key, item in value.items():
            result[key] = guarded(f"{name}[{key!r}]", item, differences, made)
        return result
    items = [guarded(f"{name}[{i}]", item, differences, made) for i, item in enumerate(value)]
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
