"""The running sums of a pass, from their start to their result. See Note [Lazy sums]."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from dtensor_cp._attention.buffers import zeros_to_accumulate
from dtensor_cp._core.states import acc_dtype, empty_state
from dtensor_cp._kernels.interface import RunningState, Sum
from dtensor_cp._kernels.triton import glue


def new_state(q: Tensor, value_size: int, is_lazy: bool) -> RunningState:
    if not is_lazy:
        out, lse = empty_state(q, value_size)
        return RunningState(Sum(out), lse)
    out = _in_order_of(q, value_size)
    return RunningState(_lazy([out])[0], glue.new_rows(q, torch.float32).fill_(-math.inf))


def new_gradients(tensors: Sequence[Tensor], is_lazy: bool) -> list[Sum]:
    if not is_lazy:
        return [Sum(zeros_to_accumulate(tensor)) for tensor in tensors]
    return _lazy([_in_order_of(tensor, tensor.size(3)) for tensor in tensors])


def result_of(total: Sum) -> Tensor:
    if total.counts is not None:
        glue.zero_the_rest(total)
    return total.value


def _in_order_of(like: Tensor, size: int) -> Tensor:
    """Like torch's kernels, keep the memory order: the usual transpose back is then free."""
    order = [*sorted(range(3), key=like.stride, reverse=True), 3]
    return torch.empty_permuted(
        (*like.shape[:3], size), order, dtype=like.dtype, device=like.device
    )


def _lazy(values: list[Tensor]) -> list[Sum]:
    shapes = [(*value.shape[:2], glue.aligned(value.size(2))) for value in values]
    sizes = list(map(math.prod, shapes))
    all_counts = values[0].new_zeros(sum(sizes), dtype=torch.int8).split(sizes)
    return [
        Sum(value, _wide_twin(value), counts.view(shape))
        for value, counts, shape in zip(values, all_counts, shapes, strict=True)
    ]


def _wide_twin(value: Tensor) -> Tensor:
    dtype = acc_dtype(value.dtype)
    return value if dtype == value.dtype else torch.empty_like(value, dtype=dtype)
