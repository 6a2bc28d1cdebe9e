"""Decoding on a GPU: the keys are split among all processors, and their states merged."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from dtensor_cp._kernels.interface import Backend, Scores, State, additive
from dtensor_cp._kernels.triton import launching
from dtensor_cp._kernels.triton.launching import power_of_two

_MERGE_TILE = 2048  # elements that a program loads at once
_MERGE_PROGRAMS = 256  # not the device's number: unlike GPUs must add in one order
_NARROWEST_MERGE = 16  # columns
_KEY_TILE_BYTES = 2**14
_PROGRAMS_PER_PROCESSOR = 2
_MIN_DOT_SIDE, _LARGEST_HEAD = 16, 256
_LAUNCH = {"num_warps": 4, "num_stages": 3}


def merge(outs: Sequence[Tensor], lses: Sequence[Tensor], log_base: float) -> State:
    """As `merge_stacks`, in one launch that reads each buffer where it lies."""
    depth, *shape, head_dim = outs[0].shape
    rows = math.prod(shape)
    outs, lses = _with_one_stride(outs), _with_one_stride(lses)
    out, lse = outs[0].new_empty((*shape, head_dim)), lses[0].new_empty(shape)
    # A decoding step has few rows and many splits, so programs take few cells of many states.
    levels = 1 if depth == 1 else 8 if depth <= 8 else 32
    fair_share = power_of_two(rows * head_dim // _MERGE_PROGRAMS)
    cells = max(min(_MERGE_TILE // levels, fair_share), _NARROWEST_MERGE)
    columns = min(power_of_two(head_dim), cells)
    block_rows = cells // columns
    launching.launch(
        "decode.merge",
        (-(-rows // block_rows), -(-head_dim // columns)),
        *(out, lse, tuple(outs), tuple(lses)),
        *(depth, outs[0].stride(0), lses[0].stride(0), rows, head_dim),
        LOG_BASE=log_base,
        DOUBLE=torch.float64 in (out.dtype, lse.dtype),
        ROWS=block_rows,
        COLUMNS=columns,
        LEVELS=levels,
    )
    return out, lse


def _with_one_stride(stacks: Sequence[Tensor]) -> Sequence[Tensor]:
    alike = len(stacks[0]) == 1 or len({stack.stride(0) for stack in stacks}) == 1
    if alike and all(stack[0].is_contiguous() for stack in stacks):
        return stacks
    return [stack.contiguous() for stack in stacks]


class Triton(Backend):
    name = "triton"

    def declines_decoding(self, q: Tensor, k: Tensor, v: Tensor, scores: Scores) -> str | None:
        if not launching.runs_on(q):
            return "it needs Triton, and a GPU of compute capability 8.0 or more"
        if q.dtype == torch.float64 or not 0 < q.size(3) <= _LARGEST_HEAD >= v.size(3):
            return f"it takes no fp64, and heads of up to {_LARGEST_HEAD}"
        return None

    def decode(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scores: Scores) -> State:
        bias = None if mask is None else additive(mask, torch.float32)
        scale, softcap = scores.scale_for(q), scores.softcap
        batch, heads, queries, head_dim = q.shape
        _, kv_heads, keys, value_dim = v.shape
        rows = heads // kv_heads * queries
        widths = [max(power_of_two(size), _MIN_DOT_SIDE) for size in (head_dim, value_dim)]
        block_rows = min(max(power_of_two(rows), _MIN_DOT_SIDE), 32)
        block_keys = min(_KEY_TILE_BYTES // (max(widths) * k.element_size()), 128)
        if bias is not None or k.dtype == torch.float32:  # these need more registers
            block_rows, block_keys = _MIN_DOT_SIDE, max(block_keys // 2, _MIN_DOT_SIDE)
        # Within a block, the kernel counts elements in 32 bits.
        k, v = (t if max(t.stride()[2:]) < 2**22 else t.contiguous() for t in (k, v))
        programs = batch * kv_heads * -(-rows // block_rows)
        # All programs run at once, and end together.
        wanted = max(_PROGRAMS_PER_PROCESSOR * launching.processors(q.device) // programs, 1)
        split_keys = -(-keys // (wanted * block_keys)) * block_keys
        splits = -(-keys // split_keys)

        lse = q.new_empty((splits, batch, heads, queries), dtype=torch.float32)
        out = lse.new_empty((*lse.shape, value_dim))
        spread = q if bias is None else bias.expand(batch, heads, queries, keys)
        launching.launch(
            "decode.attend",
            (programs, splits),
            out,
            *(lse, q.contiguous(), k, v, spread, *k.stride(), *v.stride(), *spread.stride()),
            *(batch, kv_heads, rows, queries, keys, split_keys, float(scale), float(softcap or 0)),
            HEAD_DIM=head_dim,
            VALUE_DIM=value_dim,
            BIASED=bias is not None,
            CAPPED=softcap is not None,
            ROWS=block_rows,
            KEYS=block_keys,
            KEY_COLUMNS=widths[0],
            VALUE_COLUMNS=widths[1],
            **_LAUNCH,
        )
        return out, lse
