"""torch's fused CUDA kernels: cuDNN, flash and memory-efficient."""

import math
from contextlib import AbstractContextManager, nullcontext
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda as backends

from dtensor_cp import _compat
from dtensor_cp._compat.varlen import varlen_flash, varlen_flash_backward
from dtensor_cp._kernels.interface import (
    Gradients,
    Kernel,
    Scoring,
    State,
    Upstream,
    additive,
    trimmed,
    widened,
    with_empty_rows,
)
from dtensor_cp._random import seeded

# cuDNN builds a graph for each new shape, which a small tile does not repay.
_CUDNN_MIN_SIDE = 512


class Cudnn(Kernel):
    def accepts(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> bool:
        # cuDNN mishandles -inf in a bias, so partial tiles go to the efficient kernel.
        if scoring.bias is not None or min(q.size(2), k.size(2)) < _CUDNN_MIN_SIDE:
            return False
        return _torch_allows(backends.can_use_cudnn_attention, q, k, v, scoring)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> State:
        inputs = [tensor.contiguous() for tensor in (q, k, v)]
        with _dropout_state(q, scoring):
            out, lse, *lengths, seed, offset, _ = _compat.cudnn_attention(
                *inputs, None, True, scoring.dropout_p, scoring.causal, scale=scoring.scale
            )
        return State(out, lse.reshape(q.shape[:-1]), (lse.shape, seed, offset, lengths))

    def backward(
        self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, upstream: Upstream, saved: Any
    ) -> Gradients:
        lse_shape, seed, offset, lengths = saved
        # It wants the output and its gradient in the same memory order as the query.
        inputs = [t.contiguous() for t in (upstream.grad_out, q, k, v, upstream.out)]
        lse = upstream.lse.clone(memory_format=torch.contiguous_format).view(lse_shape)  # aligned
        options = (scoring.dropout_p, scoring.causal)
        grads = _compat.cudnn_attention_backward(
            *inputs, lse, seed, offset, None, *lengths, *options, scale=scoring.scale
        )
        return Gradients(*grads)


class Flash(Kernel):
    def accepts(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> bool:
        return scoring.bias is None and _torch_allows(
            backends.can_use_flash_attention, q, k, v, scoring, _common_head_size(q, v)
        )

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> State:
        inputs = [_aligned(tensor, _common_head_size(q, v)) for tensor in (q, k, v)]
        with _dropout_state(q, scoring):
            out, lse, *lengths, seed, offset, _ = _compat.cuda_flash(
                *inputs, scoring.dropout_p, scoring.causal, scale=scoring.scale
            )
        return State(out[..., : v.size(-1)], lse, (seed, offset, lengths))

    def backward(
        self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, upstream: Upstream, saved: Any
    ) -> Gradients:
        seed, offset, lengths = saved
        head_size = _common_head_size(q, v)
        inputs = [_aligned(t, head_size) for t in (upstream.grad_out, q, k, v, upstream.out)]
        options = (scoring.dropout_p, scoring.causal, seed, offset)
        grads = _compat.cuda_flash_backward(
            *inputs, upstream.lse.contiguous(), *lengths, *options, scale=scoring.scale
        )
        return trimmed(grads, q, v)


class Varlen(Flash):
    """The flash kernel, for many documents in one call. Its tokens are ``[all, heads, size]``."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> State:
        inputs, options = self._prepared(q, v, scoring, q, k, v)
        with _dropout_state(q, scoring):
            out, lse, *saved, _ = varlen_flash(*inputs, *options, False, scale=scoring.scale)
        lse = lse.view(q.size(1), q.size(0), -1).transpose(0, 1)
        return State(_by_head(out, q)[..., : v.size(-1)], lse, saved)

    def backward(
        self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, upstream: Upstream, saved: Any
    ) -> Gradients:
        inputs, options = self._prepared(q, v, scoring, upstream.grad_out, q, k, v, upstream.out)
        lse = upstream.lse.transpose(0, 1).contiguous().view(q.size(1), -1)
        grads = varlen_flash_backward(*inputs, lse, *options, *saved, scale=scoring.scale)
        return trimmed([_by_head(grad, q) for grad in grads], q, v)

    @staticmethod
    def _prepared(
        q: Tensor, v: Tensor, scoring: Scoring, *tensors: Tensor
    ) -> tuple[list[Tensor], tuple[Any, ...]]:
        flat = (tensor.transpose(1, 2).flatten(0, 1) for tensor in tensors)
        bounds, longest = _bounds(scoring.documents, q.size(0), q.device), max(scoring.documents)
        options = bounds, bounds, longest, longest, scoring.dropout_p, scoring.causal
        return [_aligned(tensor, _common_head_size(q, v)) for tensor in flat], options


def _by_head(flat: Tensor, q: Tensor) -> Tensor:
    return flat.unflatten(0, (q.size(0), -1)).transpose(1, 2)


@lru_cache(maxsize=256)
@_compat.bookkeeping
def _bounds(lengths: tuple[int, ...], batch: int, device: torch.device) -> Tensor:
    return torch.tensor([0, *accumulate(lengths * batch)], dtype=torch.int32, device=device)


class Efficient(Kernel):
    """Takes fp32 and a bias, but no grouped heads: K/V heads are repeated for it."""

    def accepts(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> bool:
        if scoring.bias is not None and scoring.bias.dtype not in (torch.bool, q.dtype):
            return False  # it would round the bias
        can_use, head_size = backends.can_use_efficient_attention, _common_head_size(q, v)
        return _torch_allows(can_use, q, k, v, scoring, head_size, kv_heads=q.size(1))

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> State:
        inputs, bias = self._prepared(q, k, v, scoring)
        with _dropout_state(q, scoring):
            out, lse, seed, offset = _compat.efficient_attention(
                *inputs, bias, True, scoring.dropout_p, scoring.causal, scale=scoring.scale
            )
        saved = (lse.size(-1), seed, offset)  # the lse comes padded
        return with_empty_rows(out[..., : v.size(-1)], lse[..., : q.size(2)], bias, saved)

    def backward(
        self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, upstream: Upstream, saved: Any
    ) -> Gradients:
        padded_rows, seed, offset = saved
        inputs, bias = self._prepared(q, k, v, scoring)
        # It assumes that the output lies in memory as [batch, rows, heads, head_dim].
        grad_out, out = (
            widened(t, inputs[0].size(-1)).transpose(1, 2).contiguous().transpose(1, 2)
            for t in (upstream.grad_out, upstream.out)
        )
        lse = F.pad(upstream.lse, (0, padded_rows - q.size(2)), value=math.inf).contiguous()
        options = (seed, offset, scoring.dropout_p, [True, True, True, False], scoring.causal)
        dq, dk, dv, _ = _compat.efficient_attention_backward(
            grad_out, *inputs, bias, out, lse, *options, scale=scoring.scale
        )
        if k.size(1) != q.size(1):
            dk, dv = (g.unflatten(1, (k.size(1), -1)).sum(2, dtype=torch.float32) for g in (dk, dv))
        return trimmed((dq, dk, dv), q, v)

    @staticmethod
    def _prepared(
        q: Tensor, k: Tensor, v: Tensor, scoring: Scoring
    ) -> tuple[list[Tensor], Tensor | None]:
        if (group := q.size(1) // k.size(1)) > 1:
            k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
        inputs = [_aligned(tensor, _common_head_size(q, v)) for tensor in (q, k, v)]
        if scoring.bias is None:
            return inputs, None
        keys = k.size(2)
        bias = additive(scoring.bias, q.dtype).expand(-1, -1, -1, keys)
        # Each row of the bias must start at an aligned address.
        rows = bias.new_empty((*bias.shape[:-1], keys + -keys % 16))[..., :keys].copy_(bias)
        return inputs, rows.expand(*q.shape[:-1], keys)


CUDNN, FLASH, VARLEN, EFFICIENT = Cudnn(), Flash(), Varlen(), Efficient()


@cache
def fastest_first(device: torch.device) -> list[Kernel]:
    """cuDNN uses the instructions that came with Hopper; torch's flash kernel does not."""
    if torch.cuda.get_device_capability(device) >= (9, 0):
        return [CUDNN, FLASH, EFFICIENT]
    return [FLASH, CUDNN, EFFICIENT]


def _common_head_size(q: Tensor, v: Tensor) -> int:
    size = max(q.size(-1), v.size(-1))
    return size + -size % 8


def _aligned(tensor: Tensor, head_size: int) -> Tensor:
    tensor = widened(tensor, head_size)
    if any(step % 8 for step in (tensor.storage_offset(), *tensor.stride()[:-1])):
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor


def _torch_allows(
    can_use: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scoring: Scoring,
    head_size: int | None = None,
    kv_heads: int | None = None,
) -> bool:
    """Asks about the inputs as the kernel will get them, and about its backward pass too."""
    if scoring.scale <= 0:
        return False
    heads = q.size(1), kv_heads or k.size(1), kv_heads or v.size(1)
    with torch.inference_mode(False), torch.enable_grad():
        q, k, v = (
            _probe(t, (t.size(0), n, t.size(2), head_size or t.size(3)))
            for t, n in zip((q, k, v), heads, strict=True)
        )
        options = scoring.dropout_p, scoring.causal, heads[0] != heads[1]
        return can_use(backends.SDPAParams(q, k, v, None, *options))


def _probe(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    return like.new_empty(shape[-1]).expand(shape).requires_grad_()


def _dropout_state(q: Tensor, scoring: Scoring) -> AbstractContextManager[None]:
    return seeded(q.device, scoring.seed) if scoring.dropout_p else nullcontext()
