"""Hands tensors to the compiled kernels."""

import struct
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dtensor_cp._kernels.native import build

_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_TENSOR = struct.Struct("Q9q")
_OUT_OF_MEMORY = 1
_OPERATORS = torch.library.Library("dtensor_cp", "FRAGMENT")


def reads(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether the kernels can take these. The first such call may compile them."""
    is_plain = type(q) is type(k) is type(v) is Tensor and q.is_cpu
    return is_plain and q.dtype in _DTYPES and build.kernels() is not None


def operator(schema: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """As an operator, a kernel is seen by dispatch modes and the profiler, and gets real memory."""
    name = _OPERATORS.define(schema)
    _OPERATORS.impl(name, function, "CPU")
    return getattr(torch.ops.dtensor_cp, name).default


def check_shapes(q: Tensor, k: Tensor, v: Tensor) -> None:
    """Callers have made sure of these. A kernel would touch other memory if one failed."""
    (batch, heads, _, size), (kv_batch, kv_heads, keys, key_size) = q.shape, k.shape
    assert v.shape[:3] == (kv_batch, kv_heads, keys) and (batch, size) == (kv_batch, key_size)
    assert not heads % kv_heads


def described(tensor: Tensor | None) -> bytes:
    """The ``Tensor`` of tensors.h. Three dimensions get a fourth."""
    if tensor is None:
        return bytes(_TENSOR.size)
    shape, strides = tensor.shape, tensor.stride()
    if len(strides) == 3:
        return _TENSOR.pack(tensor.data_ptr(), _DTYPES[tensor.dtype], *shape, 1, *strides, 1)
    return _TENSOR.pack(tensor.data_ptr(), _DTYPES[tensor.dtype], *shape, *strides)


def call(name: str, *fields: bytes) -> None:
    status = getattr(build.kernels(), name)(b"".join(fields))
    if status == _OUT_OF_MEMORY:
        raise MemoryError("The CPU kernel got no memory for its buffers.")
    assert not status, "A tile lies outside its tensors."
