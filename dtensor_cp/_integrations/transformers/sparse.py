"""Top-k attention, as in DeepSeek-V3.2: an indexer scores all keys, and each query keeps the best.

The op rules keep queries and index scores on their ranks. But two of Transformers' helpers make
tensors for all pairs of tokens out of plain ones, which no rule sees.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dtensor_cp._core.collectives import Split
from dtensor_cp._core.layout import concatenated, consecutive
from dtensor_cp._integrations.transformers.routing import Routes
from dtensor_cp._tensor.rule_table import WIDEST_KEY
from dtensor_cp._tensor.sharded import Sharded, replicate
from dtensor_cp._tensor.views import resplit
from dtensor_cp.extension import token_wise


def _drop_padding(
    original: Callable[..., Any], states: Tensor, attention_mask: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Every query scores every key, so an indexer's keys are gathered anyway.

    Doing that first spares the host a wait for the padding, which says where each key must go.
    """
    if states.size(-1) <= WIDEST_KEY:
        states, attention_mask = replicate(states), replicate(attention_mask)
    return original(states, attention_mask, *args, **kwargs)


def _select(
    original: Callable[..., Any], scores: Sharded, attention_mask: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """``scores`` is ``[batch, queries, keys]``, and ``attention_mask`` counts the tokens so far."""
    counts, (dim, rows) = torch.atleast_2d(attention_mask), scores._split
    if dim == scores.ndim - 1:
        # In decoding, one number for each cached key. A top-k in parts would break ties otherwise.
        return original(replicate(scores), replicate(attention_mask), *args, **kwargs)
    if dim == scores.ndim - 2 and (earlier := counts.size(-1) - rows.length) > 0:
        # With the queries' counts split as the queries are, so is the mask that is made of them.
        before = consecutive([earlier, *[0] * (rows.world_size - 1)])
        counts = resplit(counts, Split(1, concatenated([before, rows])), scores._context)
    return original(scores, counts, *args, **kwargs)


def _selection_mask(
    original: Callable[..., Any], topk_indices: Sharded, *args: Any, **kwargs: Any
) -> Any:
    by_query = topk_indices._split.dim < topk_indices.ndim - 1
    return (token_wise(original) if by_query else original)(topk_indices, *args, **kwargs)


ROUTES: Routes = {
    "prepare_indexer_keys": _drop_padding,
    "prepare_compression_groups": _drop_padding,
    "select_indexer_tokens": _select,
    "select_compression_indices": _select,
    "build_selection_mask": _selection_mask,
}
