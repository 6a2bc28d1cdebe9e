"""Writing torch calls into an FX graph, as Python code would spell them."""

import operator
from typing import Any

from torch import Tensor, fx

_METHOD_NAMES = {
    getattr(Tensor, name): name for name in dir(Tensor) if callable(getattr(Tensor, name, None))
}


def emit(graph: fx.Graph, func: Any, args: Any, kwargs: dict[str, Any]) -> fx.Node:
    """``func`` is what ``__torch_function__`` is given: a function, a method or a getter."""
    if func.__name__ == "__get__":
        return graph.call_function(getattr, (args[0], func.__self__.__name__))
    if func is Tensor.__getitem__:
        return graph.call_function(operator.getitem, tuple(args))
    if func in _METHOD_NAMES:
        return graph.call_method(_METHOD_NAMES[func], tuple(args), kwargs)
    return graph.call_function(func, tuple(args), kwargs)
