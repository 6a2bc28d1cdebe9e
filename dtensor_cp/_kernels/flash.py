"""FlashAttention's variable-length call: torch's own, or version 3 or 4 once it is activated."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from dtensor_cp._compat import flash
from dtensor_cp._core.runs import CPU, Run
from dtensor_cp._core.seeds import derive_seed, seeded
from dtensor_cp._core.uploads import Upload
from dtensor_cp._kernels.interface import Backend, Launch, Operands, Pairs
from dtensor_cp._kernels.request import Request, declined_by_vendor_kernels
from dtensor_cp._kernels.selection import Format, GatheredLaunch, Tokens, head_shares
from dtensor_cp._kernels.spans import CAUSAL, FULL, Segment, calls_of

_MOST_LAUNCHES = 2
# Backward pads each sequence by so many rows of fp32, for each head.
_PADDING = 128
_COPIES = 4  # of a key on average: each sequence that reads it has its own
_ALWAYS_AFFORDED = 2**14  # such rows, or keys


class Flash(Backend):
    name = "flash"

    def declines(self, request: Request, pairs: Pairs) -> str | None:
        if reason := declined_by_vendor_kernels(request):
            return reason
        version = request.hardware.flash_version
        if not request.hardware.flash:
            return "torch's flash kernel is switched off, or takes no such tensors on this GPU"
        if version and request.dropout:
            return f"{version} has no dropout"
        if pairs.spans is None:
            return "a row may see several runs of keys"
        calls = list(_calls(request, pairs))
        if not flash.takes_windows(version) and {window for window, _ in calls} - {FULL, CAUSAL}:
            return f"this torch gives {version} no window in backward"
        # With dropout, the only other way is a call for each tile.
        if len(calls) > _MOST_LAUNCHES and not request.dropout:
            return f"its sequences are too many or too unlike for {_MOST_LAUNCHES} calls"
        return None

    def prepare(self, request: Request, pairs: Pairs, upload: Upload) -> list[Launch]:
        calls = list(_calls(request, pairs))
        shares = head_shares(request, pairs.in_halves and len(calls) == 1)
        return [
            _Varlen(request, window, segments, heads, (pairs.stage, i, heads), upload)
            for i, (window, segments) in enumerate(calls)
            for heads in shares
        ]


def _calls(request: Request, pairs: Pairs) -> Iterator[tuple[float, list[Segment]]]:
    """Each call's window and sequences. Its padding and its copies of keys stay bounded."""
    most = max(request.batch * len(pairs.rows), _ALWAYS_AFFORDED) // _PADDING
    most_keys = max(_COPIES * request.batch * len(pairs.keys), _ALWAYS_AFFORDED)
    for window, segments in calls_of(pairs.segments, request.batch).items():
        first = keys = 0
        for i, segment in enumerate(segments):
            if i - first == most or keys + segment.width > most_keys:
                yield window, segments[first:i]
                first, keys = i, 0
            keys += segment.width
        yield window, segments[first:]


class _Varlen(GatheredLaunch):
    def __init__(
        self,
        request: Request,
        window: float,
        segments: list[Segment],
        kv_heads: Run,
        name: object,
        upload: Upload,
    ) -> None:
        form = Format((request.padded_head_dim,) * 2, is_batched=False, takes_views=True)
        rows = (Tokens(one.batch, one.rows, one.is_reversed) for one in segments)
        keys = (Tokens(one.batch, one.keys, one.is_reversed) for one in segments)
        super().__init__(request, form, rows, keys, kv_heads, upload)
        sides = [one.height for one in segments], [one.width for one in segments]
        self._bounds = [
            upload.add(torch.tensor([0, *accumulate(side)], dtype=torch.int32, device=CPU))
            for side in sides
        ]
        # For single rows the kernel has a path of its own, with another layout of the lse.
        self._longest = max(2, *sides[0]), max(sides[1])
        self._is_causal, self._name, self._window = window != FULL, name, {}
        if window not in (FULL, CAUSAL):
            self._window = {"window_size_left": int(window) - 1, "window_size_right": 0}

    def attend(self, given: Operands, tensors: list[Tensor]) -> Sequence[Tensor]:
        problem = given.problem
        inputs = [tensor.flatten(0, 1) for tensor in tensors]
        seed = problem.dropout_p and derive_seed(problem.seed, given.first_head, self._name)
        with seeded(given.q.device, int(seed)) if problem.dropout_p else nullcontext():
            out, lse, *given.saved[self], _ = flash.varlen_flash(
                *inputs, *self._options(given), False, scale=problem.scale, **self._window
            )
        return out, lse

    def attend_backward(self, given: Operands, tensors: list[Tensor]) -> Sequence[Tensor]:
        q, k, v, out, grad_out = (tensor.flatten(0, 1) for tensor in tensors[:5])
        lse = tensors[5].transpose(0, 1).flatten(1).contiguous()
        inputs = grad_out, q, k, v, out, lse, *self._options(given), *given.saved[self]
        return flash.varlen_flash_backward(*inputs, scale=given.problem.scale, **self._window)

    def _options(self, given: Operands) -> tuple[Any, ...]:
        bounds = (table.tensor for table in self._bounds)
        return *bounds, *self._longest, given.problem.dropout_p, self._is_causal
