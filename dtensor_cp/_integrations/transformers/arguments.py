"""Reading and replacing a layer's arguments in a hook, whether they came by name or position."""

import inspect
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import nn

from dtensor_cp._compat.dynamo import sees_shards
from dtensor_cp._tensor.sharded import Sharded


class HookArguments(NamedTuple):
    names: list[str]  # of the parameters of `forward`
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def get(self, name: str) -> Any:
        if name in self.names[: len(self.args)]:
            return self.args[self.names.index(name)]
        return self.kwargs.get(name)

    def replaced(self, **values: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """What a forward pre-hook returns to change these arguments."""
        args = list(self.args)
        for i, name in enumerate(self.names[: len(args)]):
            args[i] = values.pop(name, args[i])
        return tuple(args), {**self.kwargs, **values}

    def has_cached_tokens(self, layer: int = 0) -> bool:
        """Whether the keys will outnumber the queries. A static cache has all its slots at once."""
        for cache in map(self.get, ("cache", "past_key_values")):
            if cache is not None and (cache.is_compileable or cache.get_seq_length(layer)):
                return True
        return False


def parameters_of(module: nn.Module) -> list[str]:
    if not inspect.isfunction(forward := inspect.getattr_static(type(module), "forward")):
        return []
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    return [one.name for one in parameters if one.kind is one.POSITIONAL_OR_KEYWORD]


def names_in(code: CodeType) -> set[str]:
    """The globals and attributes that a function uses, in its comprehensions too."""
    inner = (names_in(one) for one in code.co_consts if isinstance(one, CodeType))
    return set(code.co_names).union(*inner)


def any_sharded(*values: Any) -> bool:
    """In traced code, whether one may be."""
    if torch.compiler.is_dynamo_compiling():
        return sees_shards(*values)
    return any(isinstance(value, Sharded) for value in values)
