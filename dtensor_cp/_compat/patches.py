"""Our patches to torch.

They are installed when the first sharded tensor is made, and have no effect on code that has none.
"""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch

from dtensor_cp._compat import copy_of
from dtensor_cp._compat.dynamo import sees_shards

_pending: list[Callable[[], None]] = []
_lock = threading.RLock()


def on_first_use(patch: Callable[[], None]) -> Callable[[], None]:
    """Registers a function for `install` to call."""
    _pending.append(patch)
    return patch


def install() -> None:
    with _lock:
        while _pending:
            _pending.pop()()


def restore_subclass_dispatch(cls: Any) -> None:
    """Makes torch before 2.13 call a DTensor subclass's ``__torch_dispatch__`` in every case.

    It skips that when autograd saves a tensor. Stock code has no cached answer for our placements,
    and the step that it takes then may return the op's result.
    """
    from torch.distributed.tensor._dispatch import OpDispatcher

    name = "_propagate_op_sharding_dispatch_slow_path"
    if torch.__version__ >= "2.13" or not hasattr(OpDispatcher, name):
        return
    propagate = getattr(OpDispatcher, name)

    @functools.wraps(propagate)
    def slow_path(self: Any, op: Any, args: Any, kwargs: Any, *rest: Any, **options: Any) -> Any:
        if any(isinstance(arg, cls) for arg in args):
            return cls.__torch_dispatch__(op, (cls,), args, kwargs)
        return propagate(self, op, args, kwargs, *rest, **options)

    setattr(OpDispatcher, name, slow_path)


def route_flex_attention(sharded_type: type, on_shards: Callable[..., Any]) -> None:
    """Sends calls of flex_attention that may have sharded inputs to ``on_shards``.

    flex_attention has no override hook, and is often imported by name. So the function object stays
    and its code is replaced.
    """
    from torch.nn.attention import flex_attention as module

    function: Any = module.flex_attention
    original = copy_of(function, function.__globals__)

    def route(query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            ours = sees_shards(query, key, value)
        else:
            ours = any(isinstance(tensor, sharded_type) for tensor in (query, key, value))
        if ours:
            return on_shards(query, key, value, *args, **kwargs)
        return original(query, key, value, *args, **kwargs)

    def flex_attention(query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        return _dtensor_cp_route(query, key, value, *args, **kwargs)  # type: ignore[name-defined] # noqa: F821

    module._dtensor_cp_route = route  # type: ignore[attr-defined]
    function.__signature__ = inspect.signature(function)
    function.__code__ = flex_attention.__code__
    function.__defaults__ = function.__kwdefaults__ = None
