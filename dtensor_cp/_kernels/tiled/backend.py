"""The backend of last resort: a loop over a stage's tiles, with a kernel chosen for each."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from dtensor_cp._core.runs import Run, add_at, as_index, count
from dtensor_cp._core.seeds import derive_seed
from dtensor_cp._core.states import merge_into
from dtensor_cp._core.uploads import Upload
from dtensor_cp._kernels.interface import (
    Backend,
    Launch,
    Operands,
    Pairs,
    RunningState,
    Scores,
    State,
    Totals,
    Upstream,
)
from dtensor_cp._kernels.request import Request
from dtensor_cp._kernels.tiled.chunked import CHUNKED
from dtensor_cp._kernels.tiled.cpu import CPU_FLASH, LARGEST_TRIANGLE
from dtensor_cp._kernels.tiled.decode import state_from_torch_ops
from dtensor_cp._kernels.tiled.efficient import EFFICIENT
from dtensor_cp._kernels.tiled.kernel import Kernel, Modifier, Scoring
from dtensor_cp.masks._base import Kind, Tile, batch_run, batch_slice

_CPU_CALL = 2_600_000  # what a call costs, in pairs times batch, heads and head size


class TiledBackend(Backend):
    name = "tiled"

    def declines(self, request: Request, pairs: Pairs) -> None:
        return None

    def prepare(self, request: Request, pairs: Pairs, upload: Upload) -> list[Launch]:
        return [TileLoop(request, pairs, tiles) for tiles in pairs.groups]

    def declines_decoding(self, q: Tensor, k: Tensor, v: Tensor, scores: Scores) -> None:
        return None

    def decode(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scores: Scores) -> State:
        out, lse = state_from_torch_ops(q, k, v, mask, scores.scale_for(q), scores.softcap)
        return out[None], lse[None]


def choose_kernel(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Kernel:
    fused = {"cpu": CPU_FLASH, "cuda": EFFICIENT}.get(q.device.type)
    return fused if fused and scoring.fusable and fused.accepts(q, k, v, scoring) else CHUNKED


class TileLoop(Launch):
    def __init__(self, request: Request, pairs: Pairs, tiles: tuple[Tile, ...]) -> None:
        self._request, self._pairs, self._tiles = request, pairs, tiles

    def forward(self, given: Operands, state: RunningState) -> None:
        # Backward must not choose again: torch's settings may have changed by then.
        kernels = given.saved[self] = []
        # Only the chunked kernel takes a gradient of the lse, and only it knows its dropout.
        needs_chunked = self._request.lse_has_gradient and self._request.dropout
        for tile, scoring in self._scorings(given):
            q, out, lse = _views((given.q, state.out.value, state.lse), tile.batch, tile.rows)
            kv = _views((given.k, given.v), tile.batch, tile.keys)
            kernel = CHUNKED if needs_chunked else choose_kernel(q, kv[0], kv[1], scoring)
            for own, (q_i, out_i, lse_i), (k_i, v_i) in kernel.parts(scoring, [q, out, lse], kv):
                part = kernel.forward(q_i, k_i, v_i, own)
                merge_into(out_i, lse_i, part.out, part.lse)
            kernels.append((kernel, part.saved))

    def backward(self, given: Operands, upstream: Upstream, totals: Totals) -> None:
        of_rows = [given.q, totals.q.value, *(t for t in upstream if t is not None)]
        of_keys = [given.k, given.v, totals.k.value, totals.v.value]
        d_captured = totals.learned[given.problem.mask.learned_bias is not None :]
        calls = zip(self._scorings(given), given.saved[self], strict=True)
        for (tile, scoring), (kernel, saved) in calls:
            if upstream.grad_lse is not None:
                kernel = CHUNKED
            views = _views(of_rows, tile.batch, tile.rows), _views(of_keys, tile.batch, tile.keys)
            for own, (q, dq, *rest), (k, v, dk, dv) in kernel.parts(scoring, *views):
                grads = kernel.backward(q, k, v, own, Upstream(*rest), saved)
                sums = dq, dk, dv, *d_captured
                for total, part in zip(sums, (*grads[:3], *grads.learned), strict=True):
                    total.add_(part)
                if grads.bias is not None:
                    self._add_to_bias(totals.learned[0], tile, _heads(given), grads.bias)

    def _scorings(self, given: Operands) -> Iterator[tuple[Tile, Scoring]]:
        problem, heads = given.problem, _heads(given)
        captured = problem.score_mod.captured if problem.score_mod else []
        captured = [t.detach().requires_grad_(t.requires_grad) for t in captured]
        for tile, documents in with_documents_joined(self._tiles, self._most_joined(given.q)):
            is_causal, (bias, shift) = tile.kind is Kind.CAUSAL, self._piece(tile, given)
            if documents:
                is_causal, bias = False, _document_mask(documents, is_causal)
            place = self._pairs.stage, tile.batch, tile.rows, tile.keys, heads
            scoring = Scoring(
                scale=problem.scale,
                causal=is_causal,
                bias=bias,
                shift=shift,
                modifier=self._modifier(tile, given, captured),
                dropout_p=problem.dropout_p,
                seed=derive_seed(problem.seed, *place) if problem.dropout_p else 0,
                learned_bias=problem.mask.learned_bias is not None,
            )
            yield tile, scoring

    def _most_joined(self, q: Tensor) -> int:
        """How many rows of documents may share a call. Only the CPU's fused kernel gains by it."""
        request = self._request
        if not q.is_cpu or request.lse_has_gradient or not request.is_plain:
            return 0
        # The hidden pairs between the documents are computed too, and must cost less than a call.
        width = request.batch * request.heads * request.head_dim
        return min(math.isqrt(_CPU_CALL // width), LARGEST_TRIANGLE)

    def _piece(self, tile: Tile, given: Operands) -> tuple[Tensor | None, ...]:
        if tile.kind is not Kind.PARTIAL:
            return None, None
        positions = self._pairs.rows.positions(tile.rows), self._pairs.keys.positions(tile.keys)
        device, heads = given.q.device, _heads(given)
        piece = given.problem.mask.piece(*positions, device, tile.batch)
        # A mask that was planned ahead may still lie on the host.
        return tuple(t if t is None else _of_heads(t.to(device), heads) for t in piece)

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


def _views(tensors: Sequence[Tensor], batch: int | None, tokens: Run) -> list[Tensor]:
    index = batch_slice(batch), slice(None), slice(*tokens)
    return [tensor[index] for tensor in tensors]


def _document_mask(lengths: tuple[int, ...], is_causal: bool) -> Tensor:
    numbers = torch.repeat_interleave(torch.tensor(lengths, device="cpu"))
    visible = (numbers[:, None] == numbers)[None, None]
    return visible.tril_() if is_causal else visible


def _heads(given: Operands) -> Run:
    return given.first_head, given.first_head + given.q.size(1)


def _of_heads(tensor: Tensor, heads: Run) -> Tensor:
    return tensor if tensor.size(1) == 1 else tensor[:, slice(*heads)]


@lru_cache(maxsize=256)
def with_documents_joined(tiles: tuple[Tile, ...], most: int) -> list[tuple[Tile, tuple[int, ...]]]:
    """Joins short documents into tiles of up to ``most`` rows, to save calls.

    Each tile comes with the lengths of its documents, if it has several.
    """
    groups: list[tuple[Tile, list[int]]] = []
    for tile in tiles:
        side = tile.rows[1] - tile.rows[0]
        if tile.kind is Kind.PARTIAL or side * side != tile.area or side > most:
            groups.append((tile, []))
        elif groups and (longer := _continued(*groups[-1], tile, most)):
            groups[-1][1].append(side)
            groups[-1] = longer, groups[-1][1]
        else:
            groups.append((tile, [side]))
    return [(tile, tuple(lengths) if len(lengths) > 1 else ()) for tile, lengths in groups]


def _continued(first: Tile, lengths: list[int], tile: Tile, most: int) -> Tile | None:
    corner = first.rows[1], first.keys[1], first.batch
    if not lengths or corner != (tile.rows[0], tile.keys[0], tile.batch):
        return None
    # A single token is as causal as it is full.
    is_any_kind = first.rows[1] - first.rows[0] == len(lengths)
    if tile.kind is not first.kind and tile.area > 1 and not is_any_kind:
        return None
    if tile.rows[1] - first.rows[0] > most:
        return None
    rows, keys = (first.rows[0], tile.rows[1]), (first.keys[0], tile.keys[1])
    return Tile(rows, keys, tile.kind if is_any_kind else first.kind, keys[0] - rows[0], tile.batch)
