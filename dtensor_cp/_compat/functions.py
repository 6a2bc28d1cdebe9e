"""Private names of custom ``autograd.Function``s, and of the two that stock DTensor uses."""

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch.autograd.function import _SingleLevelFunction
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement
from torch.distributed.tensor._api import _FromTorchTensor, _ToTorchTensor

from dtensor_cp import _compat

STOCK_FROM_LOCAL = _FromTorchTensor  # its arguments start with the tensor, mesh and placements
_installing = threading.RLock()


class _Thread(threading.local):
    handler: Callable[..., Any] | None = None


_thread = _Thread()


def intercept_apply(kinds: tuple[type, ...], around: Callable[..., Any]) -> None:
    """Sends a call with an argument of ``kinds`` to ``around(function, apply, args)``.

    So it does with each stock ``from_local``. ``Function.apply`` asks no subclass, and is often
    bound beforehand. But it looks up the ``apply`` of its base class anew each time.
    """

    def apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _thread.handler is not None:
            return _thread.handler(function, args, kwargs)
        run = super(_SingleLevelFunction, function).apply  # type: ignore[misc]
        for arg in (*args, *kwargs.values()) if kwargs else args:
            if isinstance(arg, kinds) or function is STOCK_FROM_LOCAL:
                return around(function, partial(run, **kwargs), args)
        return run(*args, **kwargs)

    with _installing:
        _SingleLevelFunction.apply = classmethod(_compat.skipped_by_dynamo(apply))  # type: ignore[attr-defined]


@contextmanager
def applied_by(handler: Callable[..., Any] | None) -> Iterator[None]:
    """In this thread, ``handler(function, args, kwargs)`` takes the place of every ``apply``."""
    with _installing:
        if "apply" not in vars(_SingleLevelFunction):
            intercept_apply((), lambda _, apply, args: apply(*args))
    before, _thread.handler = _thread.handler, handler
    try:
        yield
    finally:
        _thread.handler = before


def after_backward(node: Any, change: Callable[[Any], Any]) -> None:
    """Passes what a custom function's backward returns through ``change``, before any cast."""
    own, backward = weakref.ref(node), type(node).apply
    node.apply = lambda *grads: change(backward(own(), *grads))


def function_of(node: Any) -> type | None:
    """The custom function whose backward ``node`` runs."""
    return getattr(node, "_forward_cls", None)


def stock_to_local(node: Any) -> tuple[DeviceMesh, Sequence[Placement]] | None:
    """If ``node`` is that of stock ``to_local``: how its gradient is taken to be placed."""
    if function_of(node) is not _ToTorchTensor:
        return None
    return node.dtensor_spec.mesh, node.grad_placements or node.dtensor_spec.placements
