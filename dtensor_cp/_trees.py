"""Finding and replacing the tensors in nested arguments and results."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable
from typing import Any

from torch import Tensor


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
    store: Callable[[Any, Any, Any], None]
    if isinstance(tree, (dict, UserDict)):
        entries, store = dict(tree.items()), type(tree).__setitem__
    elif dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        entries = {f.name: getattr(tree, f.name, None) for f in dataclasses.fields(tree)}
        store = object.__setattr__  # the class may be frozen
    else:
        return tree
    result = tree
    for key, old in entries.items():
        if (new := map_tensors(function, old)) is not old:
            result = copy.copy(tree) if result is tree else result
            store(result, key, new)
    return result


def tensors_in(tree: Any) -> list[Tensor]:
    """The tensors that `map_tensors` visits, in its order."""
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, tree)
    return found
