"""cuDNN, the fastest on large tiles from Hopper on. It builds a graph for each new shape."""

from collections.abc import Sequence

from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._core.runs import Run
from dtensor_cp._core.uploads import Upload
from dtensor_cp._kernels.interface import Backend, Launch, Operands, Pairs
from dtensor_cp._kernels.request import Request, declined_by_vendor_kernels
from dtensor_cp._kernels.selection import Format, GatheredLaunch, Tokens, head_shares
from dtensor_cp._kernels.spans import CAUSAL, FULL, Segment

_SHORTEST_SIDE = 2048
_MOST_LAUNCHES = 2


class Cudnn(Backend):
    name = "cudnn"

    def declines(self, request: Request, pairs: Pairs) -> str | None:
        if reason := declined_by_vendor_kernels(request):
            return reason
        if request.hardware.capability < (9, 0) or request.hardware.flash_version:
            return "FlashAttention is as fast here"
        if not request.hardware.cudnn:
            return "torch's cuDNN kernel is switched off, or takes no such tensors on this GPU"
        if request.dropout:
            return "FlashAttention takes dropout"
        if not request.recurs:
            return "it builds a graph for each shape, and these may not recur"
        segments = pairs.segments[0] if len(pairs.segments) == 1 else []
        if not (0 < len(segments) <= _MOST_LAUNCHES and all(map(_is_large_tile, segments))):
            return f"the stage is not one or two tiles with sides of {_SHORTEST_SIDE:,} or more"
        return None

    def prepare(self, request: Request, pairs: Pairs, upload: Upload) -> list[Launch]:
        (segments,) = pairs.segments
        shares = head_shares(request, pairs.in_halves and len(segments) == 1)
        return [_Dense(request, one, heads, upload) for one in segments for heads in shares]


def _is_large_tile(segment: Segment) -> bool:
    is_square = segment.window == CAUSAL and segment.height == segment.width
    is_large = min(segment.height, segment.width) >= _SHORTEST_SIDE
    return is_large and (is_square or segment.window == FULL) and not segment.is_reversed


class _Dense(GatheredLaunch):
    """One tile, on dense tensors: torch finds a cached graph without comparing every stride."""

    def __init__(self, request: Request, tile: Segment, kv_heads: Run, upload: Upload) -> None:
        form = Format((request.padded_head_dim,) * 2, is_batched=True, takes_views=False)
        rows, keys = ([Tokens(b, run) for b in range(request.batch)] for run in tile[1:3])
        super().__init__(request, form, rows, keys, kv_heads, upload)
        self._is_causal = tile.window == CAUSAL

    def attend(self, given: Operands, tensors: list[Tensor]) -> Sequence[Tensor]:
        inputs = [tensor.transpose(1, 2) for tensor in tensors]
        out, lse, *lengths, seed, offset, _ = _compat.cudnn_attention(
            *inputs, None, True, 0.0, self._is_causal, scale=given.problem.scale
        )
        given.saved[self] = lse.shape, (seed, offset, None, *lengths)
        return out.transpose(1, 2), lse

    def attend_backward(self, given: Operands, tensors: list[Tensor]) -> Sequence[Tensor]:
        q, k, v, out, grad_out = (tensor.transpose(1, 2) for tensor in tensors[:5])
        lse_shape, handed_back = given.saved[self]
        inputs = grad_out, q, k, v, out, tensors[5].view(lse_shape), *handed_back
        grads = _compat.cudnn_attention_backward(
            *inputs, 0.0, self._is_causal, scale=given.problem.scale
        )
        return [grad.transpose(1, 2) for grad in grads]
