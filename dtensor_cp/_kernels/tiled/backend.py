"""The loop over a stage's tiles."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from dtensor_cp._core.runs import Run, add_at, as_index, count
from dtensor_cp._core.seeds import derive_seed
from dtensor_cp._core.uploads import Upload
from dtensor_cp._kernels.interface import (
    Backend,
    Launch,
    Operands,
    Pairs,
    RunningState,
    Scores,
    Totals,
    Upstream,
)
from dtensor_cp._kernels.request import Request
from dtensor_cp._kernels.tiled.chunked import CHUNKED
from dtensor_cp._kernels.tiled.cpu import CPU_FLASH, LARGEST_TRIANGLE
from dtensor_cp._kernels.tiled.decode import state_from_torch_ops
from dtensor_cp._kernels.tiled.efficient import EFFICIENT
from dtensor_cp._kernels.tiled.joining import Limits, with_documents_joined
from dtensor_cp._kernels.tiled.kernel import Kernel, Modifier, Scoring
from dtensor_cp.masks._base import Kind, Tile, batch_run, batch_slice

_CPU_CALL = 2_600_000  # what a call costs, in pairs times batch, heads and head size


class Tiled(Backend):
    name = "tiled"
    takes_lazy_sums = False

    def declines(self, request: Request, pairs: Pairs) -> None:
        return None

    def prepare(self, request: Request, pairs: Pairs, upload: Upload) -> list[Launch]:
        return [TileLoop(request, pairs, tiles) for tiles in pairs.groups]

    def declines_decoding(self, q: Tensor, k: Tensor, v: Tensor, scores: Scores) -> None:
        return None

    def decode(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, cap: float | None
    ) -> tuple[Tensor, Tensor]:
        out, lse = state_from_torch_ops(q, k, v, mask, scale, cap)
        return out[None], lse[None]


def choose_kernel(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Kernel:
    fused = {"cpu": CPU_FLASH, "cuda": EFFICIENT}.get(q.device.type)
    return fused if fused and scoring.fusable and fused.accepts(q, k, v, scoring) else CHUNKED


class _TileCall(NamedTuple):
    tile: Tile
    rows: tuple[slice, ...]  # an index into tensors that start [batch, heads, seq]
    keys: tuple[slice, ...]
    inputs: tuple[Tensor, Tensor, Tensor, Scoring]


class TileLoop(Launch):
    def __init__(self, request: Request, pairs: Pairs, tiles: tuple[Tile, ...]) -> None:
        self._request, self._pairs, self._tiles = request, pairs, tiles

    def forward(self, given: Operands, state: RunningState, saved: dict[Any, Any]) -> None:
        # Backward must not choose again: torch's settings may have changed by then.
        kernels = saved[self] = []
        for call in self._calls(given):
            # Only the chunked kernel takes a gradient of the lse, and only it knows its dropout.
            needs_chunked = self._request.lse_has_gradient and self._request.dropout
            kernel = CHUNKED if needs_chunked else choose_kernel(*call.inputs)
            out, lse = state.out.value[call.rows], state.lse[call.rows]
            kernels.append((kernel, kernel.add_state(*call.inputs, out, lse)))

    def backward(
        self, given: Operands, upstream: Upstream, totals: Totals, saved: dict[Any, Any]
    ) -> None:
        dq, dk, dv = totals.q.value, totals.k.value, totals.v.value
        d_captured = totals.learned[given.problem.mask.learned_bias is not None :]
        for call, (kernel, handed_back) in zip(self._calls(given), saved[self], strict=True):
            if upstream.grad_lse is not None:
                kernel = CHUNKED
            of_rows = Upstream._make(t if t is None else t[call.rows] for t in upstream)
            sums = dq[call.rows], dk[call.keys], dv[call.keys]
            if (grads := kernel.add_gradients(*call.inputs, of_rows, handed_back, sums)) is None:
                continue
            if grads.bias is not None:
                self._add_to_bias(totals.learned[0], call.tile, _heads(given), grads.bias)
            for total, part in zip(d_captured, grads.learned, strict=True):
                total += part

    def _calls(self, given: Operands) -> Iterator[_TileCall]:
        problem, heads = given.problem, _heads(given)
        captured = problem.score_mod.captured if problem.score_mod else []
        captured = [t.detach().requires_grad_(t.requires_grad) for t in captured]
        for tile, documents in with_documents_joined(self._tiles, self._limits(given.q)):
            bias, shift = (
                t if t is None else _of_heads(t, heads) for t in self._piece(tile, given)
            )
            place = self._pairs.stage, tile.batch, tile.rows, tile.keys, heads
            scoring = Scoring(
                scale=problem.scale,
                causal=tile.kind is Kind.CAUSAL,
                bias=bias,
                shift=shift,
                modifier=self._modifier(tile, given, captured),
                dropout_p=problem.dropout_p,
                seed=derive_seed(problem.seed, *place) if problem.dropout_p else 0,
                learned_bias=problem.mask.learned_bias is not None,
                documents=documents,
            )
            rows, keys = ((batch_slice(tile.batch), slice(None), slice(*run)) for run in tile[:2])
            yield _TileCall(
                tile, rows, keys, (given.q[rows], given.k[keys], given.v[keys], scoring)
            )

    def _limits(self, q: Tensor) -> Limits:
        """Only the CPU's fused kernel gains, and it takes no gradient of the lse."""
        request = self._request
        if not q.is_cpu or request.lse_has_gradient or not request.is_plain:
            return Limits(0, 0)
        # The hidden pairs between the documents are computed too, and must cost less than a call.
        width = request.batch * request.heads * request.head_dim
        side = min(math.isqrt(_CPU_CALL // width), LARGEST_TRIANGLE)
        return Limits(side, side)

    def _piece(self, tile: Tile, given: Operands) -> tuple[Tensor | None, ...]:
        if tile.kind is not Kind.PARTIAL:
            return None, None
        positions = self._pairs.rows.positions(tile.rows), self._pairs.keys.positions(tile.keys)
        piece = given.problem.mask.piece(*positions, given.q.device, tile.batch)
        # A mask that was planned ahead may still lie on the host.
        return tuple(t if t is None else t.to(given.q.device) for t in piece)

    def _modifier(self, tile: Tile, given: Operands, captured: list[Tensor]) -> Modifier | None:
        if given.problem.score_mod is None:
            return None
        batches = batch_run(tile.batch, given.q.size(0))
        rows, keys = self._pairs.rows.positions(tile.rows), self._pairs.keys.positions(tile.keys)
        runs = (batches,), (_heads(given),), rows, keys
        indices = [as_index(one, given.q.device) for one in runs]
        return Modifier(given.problem.score_mod.program, captured, indices)

    def _add_to_bias(self, total: Tensor, tile: Tile, heads: Run, grad: Tensor) -> None:
        total = _of_heads(total[batch_slice(tile.batch)], heads)
        rows = self._pairs.rows.positions(tile.rows) if total.size(2) > 1 else ((0, 1),)
        keys = self._pairs.keys.positions(tile.keys) if total.size(3) > 1 else ((0, 1),)
        bands = grad.split([count((run,)) for run in rows], dim=2)
        for (start, stop), band in zip(rows, bands, strict=True):
            add_at(total[:, :, start:stop], 3, keys, band)


def _heads(given: Operands) -> Run:
    return given.first_head, given.first_head + given.q.size(1)


def _of_heads(tensor: Tensor, heads: Run) -> Tensor:
    return tensor if tensor.size(1) == 1 else tensor[:, slice(*heads)]
