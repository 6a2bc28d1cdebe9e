"""When and how the Triton kernels are launched. Triton is imported only for a CUDA tensor."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

_MERGE_TILE = 2048  # elements of the output for each program
_KEY_TILE_BYTES = 2**14
_MIN_KEYS_IN_SPLIT = 256
_PROGRAMS_FOR_EACH_PROCESSOR = 4
_MIN_DOT_SIDE = 16
_MAX_HEAD_DIM = 256


def runs_on(tensor: Tensor) -> bool:
    return tensor.is_cuda and _supports(tensor.device)


@cache
def _supports(device: torch.device) -> bool:
    return find_spec("triton") is not None and torch.cuda.get_device_capability(device) >= (8, 0)


def merge(outs: Sequence[Tensor], lses: Sequence[Tensor], log_base: float) -> tuple[Tensor, Tensor]:
    """As `merge_stacks`, in one launch that reads each buffer where it lies."""
    depth, *shape, head_dim = outs[0].shape
    rows = math.prod(shape)
    outs, lses = _with_one_stride(outs), _with_one_stride(lses)
    out, lse = outs[0].new_empty((*shape, head_dim)), lses[0].new_empty(shape)
    columns = min(_power_of_two(head_dim), _MERGE_TILE)
    block_rows = min(_MERGE_TILE // columns, 64)
    _launch(
        "merge",
        (-(-rows // block_rows), -(-head_dim // columns)),
        *(out, lse, tuple(outs), tuple(lses)),
        *(depth, outs[0].stride(0), lses[0].stride(0), rows, head_dim),
        LOG_BASE=log_base,
        DOUBLE=torch.float64 in (out.dtype, lse.dtype),
        ROWS=block_rows,
        COLUMNS=columns,
    )
    return out, lse


def _with_one_stride(stacks: Sequence[Tensor]) -> Sequence[Tensor]:
    alike = len(stacks[0]) == 1 or len({stack.stride(0) for stack in stacks}) == 1
    if alike and all(stack[0].is_contiguous() for stack in stacks):
        return stacks
    return [stack.contiguous() for stack in stacks]


def attends(q: Tensor, v: Tensor) -> bool:
    fits = q.dtype != torch.float64 and 0 < q.size(3) <= _MAX_HEAD_DIM >= v.size(3)
    return fits and runs_on(q)


def split_states(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor]:
    """A stack of fp32 states, one for each split of the keys. ``bias`` is additive."""
    batch, heads, queries, head_dim = q.shape
    _, kv_heads, keys, value_dim = v.shape
    rows = heads // kv_heads * queries
    widths = [max(_power_of_two(size), _MIN_DOT_SIDE) for size in (head_dim, value_dim)]
    block_rows = min(max(_power_of_two(rows), _MIN_DOT_SIDE), 32)
    block_keys = min(_KEY_TILE_BYTES // (max(widths) * k.element_size()), 128)
    programs = batch * kv_heads * -(-rows // block_rows)
    wanted = -(-_PROGRAMS_FOR_EACH_PROCESSOR * _processors(q.device) // programs)
    # A power of two, so that a growing cache seldom needs the kernel compiled again.
    split_keys = max(_power_of_two(keys // wanted + 1) // 2, _MIN_KEYS_IN_SPLIT)
    splits = -(-keys // split_keys)

    lse = q.new_empty((splits, batch, heads, queries), dtype=torch.float32)
    out = lse.new_empty((*lse.shape, value_dim))
    spread = q if bias is None else bias.expand(batch, heads, queries, keys)
    _launch(
        "attend",
        (programs, splits),
        out,
        *(lse, q.contiguous(), k, v, spread, *k.stride(), *v.stride(), *spread.stride()),
        *(batch, kv_heads, rows, queries, keys, float(scale), float(softcap or 0)),
        HEAD_DIM=head_dim,
        VALUE_DIM=value_dim,
        BIASED=bias is not None,
        CAPPED=softcap is not None,
        ROWS=block_rows,
        SPLIT_KEYS=split_keys,
        KEYS=block_keys,
        KEY_COLUMNS=widths[0],
        VALUE_COLUMNS=widths[1],
        num_stages=2,
    )
    return out, lse


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def _launch(name: str, grid: tuple[int, ...], out: Tensor, *args: Any, **constants: Any) -> None:
    on_device: AbstractContextManager[Any] = (
        torch.cuda.device(out.device) if out.is_cuda else nullcontext()
    )
    with on_device:
        kernel(name)[grid](out, *args, **constants)


@cache
def kernel(name: str) -> Any:
    import triton

    from dtensor_cp._decode import triton_kernels

    return triton.jit(getattr(triton_kernels, name))
