"""Attention states. ``(out, lse)`` over disjoint sets of keys merge exactly."""

import math

import torch
from torch import Tensor


def acc_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which partial results of ``dtype`` are added up."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def empty_state(q: Tensor, value_size: int) -> tuple[Tensor, Tensor]:
    """The state of queries that have seen no key."""
    dtype = acc_dtype(q.dtype)
    # Like torch's kernels, keep the memory order of q: the usual transpose back is then free.
    same_size = value_size == q.size(-1)
    shape = (*q.shape[:-1], value_size)
    out = torch.zeros_like(q, dtype=dtype) if same_size else q.new_zeros(shape, dtype=dtype)
    return out, q.new_full(q.shape[:-1], -math.inf, dtype=dtype)


def merge_into(out: Tensor, lse: Tensor, other_out: Tensor, other_lse: Tensor) -> None:
    """Adds another state to ``(out, lse)``. An empty row has an lse of -inf and zeros in out."""
    share = torch.sigmoid(other_lse - lse).masked_fill_(other_lse == -math.inf, 0)
    out.lerp_(other_out.to(out.dtype), share.unsqueeze(-1))
    lse.copy_(torch.logaddexp(lse, other_lse))
