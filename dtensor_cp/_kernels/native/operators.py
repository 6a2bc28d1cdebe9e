"""The compiled CPU kernels as torch operators."""

import struct
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._kernels.native import build

_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_TENSOR = struct.Struct("Q9q")
_TILE_SETTINGS, _DECODE_SETTINGS = struct.Struct("QqQQqqd"), struct.Struct("qd")
_OUT_OF_MEMORY = 1
_LONGEST_SPLIT = 2**13  # keys that are summed one block after another
_SHORTEST_SPLIT = 2**10  # that repays a thread
_OPERATORS = torch.library.Library("dtensor_cp", "FRAGMENT")


def reads(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether the kernels can take these. The first such call may compile them."""
    if _compat.simulated_device(q) == "cpu":
        return q.dtype in _DTYPES
    is_plain = type(q) is type(k) is type(v) is Tensor and q.is_cpu
    return is_plain and q.dtype in _DTYPES and build.kernels() is not None


def _operator(schema: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """As an operator, a kernel is seen by dispatch modes and the profiler, and gets real memory."""
    name = _OPERATORS.define(schema)
    _OPERATORS.impl(name, function, "CPU")
    return getattr(torch.ops.dtensor_cp, name).default


def _call(name: str, settings: bytes, *tensors: Tensor | None) -> None:
    """Runs a kernel. Its struct holds the settings, then a ``Tensor`` of tensors.h for each."""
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


def _attend(
    name: str, tiles: Tensor, spans: Tensor, slots: Tensor | None, scale: float, *tensors: Tensor
) -> None:
    """Adds all tiles of a stage, in place, to the running state or gradients."""
    table = tiles.data_ptr(), tiles.size(0), spans.data_ptr()
    places = (0, 0) if slots is None else (slots.data_ptr(), len(slots))
    _call(name, _TILE_SETTINGS.pack(*table, *places, torch.get_num_threads(), scale), *tensors)


def _split_states(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """``(outs, lses)`` in fp32, with a first dimension for the splits of the keys."""
    threads, length = torch.get_num_threads(), k.size(2)
    for_threads = min(-(-threads // (len(k) * k.size(1))), length // _SHORTEST_SPLIT)
    splits = max(for_threads, -(-length // _LONGEST_SPLIT))
    outs = q.new_empty((splits, *q.shape[:3], v.size(3)), dtype=torch.float32)
    lses = outs.new_empty(outs.shape[:-1])
    if bias is not None:
        bias = bias.expand(-1, -1, -1, length).float().contiguous().expand(*q.shape[:3], length)
    tensors = q, k, v, bias, outs.flatten(0, 1), lses.flatten(0, 1)
    _call("decode", _DECODE_SETTINGS.pack(threads, scale), *tensors)
    return outs, lses


_GIVEN = "Tensor tiles, Tensor spans, Tensor? slots, float scale, Tensor q, Tensor k, Tensor v"
attend_tiles = _operator(
    f"attend_tiles({_GIVEN}, Tensor(a!) out, Tensor(b!) lse) -> ()", partial(_attend, "attend")
)
attend_tiles_backward = _operator(
    f"attend_tiles_backward({_GIVEN}, Tensor out, Tensor lse, Tensor grad_out, Tensor? grad_lse, "
    "Tensor(a!) dq, Tensor(b!) dk, Tensor(c!) dv) -> ()",
    partial(_attend, "attend_backward"),
)
split_states = _operator(
    "split_states(Tensor q, Tensor k, Tensor v, Tensor? bias, float scale) -> (Tensor, Tensor)",
    _split_states,
)
