"""Names and arguments of torch's functions, as ``__torch_function__`` is given them."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
_IN_PLACE_OPERATORS = {f"__i{name}__" for name in OPERATORS.split()} | {"__setitem__"}
_METHOD_NAMES = {
    getattr(Tensor, name): name for name in dir(Tensor) if callable(getattr(Tensor, name, None))
}


def ops(names: str, *spaces: Any) -> list[Any]:
    """The functions with these names: by default, torch's and the tensor's methods."""
    found = []
    for name in names.split():
        for space in spaces or (torch, Tensor):
            op: Any = getattr(space, name, None)
            if space is Tensor and hasattr(op, "__set__"):  # a property, such as `T`
                op = op.__get__
            if callable(op):
                found.append(op)
    return found


def functional(names: str) -> list[Any]:
    """The functions of ``torch.nn.functional`` with these names."""
    return ops(names, F)


def map_arguments(
    function: Callable[[Any], Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Applies ``function`` to each argument, and inside plain lists and tuples."""
    mapped = [_mapped(function, arg) for arg in args]
    return mapped, {name: _mapped(function, value) for name, value in kwargs.items()}


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    # Not a closure: one that calls itself is a cycle, and would keep the op's tensors alive.
    if type(value) in (list, tuple):
        return type(value)([_mapped(function, item) for item in value])
    return function(value)


def op_name(func: Any) -> str:
    """A function's name for messages, without its overload."""
    name = getattr(func, "__name__", str(func))
    return func.__self__.__name__ if name == "__get__" else name.partition(".")[0]


def written_argument(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The argument that an op changes in place, or None."""
    in_place = name in _IN_PLACE_OPERATORS if name.endswith("__") else name.endswith("_")
    if in_place or kwargs.get("inplace"):
        return args[0] if args else kwargs.get("input", kwargs.get("tensor"))
    return kwargs.get("out")


def emit(graph: fx.Graph, func: Any, args: Any, kwargs: dict[str, Any]) -> fx.Node:
    """Adds a call of a function, method or getter to ``graph``, as Python code would spell it."""
    if func.__name__ == "__get__":
        return graph.call_function(getattr, (args[0], func.__self__.__name__))
    if func is Tensor.__getitem__:
        return graph.call_function(operator.getitem, tuple(args))
    if func in _METHOD_NAMES:
        return graph.call_method(_METHOD_NAMES[func], tuple(args), kwargs)
    return graph.call_function(func, tuple(args), kwargs)
