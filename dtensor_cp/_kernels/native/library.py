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


def call(name: str, settings: bytes, *tensors: Tensor | None) -> None:
    """The kernel's struct holds the settings, and then a ``Tensor`` of tensors.h for each."""
    fields = [settings]
    for tensor in tensors:
        if tensor is None:
            fields.append(bytes(_TENSOR.size))
            continue
        sizes, strides = tensor.shape, tensor.stride()
        if len(strides) == 3:
            sizes, strides = (*sizes, 1), (*strides, 1)  # type: ignore[assignment]
        fields.append(_TENSOR.pack(tensor.data_ptr(), _DTYPES[tensor.dtype], *sizes, *strides))
    status = getattr(build.kernels(), name)(b"".join(fields))
    if status == _OUT_OF_MEMORY:
        raise MemoryError("The CPU kernel got no memory for its buffers.")
    assert not status, "The kernel's tensors or tiles do not fit together."
