"""FlashAttention's variable-length call: torch's own, or version 3 or 4 once it is activated."""

from collections.abc import Iterator
from contextlib import nullcontext
from itertools import accumulate
from typing import Any

import torch

from dtensor_cp._compat import flash
from dtensor_cp._core.runs import CPU, Run
from dtensor_cp._core.seeds import derive_seed, seeded
from dtensor_cp._core.uploads import Upload
from dtensor_cp._kernels.interface import (
    Backend,
    Launch,
    Operands,
    Pairs,
    RunningState,
    Totals,
    Upstream,
)
from dtensor_cp._kernels.request import Request, declined_by_vendor_kernels
from dtensor_cp._kernels.selection import Format, Selection, Tokens, head_shares
from dtensor_cp._kernels.sequences import CAUSAL, FULL, Segment, calls_of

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
    """Each takes memory in proportion to the stage, for its padding and for its copies of keys."""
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


class _Varlen(Launch):
    def __init__(
        self,
        request: Request,
        window: float,
        segments: list[Segment],
        kv_heads: Run,
        name: object,
        upload: Upload,
    ) -> None:
        size = max(request.head_dim, request.value_dim)
        form = Format((size + -size % 8,) * 2, is_batched=False, takes_views=True)
        rows = (Tokens(one.batch, one.rows, one.is_reversed) for one in segments)
        keys = (Tokens(one.batch, one.keys, one.is_reversed) for one in segments)
        self._selection = Selection(request, form, rows, keys, kv_heads, upload)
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

    def forward(self, given: Operands, state: RunningState, saved: dict[Any, Any]) -> None:
        problem = given.problem
        inputs = [tensor.flatten(0, 1) for tensor in self._selection.of_operands(given)]
        seed = problem.dropout_p and derive_seed(problem.seed, given.first_head, self._name)
        with seeded(given.q.device, int(seed)) if problem.dropout_p else nullcontext():
            out, lse, *saved[self], _ = flash.varlen_flash(
                *inputs, *self._options(given), False, scale=problem.scale, **self._window
            )
        self._selection.merge(state, out, lse)

    def backward(
        self, given: Operands, upstream: Upstream, totals: Totals, saved: dict[Any, Any]
    ) -> None:
        *tensors, lse = self._selection.with_upstream(given, upstream)
        q, k, v, out, grad_out = (tensor.flatten(0, 1) for tensor in tensors)
        inputs = grad_out, q, k, v, out, lse.transpose(0, 1).flatten(1).contiguous()
        grads = flash.varlen_flash_backward(
            *inputs, *self._options(given), *saved[self], scale=given.problem.scale, **self._window
        )
        self._selection.add(totals, grads)

    def _options(self, given: Operands) -> tuple[Any, ...]:
        bounds = (table.tensor for table in self._bounds)
        return *bounds, *self._longest, given.problem.dropout_p, self._is_causal
