"""On a CPU, faulting in a fresh tensor costs several times more than filling it."""

import ctypes
import mmap
from functools import cache
from typing import Any

import torch
from torch import Tensor

from dtensor_cp._states import wide

_WORTH_HUGE_PAGES = 2**22  # bytes; a smaller tensor may hold no whole one


def new_buffer(like: Tensor, size: int, dtype: torch.dtype | None = None) -> Tensor:
    buffer = like.new_empty(size, dtype=dtype)
    return _in_huge_pages(buffer) if _is_large(buffer) else buffer


def zeros_to_accumulate(like: Tensor) -> Tensor:
    dtype = wide(like.dtype)
    if _is_large(like):
        return _in_huge_pages(torch.empty_like(like, dtype=dtype)).zero_()
    return torch.zeros_like(like, dtype=dtype)


def _is_large(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.nbytes >= _WORTH_HUGE_PAGES and tensor.is_cpu


def _in_huge_pages(fresh: Tensor) -> Tensor:
    """It is only a hint to Linux."""
    if hasattr(mmap, "MADV_HUGEPAGE") and type(fresh) is Tensor:
        skipped = -fresh.data_ptr() % mmap.PAGESIZE
        start = ctypes.c_void_p(fresh.data_ptr() + skipped)
        _libc().madvise(start, ctypes.c_size_t(fresh.nbytes - skipped), mmap.MADV_HUGEPAGE)
    return fresh


@cache
def _libc() -> Any:
    return ctypes.CDLL(None)
