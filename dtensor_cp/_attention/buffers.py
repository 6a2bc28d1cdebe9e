"""Large tensors. On a CPU, faulting in a fresh one costs several times more than filling it."""

import ctypes
import mmap
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._core.states import acc_dtype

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
    """A dispatch mode may be counting allocations, or faking them."""
    return type(tensor) is Tensor and tensor.is_cpu and not _compat.has_dispatch_modes()


def _in_huge_pages(fresh: Tensor) -> Tensor:
    """It is only a hint to Linux."""
    is_large = type(fresh) is Tensor and fresh.nbytes >= _WORTH_HUGE_PAGES
    if is_large and _is_in_plain_memory(fresh) and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -fresh.data_ptr() % mmap.PAGESIZE
        start = ctypes.c_void_p(fresh.data_ptr() + skipped)
        _libc().madvise(start, ctypes.c_size_t(fresh.nbytes - skipped), mmap.MADV_HUGEPAGE)
    return fresh


@cache
def _libc() -> Any:
    return ctypes.CDLL(None)
