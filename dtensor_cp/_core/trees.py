"""Finding and replacing the tensors in nested arguments and results."""

import copy
import dataclasses
from collections import OrderedDict, UserDict
from collections.abc import Callable
from typing import Any

from torch import Tensor

_SCALARS = {type(None), bool, int, float, str}
_DICTS = (dict, UserDict)


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """Applies ``function`` inside lists, tuples, dicts and dataclasses.

    Unlike torch's pytree it enters unregistered dataclasses and dict subclasses, and returns the
    very same container where nothing in it changed, so a callee can still append to it.
    """
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, (list, tuple)):
        items = [map_tensors(function, item) for item in tree]
        if all(new is old for new, old in zip(items, tree, strict=True)):
            return tree
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if type(tree) in _SCALARS or (entries := _entries(tree)) is None:
        return tree
    # A dataclass may be frozen.
    store: Any = type(tree).__setitem__ if isinstance(tree, _DICTS) else object.__setattr__
    result = tree
    for key, old in entries.items():
        if (new := map_tensors(function, old)) is not old:
            result = copy.copy(tree) if result is tree else result
            store(result, key, new)
    if result is not tree and isinstance(result, OrderedDict):
        for key in entries:  # a copy of Transformers' outputs has the order of their fields
            result.move_to_end(key)
    return result


def tensors_in(tree: Any) -> list[Tensor]:
    """The tensors that `map_tensors` visits, in its order."""
    found: list[Tensor] = []
    _collect((tree,), found)
    return found


def _collect(items: Any, found: list[Tensor]) -> None:
    for item in items:
        if type(item) in _SCALARS:
            continue
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, (list, tuple)):
            _collect(item, found)
        elif (entries := _entries(item)) is not None:
            _collect(entries.values(), found)


def _entries(tree: Any) -> dict[Any, Any] | None:
    """The items of a dict or the fields of a dataclass. None for anything else."""
    if isinstance(tree, _DICTS):
        return dict(tree.items())
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return {f.name: getattr(tree, f.name, None) for f in dataclasses.fields(tree)}
    return None
