"""Our attention in place of a model's attention function, where that is known to be plain."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from dtensor_cp._core.runs import runs_of
from dtensor_cp._decode.layer import SEQ, decode_over_shards
from dtensor_cp._integrations.transformers.lazy import CachedTensor, LazyMask
from dtensor_cp._integrations.transformers.recognition import as_plain_attention
from dtensor_cp._integrations.transformers.relative_bias import as_matrix, as_score_mod, is_table
from dtensor_cp._integrations.transformers.tracing import PlainAttention
from dtensor_cp._kernels.interface import Scores
from dtensor_cp._ops.attention import autocasted, sharded_attention
from dtensor_cp._tensor.deferred import as_sharded
from dtensor_cp._tensor.sharded import Sharded, replicate
from dtensor_cp.masks._base import Kind, Mask, Tile, Tiles
from dtensor_cp.masks._causal import Causal
from dtensor_cp.masks._documents import documents

PACKING = "_dtensor_cp_packing"  # the keyword under which a layer passes its `PackedCall` on


@dataclass
class PackedCall:
    """The documents of a call that stands for one call for each."""

    lengths: list[int]
    ends: Tensor  # the cumulative lengths, as the layer got them
    is_applied: bool = False


def route_attention(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls our attention if a stand-in shows that the call is split, and else ``original``."""
    if PACKING in kwargs:
        return _attend_packed(original, kwargs.pop(PACKING), *args, **kwargs)
    if len(args) == 5 and is_table(kwargs.get("position_bias"), args[1], args[2]):
        return _attend_with_table(original, *args, **kwargs)
    if len(args) == 5 - ("attention_mask" in kwargs) and isinstance(args[2], CachedTensor):
        return _decode(original, *args, **kwargs)
    if len(args) == 5 and isinstance(args[4], LazyMask):
        return _attend(original, *args, **kwargs)
    if len(args) == 4 and isinstance(kwargs.get("attention_mask"), LazyMask):
        lazy = kwargs.pop("attention_mask")
        return _attend(original, *args, lazy, **kwargs)
    if len(args) == 5 - ("attention_mask" in kwargs) and _is_step_over_shards(*args[1:4]):
        return _decode(original, *args, **kwargs)
    return original(*args, **kwargs)


def _is_step_over_shards(q: Any, k: Any, v: Any) -> bool:
    """Whether replicated queries meet keys that were computed from a sharded cache."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or type(q) is not Tensor:
        return False
    are_sharded = isinstance(k, Sharded) and isinstance(v, Sharded)
    return are_sharded and k._split == v._split and k._split.dim == SEQ and k.dtype == v.dtype


@torch.compiler.disable
def _attend(
    original: Callable[..., Any],
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lazy: LazyMask,
    **options: Any,
) -> Any:
    ours = any(isinstance(tensor, Sharded) for tensor in (q, k, v)) and lazy.dense is None
    plain = as_plain_attention(original, module, (q, k, v, lazy), options) if ours else None
    if plain is None:
        return original(module, q, k, v, lazy if lazy.dense is None else lazy.dense, **options)
    # Only an additive mask needs `_FullyMaskedRows`, and sinks take all the weight of those rows.
    is_additive = lazy.dtype != torch.bool and plain.sinks is None
    if is_additive:
        out = _with_masked_rows(q, k, v, lazy, plain)
    else:
        out = _attention(q, k, v, lazy.mask, plain)[0]
    return out.transpose(1, 2).contiguous(), None


@torch.compiler.disable
def _attend_packed(
    original: Callable[..., Any],
    packing: PackedCall,
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Any = None,
    **options: Any,
) -> Any:
    total = sum(packing.lengths)
    packing.is_applied = attention_mask is None and q.size(2) == k.size(2) == total
    if not packing.is_applied:
        return original(module, q, k, v, attention_mask, **options)
    if (plain := as_plain_attention(original, module, (q, k, v, None), options)) is None:
        each = zip(*(x.split(packing.lengths, 2) for x in (q, k, v)), strict=True)
        return torch.cat([original(module, *one, None, **options)[0] for one in each], 1), None
    out = _attention(q, k, v, documents(packing.lengths, causal=False), plain)[0]
    return out.transpose(1, 2).contiguous(), None


@torch.compiler.disable
def _attend_with_table(
    original: Callable[..., Any],
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any,
    position_bias: Tensor,
    **options: Any,
) -> Any:
    """Attention with T5's bias. See Note [A bias by distance]."""
    is_sdpa, plain = original is sdpa_attention_forward, None
    # Both of these add the bias to the scaled scores.
    is_known = is_sdpa or getattr(original, "__module__", None) == type(module).__module__
    is_lazy = isinstance(mask, LazyMask) and mask.dense is None
    if is_known and (is_lazy or (mask is None and is_sdpa)):
        plain = as_plain_attention(
            original, module, (q, k, v, mask), options | {"is_causal": False}
        )
    if plain is None or plain.softcap is not None or plain.sinks is not None:
        bias = as_matrix(position_bias, q, k)
        return original(module, q, k, v, mask, position_bias=bias, **options)
    add_bias = as_score_mod(position_bias, q.size(2))
    if is_lazy:
        # SDPA's function writes the lowest number over the bias, and eager's adds it.
        out = _with_masked_rows(q, k, v, mask, plain, add_bias, None if is_sdpa else add_bias)
    else:
        is_causal = options.get("is_causal")
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        seen = Causal() if is_causal and q.size(2) > 1 else None
        out = _attention(q, k, v, seen, plain, add_bias)[0]
    return out.transpose(1, 2).contiguous(), None


def _with_masked_rows(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lazy: LazyMask,
    plain: PlainAttention,
    add_bias: Callable[..., Tensor] | None = None,
    add_bias_if_masked: Callable[..., Tensor] | None = None,
) -> Tensor:
    """Attention under an additive mask. See `_FullyMaskedRows`."""
    search = lazy.fully_masked_rows is None
    out, lse = _attention(q, k, v, lazy.mask, plain, add_bias, return_lse=search)
    if lse is not None:
        lazy.fully_masked_rows = _FullyMaskedRows.of(replicate(lse[:, 0].isneginf()))
    if (rows := lazy.fully_masked_rows) is not None and rows.tiles(0, k.size(2)):
        out = out + _attention(q, k, v, rows, plain, add_bias_if_masked, uniform=True)[0]
    return out


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | None,
    plain: PlainAttention,
    add_bias: Callable[..., Tensor] | None = None,
    return_lse: bool = False,
    uniform: bool = False,
) -> tuple[Tensor, Tensor | None]:
    cap = plain.softcap

    def score_mod(score: Tensor, *indices: Tensor) -> Tensor:
        score = score if cap is None else torch.tanh(score / cap) * cap
        score = score if add_bias is None else add_bias(score, *indices)
        return score - score.detach() if uniform else score

    with plain.profiled():
        return sharded_attention(
            q,
            k,
            v,
            mask,
            score_mod if uniform or add_bias or cap is not None else None,
            plain.scale,
            dropout_p=plain.dropout_p,
            return_lse=return_lse,
            sinks=plain.sinks,
            detach_lse=True,  # a checkpoint's recomputation does not ask for it
        )


@dataclass(frozen=True)
class _FullyMaskedRows(Mask):
    """The rows that the real mask hides all keys from. Here they see every key.

    Eager attention hides a key by adding the lowest finite number. A padded query that sees no key
    then averages over all of them, and with left padding the loss reads one such row.
    """

    rows: tuple[tuple[int, tuple[int, int]], ...]  # each a batch row and a run

    @classmethod
    def of(cls, flags: Tensor) -> "_FullyMaskedRows":
        by_batch = (runs_of(row.nonzero().flatten()) for row in flags.cpu())
        return cls(tuple((batch, run) for batch, runs in enumerate(by_batch) for run in runs))

    def tiles(self, q_len: int, k_len: int) -> Tiles:
        return Tiles(Tile(run, (0, k_len), Kind.FULL, batch=batch) for batch, run in self.rows)


@torch.compiler.disable
def _decode(
    original: Callable[..., Any],
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Any,
    **options: Any,
) -> Any:
    """Attention in a decoding step: every rank has all queries, and its own cached keys."""
    mask = attention_mask.built() if isinstance(attention_mask, LazyMask) else attention_mask
    is_cached = isinstance(k, CachedTensor) and isinstance(v, CachedTensor) and _are_pair(k, v)
    if not is_cached:
        k, v = as_sharded(k), as_sharded(v)
    is_ours = is_cached or _is_step_over_shards(q, k, v)
    if mask is None:  # Transformers leaves out a mask that hides nothing from one query
        is_ours = is_ours and q.size(SEQ) == 1
    else:
        is_ours = (
            is_ours and type(mask) is Tensor and mask.ndim == 4 and mask.size(3) >= k.size(SEQ)
        )
    is_ours = is_ours and not options.get("output_attentions")
    plain = as_plain_attention(original, module, (q, k, v, mask), options) if is_ours else None
    if plain is None or plain.dropout_p:
        return original(module, q, as_sharded(k), as_sharded(v), mask, **options)

    start = k.start if isinstance(k, CachedTensor) else 0
    sinks, dtype = plain.sinks, autocasted(q).dtype
    q = replicate(q).to(k.dtype)
    if mask is not None and mask.dtype != torch.bool and sinks is None:
        q, mask = _unmask_empty_rows(q, mask)

    def mask_at(positions: Tensor) -> Tensor | None:
        return None if mask is None else mask.index_select(3, positions - start)

    scores = Scores(plain.scale, plain.softcap)
    with plain.profiled():
        if isinstance(k, CachedTensor):
            out = k.layer.decode(q, start, mask_at, scores, sinks)
        else:
            out = decode_over_shards(q, k, v, mask_at, scores, sinks)
    return out.to(dtype).transpose(1, 2).contiguous(), None


def _are_pair(k: CachedTensor, v: CachedTensor) -> bool:
    is_current = k.layer is v.layer and k.start + k.size(SEQ) == k.layer.length
    is_untouched = k.sharded is None and v.sharded is None
    return is_current and is_untouched and k.is_keys and not v.is_keys and k.dtype == v.dtype


def _unmask_empty_rows(q: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Makes queries that see no key average over all keys, as `_FullyMaskedRows` explains."""
    lowest = mask == torch.finfo(mask.dtype).min
    is_empty = lowest.all(-1, keepdim=True)
    return q.masked_fill(is_empty, 0), mask.masked_fill(lowest, -math.inf).masked_fill(is_empty, 0)
