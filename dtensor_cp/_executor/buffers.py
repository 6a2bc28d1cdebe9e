"""Memory for messages. On a CPU, faulting in a fresh buffer costs more than filling it."""

import ctypes
import mmap
from functools import cache
from typing import Any

import torch
from torch import Tensor

_WORTH_HUGE_PAGES = 2**25  # bytes; malloc recycles smaller buffers, but never these


def new_buffer(like: Tensor, size: int, dtype: torch.dtype | None = None) -> Tensor:
    """``like.new_empty``, with a hint to Linux to back it with huge pages."""
    buffer = like.new_empty(size, dtype=dtype)
    is_large = type(buffer) is Tensor and buffer.nbytes >= _WORTH_HUGE_PAGES and buffer.is_cpu
    if is_large and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -buffer.data_ptr() % mmap.PAGESIZE
        start = ctypes.c_void_p(buffer.data_ptr() + skipped)
        _libc().madvise(start, ctypes.c_size_t(buffer.nbytes - skipped), mmap.MADV_HUGEPAGE)
    return buffer


@cache
def _libc() -> Any:
    return ctypes.CDLL(None)
