"""Memory for a pass: its messages, and its running sums (see Note [Lazy sums]).

On a CPU, faulting in a large fresh tensor costs several times more than filling it.
"""

import ctypes
import math
import mmap
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._core.states import acc_dtype, empty_state
from dtensor_cp._kernels.interface import RunningState, Sum
from dtensor_cp._kernels.triton import glue

_WORTH_KEEPING = range(2**18, 2**25 + 1)  # bytes
_WORTH_HUGE_PAGES = 2**22  # bytes; a smaller tensor may hold no whole one
_Pool = deque[torch.UntypedStorage]
_kept = _Pool(maxlen=4)  # a stage's tokens and results, out and in
_kept_for_a_pass: ContextVar[_Pool | None] = ContextVar("kept_for_a_pass", default=None)
_taking = threading.Lock()


def new_buffer(like: Tensor, size: int, dtype: torch.dtype | None = None) -> Tensor:
    """``like.new_empty``, for a message. It may have the memory of one that is gone."""
    nbytes = size * (dtype or like.dtype).itemsize
    pool = _kept if nbytes < _WORTH_KEEPING.stop else _kept_for_a_pass.get()
    if pool is None or nbytes < _WORTH_KEEPING.start or not _is_in_plain_memory(like):
        return _in_huge_pages(like.new_empty(size, dtype=dtype))
    with _taking:
        spare = [one for one in pool if one.nbytes() >= nbytes and _compat.is_unused(one)]
        if spare:
            smallest = min(spare, key=torch.UntypedStorage.nbytes)
            return like.new_empty(0, dtype=dtype).set_(smallest, 0, (size,), (1,))
        if pool is not _kept:
            _drop_unused(pool)  # they would add to the peak
        buffer = _in_huge_pages(like.new_empty(size, dtype=dtype))
        pool.append(buffer.untyped_storage())
        return buffer


@contextmanager
def one_pass() -> Iterator[None]:
    """Within it, stages also hand on the messages that are too large to keep between calls."""
    token = _kept_for_a_pass.set(_Pool())
    try:
        yield
    finally:
        _kept_for_a_pass.reset(token)


def _drop_unused(pool: _Pool) -> None:
    in_use = [one for one in pool if not _compat.is_unused(one)]
    pool.clear()
    pool.extend(in_use)


def zeros_to_accumulate(like: Tensor) -> Tensor:
    return _in_huge_pages(torch.empty_like(like, dtype=acc_dtype(like.dtype))).zero_()


def _is_in_plain_memory(tensor: Tensor) -> bool:
    """Whether it is a CPU tensor, and no dispatch mode counts or fakes allocations."""
    return type(tensor) is Tensor and tensor.is_cpu and not _compat.has_dispatch_modes()


def _in_huge_pages(fresh: Tensor) -> Tensor:
    """Asks Linux to back a large tensor with huge pages."""
    is_large = type(fresh) is Tensor and fresh.nbytes >= _WORTH_HUGE_PAGES
    if is_large and _is_in_plain_memory(fresh) and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -fresh.data_ptr() % mmap.PAGESIZE
        start = ctypes.c_void_p(fresh.data_ptr() + skipped)
        _libc().madvise(start, ctypes.c_size_t(fresh.nbytes - skipped), mmap.MADV_HUGEPAGE)
    return fresh


@cache
def _libc() -> Any:
    return ctypes.CDLL(None)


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
    """An empty tensor in the memory order of ``like``, so the usual transpose back is free."""
    order = [*sorted(range(3), key=like.stride, reverse=True), 3]
    return torch.empty_permuted(
        (*like.shape[:3], size), order, dtype=like.dtype, device=like.device
    )


def _lazy(values: list[Tensor]) -> list[Sum]:
    shapes = [(*value.shape[:2], glue.aligned(value.size(2))) for value in values]
    sizes = list(map(math.prod, shapes))
    all_counts = values[0].new_zeros(sum(sizes), dtype=torch.int8).split(sizes)
    sums = []
    for value, counts, shape in zip(values, all_counts, shapes, strict=True):
        dtype = acc_dtype(value.dtype)
        wide = value if dtype == value.dtype else torch.empty_like(value, dtype=dtype)
        sums.append(Sum(value, wide, counts.view(shape)))
    return sums
