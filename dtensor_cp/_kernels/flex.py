"""Compiled flex_attention, for tiles with a ``score_mod`` on a GPU.

Positions, the bias and captured tensors are inputs of the compiled code, and a tile's sides are
dynamic. So a new batch, packing or placement compiles nothing.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from dtensor_cp import _compat
from dtensor_cp._kernels.interface import Gradients, Kernel, Scoring, State, Upstream, additive
from dtensor_cp.masks._recorded import Program

_BLOCK = 128


class Flex(Kernel):
    def __init__(self, backend: Any = "inductor") -> None:
        self._backend = backend

    def accepts(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> bool:
        # Inductor limits how a tensor that needs a gradient may be indexed.
        learns = scoring.learned_bias or scoring.learned
        return (
            scoring.modifier is not None
            and not (learns or scoring.dropout_p or scoring.shift is not None)
            and q.dtype != torch.float64
            and all(16 <= t.size(-1) <= 256 for t in (q, v))
            and find_spec("triton") is not None
        )

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> State:
        return State(*self._attend(scoring, *map(_dense_copy, (q, k, v))))

    def backward(
        self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, upstream: Upstream, saved: Any
    ) -> Gradients:
        """Flex's backward takes no outside lse. So the tile runs again, and the merge is undone."""
        inputs = [_dense_copy(tensor).requires_grad_() for tensor in (q, k, v)]
        with torch.enable_grad():
            out, lse = self._attend(scoring, *inputs)
        share = (lse - upstream.lse).exp()
        grad_out = upstream.grad_out.to(lse.dtype)
        grad_lse = (grad_out * (out.to(lse.dtype) - upstream.out)).sum(-1)
        own = (grad_out * share[..., None]).to(out.dtype), grad_lse * share
        dq, dk, dv = torch.autograd.grad((out, lse), inputs, own)
        return Gradients(dq, dk, dv)

    def _attend(self, scoring: Scoring, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        assert scoring.modifier is not None
        program, captured, (batches, _, rows, keys) = scoring.modifier
        rows, keys, bias = rows.clone(), keys.clone(), scoring.bias
        varying = [(q, 2), (k, 2), (v, 2), (rows, 0), (keys, 0)]
        if bias is not None:
            bias = additive(bias, torch.float32).expand(-1, -1, len(rows), len(keys))
            bias = _dense_copy(bias).expand(*q.shape[:2], -1, -1)
            varying += [(bias, 2), (bias, 3)]
        blocks = None
        if scoring.causal:
            blocks = torch.arange(-(-len(rows) // _BLOCK), dtype=torch.int32, device=q.device)
            varying.append((blocks, 0))
        for tensor, dim in varying:
            _compat.mark_size_dynamic(tensor, dim)
        variant = scoring.scale, scoring.causal, bias is None, torch.is_grad_enabled()
        attend = _compiled(program, *variant, self._backend)
        captured = [tensor.detach() for tensor in captured]
        return attend(q, k, v, blocks, bias, batches.clone(), rows, keys, *captured)


def _dense_copy(tensor: Tensor) -> Tensor:
    """Compiled code guards on strides and offsets."""
    return tensor.detach().clone(memory_format=torch.contiguous_format)


@lru_cache(maxsize=64)
def _compiled(
    program: Program, scale: float, causal: bool, unbiased: bool, backward: bool, backend: Any
) -> Callable[..., Any]:
    """Each variant is a function of its own, so that none uses up another's recompile limit."""
    modify = program.function

    def attend(q: Tensor, k: Tensor, v: Tensor, blocks: Any, bias: Any, *rest: Tensor) -> Any:
        batches, rows, keys, *captured = rest

        def score_mod(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            score = modify(score, batches[b], h, rows[i], keys[j], *captured)
            if unbiased:
                return score
            return torch.where(bias[b, h, i, j] == -math.inf, -math.inf, score + bias[b, h, i, j])

        mask = _causal_mask(blocks, q.size(2)) if causal else None
        result: Any = flex_attention(
            q, k, v, score_mod, mask, scale, enable_gqa=True, return_aux=AuxRequest(lse=True)
        )
        out, aux = result
        return out, aux.lse

    attend.__code__ = attend.__code__.replace()
    return torch.compile(attend, backend=backend)


def _on_or_below_diagonal(batch: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
    return key <= row


def _causal_mask(blocks: Tensor, side: int) -> BlockMask:
    """``blocks`` numbers the blocks of a side. Row i has i full ones, then a partial one."""
    diagonal_first = (blocks[:, None] + blocks) % len(blocks)
    lists = torch.ones_like(blocks), diagonal_first, blocks, blocks.repeat(len(blocks), 1)
    counts, indices, full_counts, full_indices = (t[None, None] for t in lists)
    return BlockMask.from_kv_blocks(
        counts, indices, full_counts, full_indices, _BLOCK, _on_or_below_diagonal, (side, side)
    )


FLEX = Flex()
