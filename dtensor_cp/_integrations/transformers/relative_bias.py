"""T5's position bias, as a table by distance instead of a matrix of all pairs.

Note [A bias by distance]
The first layer of a stack computes ``position_bias``, and the model hands it to the others. A hook
gives that layer a bias of ours instead: ``[1, heads, 1, queries + keys - 1]``, with an entry for
each distance, or an empty one for the zeros of cross-attention. It is an ordinary tensor, so
checkpoints and FSDP2 treat it as the original. No true bias has either shape, so our attention
function knows it, and any other code raises on it.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dtensor_cp._integrations.transformers.arguments import (
    HookArguments,
    any_sharded,
    parameters_of,
)
from dtensor_cp._integrations.transformers.lazy import LazyMask


def hook(part: nn.Module) -> None:
    if _has_bias_by_distance(part):
        part.register_forward_pre_hook(partial(_give_table, parameters_of(part)), with_kwargs=True)


def _has_bias_by_distance(module: Any) -> bool:
    if not {"mask", "key_value_states", "position_bias"} <= {*parameters_of(module)}:
        return False
    forward = inspect.unwrap(type(module).forward)
    return (
        forward.__module__.startswith("transformers.models.")
        and {"ALL_ATTENTION_FUNCTIONS", "compute_bias"} <= {*forward.__code__.co_names}
        and "past_seen_tokens" in inspect.signature(module.compute_bias).parameters
    )


def _give_table(names: list[str], module: Any, args: Any, kwargs: Any) -> Any:
    given = HookArguments(names, args, kwargs)
    is_split = any_sharded(given.get(names[0]), given.get("key_value_states"))
    return _with_table(given, module) if is_split and given.get("position_bias") is None else None


@torch.compiler.disable
def _with_table(given: HookArguments, module: Any) -> Any:
    x, mask = given.get(given.names[0]), given.get("mask")
    # Any other mask is dense already, as when the caller wants the attention weights.
    if not (isinstance(mask, LazyMask) or (mask is None and _uses_sdpa(module))):
        return None
    if not module.has_relative_attention_bias:
        return given.replaced(position_bias=torch.empty(1, 1, 1, 0, dtype=x.dtype, device=x.device))
    if given.get("key_value_states") is not None or given.has_cached_tokens(module.layer_idx):
        return None
    # The row of the last query, over twice the keys, holds every distance once.
    last = x.size(1) - 1
    table = module.compute_bias(1, 2 * last + 1, device=x.device, past_seen_tokens=last)
    return given.replaced(position_bias=table)


def _uses_sdpa(module: Any) -> bool:
    return module.config._attn_implementation == "sdpa"


def is_table(bias: Any, q: Tensor, k: Tensor) -> bool:
    """Whether a ``position_bias`` is one of ours. See Note [A bias by distance]."""
    if not isinstance(bias, Tensor) or bias.ndim != 4 or bias.size(2) != 1:
        return False
    return bias.size(3) != k.size(2) and bias.size(3) in (0, q.size(2) + k.size(2) - 1)


def as_matrix(table: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """The bias of all pairs, as the model would have built it."""
    if not table.numel():
        return table.new_zeros(1, q.size(1), q.size(2), k.size(2))
    return table[:, :, 0].unfold(2, k.size(2), 1).flip(2)


def as_score_mod(table: Tensor, queries: int) -> Callable[..., Tensor] | None:
    if not table.numel():
        return None
    by_head = table[0, :, 0].contiguous()

    def add_bias(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return score + by_head[head, key - query + (queries - 1)]

    return add_bias
