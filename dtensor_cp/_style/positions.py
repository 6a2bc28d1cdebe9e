"""Keeps rotary embeddings from computing cos and sin for the whole sequence on every rank."""

import inspect
import re
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dtensor_cp._compat.dynamo import sees_shards
from dtensor_cp._tensor.sharded import Sharded

_ROTARY = re.compile("Rotary|Ro[Pp][Ee]")
_POSITIONS = "position_ids", "positions"


def shard_rotary_positions(parts: Iterable[nn.Module]) -> None:
    """Hooks each rotary module that takes hidden states and positions.

    Sharding an argument changes no result, so going by names is safe.
    """
    for part in parts:
        if _ROTARY.search(type(part).__name__) and inspect.ismethod(part.forward):
            names = list(inspect.signature(part.forward).parameters)
            if (name := next((one for one in names[1:] if one in _POSITIONS), None)) is not None:
                hook = partial(_with_sharded_positions, names[0], name, names.index(name))
                part.register_forward_pre_hook(hook, with_kwargs=True)


def _with_sharded_positions(
    first: str, name: str, place: int, module: nn.Module, args: Any, kwargs: Any
) -> Any:
    x = args[0] if args else kwargs.get(first)
    positions = args[place] if place < len(args) else kwargs.get(name)
    if torch.compiler.is_dynamo_compiling():
        is_sharded = sees_shards(x)
    else:
        is_sharded = isinstance(x, Sharded) and x._split.dim == 1
    if not (is_sharded and isinstance(positions, Tensor) and x.ndim == 3 and x.numel()):
        return None
    if positions.shape[-1:] != (x.size(1),) or x.size(1) < 2 or positions.device != x.device:
        return None
    # Ordinary ops, so that a compiled graph goes on through the hook.
    positions = positions + torch.zeros_like(x.detach()[0, :, 0], dtype=positions.dtype)
    if place < len(args):
        return (*args[:place], positions, *args[place + 1 :]), kwargs
    return args, {**kwargs, name: positions}
