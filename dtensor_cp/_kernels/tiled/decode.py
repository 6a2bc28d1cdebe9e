"""Decoding with plain torch ops. Grouped heads become rows, so a key is read once."""

import math
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._core.states import acc_dtype, empty_state
from dtensor_cp._kernels.interface import State
from dtensor_cp._kernels.merging import merged

_SCORES_IN_PIECE = 2**22
_WIDENED_IN_PIECE = 2**20  # on the CPU, elements of half-precision keys: their copy stays in cache
_LONG_ROW = 2**18  # elements of keys from which a batch row, or a head, repays calls of its own
_KEYS_IN_BAG = 256


def state_from_torch_ops(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, cap: float | None
) -> State:
    with torch.autocast(q.device.type, enabled=False):
        q = q.to(acc_dtype(q.dtype)) * scale
        if len(q) == 1 or k[0].numel() < _LONG_ROW:
            return _in_pieces(q, k, v, mask, cap)
        masks = [None] * len(q) if mask is None else mask.expand(len(q), -1, -1, -1).split(1)
        rows = zip(q.split(1), k.split(1), v.split(1), masks, strict=True)
        outs, lses = map(torch.cat, zip(*(_in_pieces(*r, cap) for r in rows), strict=True))
        return outs, lses


def _in_pieces(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, cap: float | None) -> State:
    """The state, a bounded piece of the keys at a time. Hidden keys at either end are skipped."""
    first, stop = 0, k.size(2)
    if mask is not None and q.is_cpu:
        seen = (~_hidden(mask)).flatten(0, 2).any(0).nonzero()
        if not len(seen):
            return empty_state(q, v.size(3))
        first, stop = int(seen[0]), int(seen[-1]) + 1
    size = _SCORES_IN_PIECE // math.prod(q.shape[:-1])
    if k.dtype != q.dtype and q.is_cpu:
        size = min(size, _WIDENED_IN_PIECE // max(k[:, :, 0].numel(), 1))
    size = max(size, _KEYS_IN_BAG)
    states: list[State] = []
    for start in range(first, stop, size):
        keys = slice(start, min(start + size, stop))
        piece = None if mask is None else mask[..., keys]
        states.append(_piece(q, k[:, :, keys].to(q.dtype), v[:, :, keys].to(q.dtype), piece, cap))
        if len(states) * states[0][0].numel() > _SCORES_IN_PIECE:
            states = [merged(states)]
    return merged(states)


def _piece(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, cap: float | None) -> State:
    folded = q.reshape(*k.shape[:2], q.size(1) // k.size(1) * q.size(2), q.size(3))
    scores = _products(folded, k).view(*q.shape[:-1], -1)
    if cap is not None:
        scores.div_(cap).tanh_().mul_(cap)
    if mask is not None:
        scores = scores if mask.dtype == torch.bool else scores.add_(mask)
        scores.masked_fill_(_hidden(mask), -math.inf)
    top = scores.amax(-1, keepdim=True).clamp_(min=torch.finfo(q.dtype).min)
    weights = scores.sub_(top).exp_()
    total = weights.sum(-1, keepdim=True)
    weights = weights.view(*folded.shape[:-1], -1)
    out = _weighted_sums(weights, v)
    if mask is not None and not (q.is_cpu and out.isfinite().all()):
        unseen = _hidden(mask).flatten(1, 2).all(1)[:, None, :, None]
        out = _weighted_sums(weights, v.masked_fill(unseen, 0))
    # The largest weight is 1, so only an empty row has a total below that.
    out = out.view(*q.shape[:-1], -1) / total.clamp(min=1)
    return out, total.log_().add_(top).squeeze(-1)


def _hidden(mask: Tensor) -> Tensor:
    return ~mask if mask.dtype == torch.bool else mask == -math.inf


def _products(rows: Tensor, k: Tensor) -> Tensor:
    """``rows @ k.mT``. With few rows, a CPU's BLAS streams the keys faster as the left operand."""
    if rows.is_cpu and rows.size(2) <= 8:
        return (k @ rows.mT).mT.contiguous()
    return rows @ k.mT


def _weighted_sums(weights: Tensor, v: Tensor) -> Tensor:
    """``weights @ v``. For one row, the embedding kernel beats BLAS: it prefetches."""
    head = v[0, 0]
    is_long = head.numel() >= _LONG_ROW and head.is_contiguous()
    if not (is_long and v.is_cpu and v.dtype == torch.float32 and weights.size(2) == 1):
        return weights @ v
    keys, starts = _bags(len(head))
    sums = [
        F.embedding_bag(keys, values, starts, mode="sum", per_sample_weights=own[0]).sum(0)
        for row_weights, row_values in zip(weights, v, strict=True)
        for own, values in zip(row_weights, row_values, strict=True)
    ]
    return torch.stack(sums).view(*weights.shape[:-1], -1)


@lru_cache(maxsize=4)
@_compat.outside_modes
def _bags(length: int) -> tuple[Tensor, Tensor]:
    keys = torch.arange(length, dtype=torch.int32, device="cpu")
    return keys, keys[::_KEYS_IN_BAG].clone()
