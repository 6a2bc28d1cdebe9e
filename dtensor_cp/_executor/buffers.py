"""Large tensors. On a CPU, faulting in a fresh one costs several times more than filling it."""

import ctypes
import mmap
import threading
from collections import deque
from functools import cache
from typing import Any

import torch
from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._states import wide

_WORTH_KEEPING = range(2**18, 2**25 + 1)  # bytes
_WORTH_HUGE_PAGES = 2**22  # bytes; a smaller tensor may hold no whole one
_kept: deque[torch.UntypedStorage] = deque(maxlen=4)  # a stage's tokens and results, out and in
_taking = threading.Lock()


def new_buffer(like: Tensor, size: int, dtype: torch.dtype | None = None) -> Tensor:
    """``like.new_empty``, for a message. It may have the memory of one that is gone."""
    nbytes = size * (dtype or like.dtype).itemsize
    if nbytes not in _WORTH_KEEPING or not _is_in_plain_memory(like):
        return _in_huge_pages(like.new_empty(size, dtype=dtype))
    with _taking:
        spare = [one for one in _kept if one.nbytes() >= nbytes and _compat.is_unused(one)]
        if spare:
            smallest = min(spare, key=torch.UntypedStorage.nbytes)
            return like.new_empty(0, dtype=dtype).set_(smallest, 0, (size,), (1,))
        buffer = _in_huge_pages(like.new_empty(size, dtype=dtype))
        _kept.append(buffer.untyped_storage())
        return buffer


def zeros_to_accumulate(like: Tensor) -> Tensor:
    return _in_huge_pages(torch.empty_like(like, dtype=wide(like.dtype))).zero_()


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
