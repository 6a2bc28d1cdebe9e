"""Merging stacks of attention states, in new tensors."""

import math
import operator
from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from dtensor_cp._kernels.interface import State
from dtensor_cp._kernels.triton import decode, launching


def needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def merged(states: list[State]) -> State:
    """The state over the keys of all ``states``."""
    if len(states) == 1:
        return states[0]
    return merge_stacks([out[None] for out, _ in states], [lse[None] for _, lse in states])


def merge_stacks(outs: Sequence[Tensor], lses: Sequence[Tensor], base: float = math.e) -> State:
    """The merged state. Each tensor stacks equally many states along its first dimension."""
    if launching.runs_on(outs[0]) and outs[0].numel() and not needs_grad(*outs, *lses):
        return decode.merge(outs, lses, math.log(base))
    out, lse = (parts[0] if len(parts) == 1 else torch.cat(list(parts)) for parts in (outs, lses))
    dtype, to_natural = torch.promote_types(out.dtype, lse.dtype), math.log(base)
    is_empty = lse == -math.inf
    all_empty = is_empty.all(0)
    top = lse.detach().amax(0).masked_fill(all_empty, 0).to(dtype)
    weights = ((lse.to(dtype) - top) * to_natural).exp()
    total = _sum_in_order(weights).masked_fill(all_empty, 1)
    shares = out.masked_fill(is_empty[..., None], 0) * (weights / total)[..., None]
    merged_lse = (top + total.log() / to_natural).masked_fill(all_empty, -math.inf)
    return _sum_in_order(shares).to(out.dtype), merged_lse.to(lse.dtype)


def _sum_in_order(stack: Tensor) -> Tensor:
    """The order of `Tensor.sum` depends on the number of threads, and ranks need the same bits."""
    return reduce(operator.add, stack.unbind())
