"""Attention from plain torch ops, a bounded chunk of scores at a time. It takes any input."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from dtensor_cp._core.seeds import derive_seed
from dtensor_cp._core.states import acc_dtype, empty_state, merge_into
from dtensor_cp._kernels.interface import Upstream
from dtensor_cp._kernels.tiled.kernel import Kernel, Scoring, TileGradients, TileState

# Scores in a chunk: on a CPU they should stay in cache, on an accelerator fill the device.
_CPU_SCORES, _DEVICE_SCORES = 2**19, 2**25


class Chunked(Kernel):
    def forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> TileState:
        out, lse = empty_state(q, v.size(-1))
        for rows, keys in _chunks(q, k, scoring.causal):
            q_c, k_c, v_c = _inputs(q, k, v, rows, keys)
            scores = _modified(_product(q_c, k_c.mT).mul_(scoring.scale), scoring, rows, keys)
            scores = _masked(scores, scoring, rows, keys)
            peak = scores.amax(-1, keepdim=True)
            peak.masked_fill_(peak == -math.inf, 0)
            weights = scores.sub_(peak).exp_()
            total = weights.sum(-1, keepdim=True)
            if scoring.dropout_p:
                weights.mul_(_dropout_factors(weights, scoring, rows, keys))
            chunk_out = _product(weights, v_c).div_(total.masked_fill(total == 0, 1))
            chunk_lse = (peak + total.log()).squeeze(-1)
            merge_into(out[:, :, rows], lse[:, :, rows], chunk_out, chunk_lse)
        return TileState(out, lse)

    def backward(
        self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, upstream: Upstream, saved: Any
    ) -> TileGradients:
        dtype = acc_dtype(q.dtype)
        dq, dk, dv, *d_learned = (
            torch.zeros_like(t, dtype=acc_dtype(t.dtype)) for t in (q, k, v, *scoring.learned)
        )
        d_bias = None
        if scoring.learned_bias and scoring.bias is not None:
            d_bias = torch.zeros_like(scoring.bias, dtype=dtype)
        grad_out = upstream.grad_out.to(dtype)
        baseline = (grad_out * upstream.out).sum(-1)
        if upstream.grad_lse is not None:
            baseline -= upstream.grad_lse

        for rows, keys in _chunks(q, k, scoring.causal):
            q_c, k_c, v_c = _inputs(q, k, v, rows, keys)
            raw = _product(q_c, k_c.mT).mul_(scoring.scale)
            with torch.enable_grad():
                modified = _modified(
                    raw.requires_grad_(bool(scoring.modifier)), scoring, rows, keys
                )
            scores = _masked(modified.detach(), scoring, rows, keys)
            weights = scores.sub_(upstream.lse[:, :, rows, None]).exp_()
            d_weights, kept = _product(grad_out[:, :, rows], v_c.mT), weights
            if scoring.dropout_p:
                factors = _dropout_factors(weights, scoring, rows, keys)
                d_weights, kept = d_weights.mul_(factors), weights * factors
            dv[:, :, keys] += _transposed_product(kept, grad_out[:, :, rows], k.size(1))
            d_scores = d_weights.sub_(baseline[:, :, rows, None]).mul_(weights)
            if d_bias is not None:
                target = _part(d_bias, rows, keys)
                target += d_scores.sum_to_size(target.shape)
            if scoring.modifier:
                if not modified.requires_grad:
                    continue
                d_scores, *parts = torch.autograd.grad(
                    modified, [raw, *scoring.learned], d_scores, materialize_grads=True
                )
                # The function may be undefined at a hidden pair, and 0 times NaN is NaN.
                d_scores = d_scores.masked_fill(weights == 0, 0)
                for total, part in zip(d_learned, parts, strict=True):
                    total += part
            dq[:, :, rows] += _product(d_scores, k_c)
            dk[:, :, keys] += _transposed_product(d_scores, q_c, k.size(1))
        return TileGradients(dq.mul_(scoring.scale), dk.mul_(scoring.scale), dv, d_bias, d_learned)


def _chunks(q: Tensor, k: Tensor, causal: bool) -> Iterator[tuple[slice, slice]]:
    budget = _CPU_SCORES if q.device.type == "cpu" else _DEVICE_SCORES
    area = max(budget // (q.size(0) * q.size(1)), 32 * 32)
    height = min(math.isqrt(area), q.size(2))
    width = area // height
    for top in range(0, q.size(2), height):
        bottom = min(top + height, q.size(2))
        end = bottom if causal else k.size(2)
        for left in range(0, end, width):
            yield slice(top, bottom), slice(left, min(left + width, end))


def _inputs(q: Tensor, k: Tensor, v: Tensor, rows: slice, keys: slice) -> list[Tensor]:
    return [t.to(acc_dtype(q.dtype)) for t in (q[:, :, rows], k[:, :, keys], v[:, :, keys])]


def _folded(tensor: Tensor, kv_heads: int) -> Tensor:
    """The query heads of a group as further rows, so that K/V need no repeating."""
    return tensor.reshape(tensor.size(0), kv_heads, -1, tensor.size(-1))


def _product(per_query: Tensor, per_kv_head: Tensor) -> Tensor:
    return (_folded(per_query, per_kv_head.size(1)) @ per_kv_head).view(*per_query.shape[:-1], -1)


def _transposed_product(weights: Tensor, per_query: Tensor, kv_heads: int) -> Tensor:
    return _folded(weights, kv_heads).mT @ _folded(per_query, kv_heads)


def _part(tensor: Tensor, rows: slice, keys: slice) -> Tensor:
    whole = slice(None)
    return tensor[
        :, :, whole if tensor.size(2) == 1 else rows, whole if tensor.size(3) == 1 else keys
    ]


def _modified(scores: Tensor, scoring: Scoring, rows: slice, keys: slice) -> Tensor:
    if scoring.modifier is None:
        return scores
    program, captured, (batches, heads, positions, key_positions) = scoring.modifier
    modified = program.evaluate(
        (batches, heads, positions[rows], key_positions[keys]), captured, scores
    )
    # A copy, since the next steps work in place and the function's backward may need its result.
    return modified.to(scores.dtype, memory_format=torch.contiguous_format, copy=True)


def _masked(scores: Tensor, scoring: Scoring, rows: slice, keys: slice) -> Tensor:
    if scoring.causal and keys.stop > rows.start + 1:
        ones = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device)
        scores.masked_fill_(ones.triu_(rows.start - keys.start + 1), -math.inf)
    if scoring.bias is not None:
        bias = _part(scoring.bias, rows, keys)
        scores = (
            scores.masked_fill_(~bias, -math.inf) if bias.dtype == torch.bool else scores.add_(bias)
        )
    if scoring.shift is not None:
        scores.sub_(_part(scoring.shift, rows, keys))
    return scores


def _dropout_factors(weights: Tensor, scoring: Scoring, rows: slice, keys: slice) -> Tensor:
    """0 for a dropped weight and 1 / (1 - p) for a kept one; the same in forward and backward."""
    keep = 1 - scoring.dropout_p
    generator = torch.Generator(weights.device)
    generator.manual_seed(derive_seed(scoring.seed, rows.start, keys.start))
    factors = weights.new_empty(weights.shape).bernoulli_(keep, generator=generator)
    return factors.div_(keep) if keep else factors


CHUNKED = Chunked()
