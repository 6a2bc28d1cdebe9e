"""Rules that send SDPA, multi-head attention and flex_attention to `attention`."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import CausalBias, CausalVariant
from torch.nn.attention.flex_attention import AuxOutput, BlockMask

from dtensor_cp import _compat
from dtensor_cp._compat import patches
from dtensor_cp._core.collectives import Split
from dtensor_cp._ops.attention import attention, report_gather, sharded_attention
from dtensor_cp._tensor import dispatch
from dtensor_cp._tensor.meta import CONTIGUOUS, dense_strides, keep
from dtensor_cp._tensor.rule_table import AlongTokens, LocalOp, OpCall, Route, rule
from dtensor_cp._tensor.sharded import Sharded, replicate, shard_as
from dtensor_cp.masks._causal import Causal
from dtensor_cp.masks._padding import Padding
from dtensor_cp.masks._rows import OwnRows

_CAUSAL = Causal()  # one object, which caches find without comparing fields
_MOST_PADDINGS = 16


@rule([F.scaled_dot_product_attention])
def sdpa(call: OpCall, *args: Any, **kwargs: Any) -> Route:
    return partial(_sdpa, *args, **kwargs)


@rule([F.multi_head_attention_forward])
def multi_head_attention(call: OpCall, *args: Any, **kwargs: Any) -> Route:
    return partial(_compat.body_of(call.func), *args, **kwargs)


def _sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if min(query.ndim, key.ndim, value.ndim) < 2:
        raise ValueError("query, key and value need at least the dimensions [seq, head_dim].")
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p must lie between 0 and 1, but is {dropout_p}.")
    options = {"dropout_p": dropout_p, "scale": scale, "enable_gqa": enable_gqa}
    is_usual = _is_usual(query.shape, key.shape, value.shape, enable_gqa)
    if is_usual and not is_causal and _has_all_keys(query, key, value, attn_mask):
        return _cross_attention(query, key, value, attn_mask, options)  # type: ignore[arg-type]
    if not is_causal and (rows := _rows_of(attn_mask, query, key)) is not None:
        if is_usual and _is_selection(attn_mask, query, key):
            return _attend_to_selection(query, key, value, attn_mask, scale, dropout_p)
        args = (
            AlongTokens(query, query.ndim - 2),
            key,
            value,
            AlongTokens(attn_mask, attn_mask.ndim - 2),
        )
        split = Split(max(query.ndim, key.ndim, value.ndim) - 2, rows._split.layout)
        route = LocalOp(
            _own_rows, args, options, rows, split, random=dropout_p > 0, pairs_tokens=True
        )
        return dispatch.run_local("scaled_dot_product_attention", route)
    if _has_whole_rows(query, key, value, attn_mask):
        options = {"dropout_p": dropout_p, "scale": scale, "enable_gqa": enable_gqa}
        return _within_rows(query, key, value, attn_mask, options | {"is_causal": is_causal})
    mask = _mask(attn_mask, is_causal, query.size(-2), key.size(-2))
    if is_usual:
        if isinstance(query, Sharded) and type(mask) is Tensor:
            mask = _as_padding(mask, query, key.size(-2))
        return sharded_attention(query, key, value, mask, scale=scale, dropout_p=dropout_p)[0]
    ndim = max(query.ndim, key.ndim, value.ndim)
    q, k, v = (_with_dims(tensor, max(ndim, 4)) for tensor in (query, key, value))

    heads = [tensor.size(-3) for tensor in (q, k, v)]
    if not enable_gqa and len(set(heads) - {1}) > 1:
        raise ValueError(
            f"query, key and value have {heads[0]}, {heads[1]} and {heads[2]} heads. "
            "Pass enable_gqa=True if query heads share key heads."
        )
    if not enable_gqa and heads[0] < max(heads):
        q = q.expand(*q.shape[:-3], max(heads), -1, -1)
    if heads[1] != heads[2]:
        k, v = (t.repeat_interleave(math.lcm(*heads[1:]) // t.size(-3), -3) for t in (k, v))

    batch = q.shape[:-3]
    if not batch == k.shape[:-3] == v.shape[:-3] or ndim > 4:
        batch = torch.broadcast_shapes(batch, k.shape[:-3], v.shape[:-3])
        q, k, v = (_one_batch_dim(tensor, batch) for tensor in (q, k, v))
        if isinstance(mask, Tensor) and mask.ndim > 3 and ndim > 4:
            mask = _one_batch_dim(mask, batch)
    out, _ = sharded_attention(q, k, v, mask, scale=scale, dropout_p=dropout_p)
    if ndim > 4:
        return out.unflatten(0, batch)
    return out if ndim == 4 else out[(0,) * (4 - ndim)]


def _has_whole_rows(q: Tensor, k: Tensor, v: Tensor, mask: Any) -> bool:
    """Whether each rank holds whole rows of the batch, such as images."""
    if not (isinstance(q, Sharded) and q._split.dim == 0 and min(q._split.layout.sizes) > 0):
        return False
    fits = mask is None or (type(mask) is Tensor and mask.shape[:-3] in ((), (1,), (len(q),)))
    splits = (x._split if isinstance(x, Sharded) and x.ndim == 4 else None for x in (q, k, v))
    return fits and all(split == q._split for split in splits)


def _within_rows(q: Any, k: Tensor, v: Tensor, mask: Any, options: Any) -> Tensor:
    """torch's own call on this rank's rows. Nothing travels."""
    is_by_row = mask is not None and mask.ndim == 4 and len(mask) == len(q)
    args = *(AlongTokens(x, 0) for x in (q, k, v)), AlongTokens(mask, 0) if is_by_row else mask
    shape, is_random = (*q.shape[:3], v.size(3)), options["dropout_p"] > 0
    strides = dense_strides(shape, q.stride(), q.shape) if all(q.stride()) else CONTIGUOUS
    sdpa = F.scaled_dot_product_attention
    route = LocalOp(sdpa, args, options, q, q._split, random=is_random, strides=strides)
    return dispatch.run_local("scaled_dot_product_attention", route)


def _has_all_keys(q: Tensor, k: Tensor, v: Tensor, mask: Any) -> bool:
    """Whether the keys are replicated, and the mask is the same for every query."""
    if not (isinstance(q, Sharded) and q._split.dim == 2 and type(k) is type(v) is Tensor):
        return False
    fits = mask is None or (type(mask) is Tensor and mask.shape[-2:-1] == (1,))
    return fits and min(q.numel(), k.numel(), v.numel()) > 0


def _cross_attention(q: Sharded, k: Tensor, v: Tensor, mask: Any, options: Any) -> Tensor:
    """torch's own call on this rank's queries. It needs no plan, so the host reads no mask."""
    shape = (*q.shape[:3], v.size(3))
    strides = dense_strides(shape, q.stride(), q.shape) if all(q.stride()) else CONTIGUOUS
    args, is_random = (AlongTokens(q, 2), k, v, mask), options["dropout_p"] > 0
    route = LocalOp(_own_rows, args, options, q, q._split, random=is_random, strides=strides)
    return dispatch.run_local("scaled_dot_product_attention", route)


def _rows_of(mask: Any, q: Tensor, k: Tensor) -> Sharded | None:
    """For a sharded mask of all pairs, as top-k attention makes: what says where its rows go.

    Each rank attends with its own rows of it. See Note [Pairs of tokens].
    """
    lengths = q.size(-2), k.size(-2)
    if not isinstance(mask, Sharded) or mask.shape[-2:] != lengths or min(lengths) < 2:
        return None
    return next(
        (x for x in (q, mask) if isinstance(x, Sharded) and x._split.dim == x.ndim - 2), None
    )


def _is_selection(mask: Tensor, q: Tensor, k: Tensor) -> bool:
    """Whether the mask only picks among sharded keys, which can then come in stages."""
    if mask.dtype != torch.bool:
        return False
    scores = (*q.shape[:3], k.size(2))
    fits = mask.ndim <= 4 and all(
        own in (1, size) for own, size in zip(mask.shape[::-1], scores[::-1], strict=False)
    )
    return fits and all(isinstance(x, Sharded) and x._split.dim == 2 for x in (q, k))


def _attend_to_selection(
    q: Any, k: Tensor, v: Tensor, mask: Tensor, scale: float | None, dropout_p: float
) -> Tensor:
    context, rows = q._context, q._split.layout.ascending
    own = shard_as(_with_dims(mask, 4), Split(2, rows), context)
    selection = OwnRows(own, rows.runs[context.ranks.rank])
    # The other strategies move queries, away from their rows of the mask.
    strategy = context.strategy if context.strategy in ("ring", "all_gather") else "sparse"
    return sharded_attention(q, k, v, selection, None, scale, strategy, dropout_p)[0]


def _own_rows(q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> Tensor:
    # Without queries torch skips the keys, and backward must pass through them on every rank.
    rows = q.size(-2)
    if not rows:
        q = F.pad(q, (0, 0, 0, 1))
        mask = mask if mask is None or mask.size(-2) else F.pad(mask, (0, 0, 0, 1))
    out = F.scaled_dot_product_attention(q, k, v, mask, **options)
    return out if rows else out[..., :0, :]


def _is_usual(q: torch.Size, k: torch.Size, v: torch.Size, enable_gqa: bool) -> bool:
    """Whether nothing broadcasts."""
    is_4d = len(q) == len(k) == len(v) == 4
    return is_4d and q[0] == k[0] == v[0] and k[1] == v[1] and (enable_gqa or q[1] == k[1])


def _mask(attn_mask: Any, is_causal: bool, q_len: int, k_len: int) -> Any:
    if isinstance(attn_mask, CausalBias):
        if is_causal:
            raise ValueError("Pass either a CausalBias or is_causal=True, not both.")
        lower_right = attn_mask.variant == CausalVariant.LOWER_RIGHT
        return Causal(k_len - q_len if lower_right else 0)
    if attn_mask is None:
        return _CAUSAL if is_causal else None
    report_gather("attn_mask", attn_mask, q_len, k_len)
    mask = replicate(attn_mask)
    if not is_causal:
        return mask
    seen = torch.ones(q_len, k_len, dtype=torch.bool, device=mask.device).tril_()
    return mask.where(seen, False if mask.dtype == torch.bool else -math.inf)


def _as_padding(mask: Tensor, q: Sharded, k_len: int) -> Any:
    """A bool mask that only hides keys as a built-in one, which fused kernels take.

    The host reads it once for all layers of a call. Any other mask is returned as it is.
    """
    call, shapes = q._context.call, [(q.size(0), 1, 1, k_len), (1, 1, 1, k_len)]
    if call is None or mask.dtype != torch.bool or mask.shape not in shapes:
        return mask
    if mask.is_meta or not mask.numel():
        return mask
    key = mask.data_ptr(), mask.stride(), shapes[0], len(mask), _compat.version(mask)
    if key not in call.paddings or mask.is_inference():  # which hides changes in place
        seen = mask[:, 0, 0].cpu().expand(q.size(0), -1)
        # While the mask is held, no other gets its address.
        keep(call.paddings, key, (None if seen.all() else Padding.of(seen), mask), _MOST_PADDINGS)
    return call.paddings[key][0]


def _with_dims(tensor: Tensor, ndim: int) -> Tensor:
    return tensor if tensor.ndim == ndim else tensor[(None,) * (ndim - tensor.ndim)]


def _one_batch_dim(tensor: Tensor, batch: torch.Size) -> Tensor:
    return tensor.expand(*batch, *tensor.shape[-3:]).flatten(0, -4)


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,  # they tune flex's own kernel, and change no result
    *,
    return_aux: Any = None,
) -> Any:
    """flex_attention on sharded tensors, and for any call in a graph that has a sharded input."""
    if not enable_gqa and query.size(-3) != key.size(-3):
        raise ValueError(
            f"query has {query.size(-3)} heads and key has {key.size(-3)}. "
            "Pass enable_gqa=True if query heads share key heads."
        )
    if return_aux is not None and (return_lse or return_aux.max_scores):
        raise NotImplementedError(
            "On sharded tensors, flex_attention returns only the lse beside its output. "
            "Pass return_aux=AuxRequest(lse=True), without max_scores or return_lse."
        )
    wanted = return_lse or (return_aux is not None and return_aux.lse)
    result = attention(
        query, key, value, block_mask, score_mod=score_mod, scale=scale, return_lse=wanted
    )
    if return_aux is None:
        return result
    out, lse = result if wanted else (result, None)
    return out, AuxOutput(lse=lse)


@patches.on_first_use
def _route_flex_attention() -> None:
    patches.route_flex_attention(Sharded, flex_attention)
