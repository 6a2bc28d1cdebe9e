"""Wraps functions of which each model's file has its own copy, and for which there is no hook."""

import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from dtensor_cp._compat.dynamo import sees_shards
from dtensor_cp._tensor.sharded import Sharded

# By the name of a function, or "Class.method": what takes the original and a sharded call to it.
Routes = Mapping[str, Callable[..., Any]]
_lock = threading.Lock()


def install(files: Iterable[ModuleType], routes: Routes) -> None:
    """Wraps those of the functions that each file has. On plain tensors they do as before."""
    with _lock:
        for file, (path, route) in itertools.product(files, routes.items()):
            kind, _, name = path.rpartition(".")
            owner = getattr(file, kind, None) if kind else file
            original = getattr(owner, name, None)
            if original is not None and not hasattr(original, "_dtensor_cp_route"):
                setattr(owner, name, _routed(original, route))


def _routed(original: Callable[..., Any], route: Callable[..., Any]) -> Any:
    """``original``, except that a call on a sharded sequence goes to ``route``."""
    on_shards = torch.compiler.disable(route)

    # With the `kernels` package the original is a module, whose attributes must not be copied.
    @functools.wraps(original, updated=())
    def routed(*args: Any, **kwargs: Any) -> Any:
        sequences = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and x.ndim > 1]
        x = sequences[0] if sequences else None
        if torch.compiler.is_dynamo_compiling() and sees_shards(x):
            return _uncompiled(routed, *args, **kwargs)
        if isinstance(x, Sharded) and x._split.layout.length:
            return on_shards(original, *args, **kwargs)
        return original(*args, **kwargs)

    vars(routed)["_dtensor_cp_route"] = route
    return routed


@torch.compiler.disable
def _uncompiled(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)
