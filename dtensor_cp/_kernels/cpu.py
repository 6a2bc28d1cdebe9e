"""torch's fused flash kernel for the CPU."""

from typing import Any

from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._kernels.interface import (
    Gradients,
    Kernel,
    Scoring,
    State,
    Upstream,
    additive,
    trimmed,
    widened,
    with_empty_rows,
)
from dtensor_cp._states import wide


class CpuFlash(Kernel):
    """Runs half precision in fp32, so that no partial result is rounded."""

    def accepts(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> bool:
        # It scales after it has put -inf above the diagonal, so the scale must be positive.
        return not scoring.dropout_p and scoring.scale > 0

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> State:
        inputs, bias = _prepared(scoring, q, k, v)
        out, lse = _compat.cpu_flash(
            *inputs, 0.0, scoring.causal, attn_mask=bias, scale=scoring.scale
        )
        return with_empty_rows(out[..., : v.size(-1)], lse, bias)

    def backward(
        self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, upstream: Upstream, saved: Any
    ) -> Gradients:
        inputs, bias = _prepared(scoring, upstream.grad_out, q, k, v, upstream.out)
        grads = _compat.cpu_flash_backward(
            *inputs, upstream.lse, 0.0, scoring.causal, attn_mask=bias, scale=scoring.scale
        )
        return trimmed(grads, q, v)


def _prepared(scoring: Scoring, *tensors: Tensor) -> tuple[list[Tensor], Tensor | None]:
    # The kernel is silently wrong if the mask's dtype differs, or a last stride is not 1.
    dtype, head_size = wide(tensors[0].dtype), max(tensor.size(-1) for tensor in tensors)
    bias = None if scoring.bias is None else additive(scoring.bias, dtype).contiguous()
    return [widened(tensor.to(dtype), head_size) for tensor in tensors], bias


CPU_FLASH = CpuFlash()
