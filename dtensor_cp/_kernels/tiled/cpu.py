"""torch's fused flash kernel for the CPU."""

from typing import Any

from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._core.states import acc_dtype
from dtensor_cp._kernels.interface import Upstream, additive
from dtensor_cp._kernels.tiled.kernel import (
    Kernel,
    Scoring,
    TileGradients,
    TileState,
    trimmed,
    widened,
    with_empty_rows,
)


class CpuFlash(Kernel):
    """Runs half precision in fp32, so that no partial result is rounded."""

    def accepts(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> bool:
        # It scales after it has put -inf above the diagonal, so the scale must be positive.
        return not scoring.dropout_p and scoring.scale > 0

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> TileState:
        inputs, bias = _prepared(scoring, q, k, v)
        options = {"attn_mask": bias, "scale": scoring.scale}
        out, lse = _compat.cpu_flash(*inputs, 0.0, scoring.causal, **options)
        return with_empty_rows(out[..., : v.size(-1)], lse, bias)

    def backward(
        self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, upstream: Upstream, saved: Any
    ) -> TileGradients:
        inputs, bias = _prepared(scoring, upstream.grad_out, q, k, v, upstream.out)
        options = {"attn_mask": bias, "scale": scoring.scale}
        grads = _compat.cpu_flash_backward(*inputs, upstream.lse, 0.0, scoring.causal, **options)
        return trimmed(grads, q, v)


def _prepared(scoring: Scoring, *tensors: Tensor) -> tuple[list[Tensor], Tensor | None]:
    # The kernel is silently wrong if the mask's dtype differs, or a last stride is not 1.
    dtype, head_size = acc_dtype(tensors[0].dtype), max(tensor.size(-1) for tensor in tensors)
    bias = None if scoring.bias is None else additive(scoring.bias, dtype).contiguous()
    return [widened(tensor.to(dtype), head_size) for tensor in tensors], bias


CPU_FLASH = CpuFlash()
