"""Top-k attention, as in DeepSeek-V3.2: an indexer scores all keys, and each query keeps the best.

The op rules keep queries and index scores on their ranks. But these helpers of Transformers make
tensors for all pairs of tokens out of plain ones, which no rule sees.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from dtensor_cp._compat.dynamo import sees_shards
from dtensor_cp._core.collectives import Split
from dtensor_cp._core.layout import concatenated, consecutive
from dtensor_cp._tensor.sharded import Sharded, replicate
from dtensor_cp._tensor.views import resplit
from dtensor_cp.extension import token_wise


def install(module: ModuleType) -> None:
    """Wraps those of the helpers that this module of Transformers has. Each model has a copy."""
    for name, on_shards in _HELPERS.items():
        original = vars(module).get(name)
        if original is not None and not hasattr(original, "_dtensor_cp_on_shards"):
            setattr(module, name, _wrapped(original, on_shards))


def _wrapped(original: Callable[..., Any], on_shards: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def helper(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            ours = sees_shards(*args[:1])
        else:
            ours = bool(args) and isinstance(args[0], Sharded)
        return on_shards(original, *args, **kwargs) if ours else original(*args, **kwargs)

    helper._dtensor_cp_on_shards = on_shards  # type: ignore[attr-defined]
    return helper


@torch.compiler.disable
def _select(original: Callable[..., Any], scores: Tensor, *args: Any, **kwargs: Any) -> Any:
    """``scores`` is ``[batch, queries, keys]``. The next argument counts the tokens so far."""
    if not isinstance(scores, Sharded) or not args:
        return original(scores, *args, **kwargs)
    if scores._split.dim == scores.ndim - 1:
        # In decoding, one number for each cached key. A top-k in parts would break ties otherwise.
        return original(replicate(scores), *args, **kwargs)
    counts, (dim, rows), context = torch.atleast_2d(args[0]), scores._split, scores._context
    if dim == scores.ndim - 2 and (earlier := counts.size(-1) - rows.length) > 0:
        # With the queries' counts split as the queries are, so is the mask that is made of them.
        before = consecutive([earlier, *[0] * (rows.world_size - 1)])
        counts = resplit(counts, Split(1, concatenated([before, rows])), context)
    return original(scores, counts, *args[1:], **kwargs)


@torch.compiler.disable
def _selection_mask(
    original: Callable[..., Any], indices: Tensor, *args: Any, **kwargs: Any
) -> Any:
    by_query = isinstance(indices, Sharded) and indices._split.dim < indices.ndim - 1
    return (token_wise(original) if by_query else original)(indices, *args, **kwargs)


_HELPERS = {
    "select_indexer_tokens": _select,
    "select_compression_indices": _select,
    "build_selection_mask": _selection_mask,
}
