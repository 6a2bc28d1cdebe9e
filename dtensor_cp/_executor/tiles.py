"""The work on tiles, forward and backward. It knows nothing of where the keys came from."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dtensor_cp._kernels import choose_kernel
from dtensor_cp._kernels.chunked import CHUNKED
from dtensor_cp._kernels.interface import Kernel, Modifier, Scoring, Upstream
from dtensor_cp._random import derive_seed
from dtensor_cp._runs import Ascending, add_at, as_index, count
from dtensor_cp._states import empty_state, merge_into, wide
from dtensor_cp.masks._base import Kind, Mask, Tile, batch_run, batch_slice
from dtensor_cp.masks._recorded import RecordedMod

# For each stage and tile: the kernel that ran forward, and what it wants back.
Trace = dict[tuple[int, Tile], tuple[Kernel, Any]]


@dataclass(frozen=True)
class Problem:
    """All of an attention call but its tensors and their layouts."""

    mask: Mask
    scale: float
    score_mod: RecordedMod | None = None
    dropout_p: float = 0.0
    seed: int = 0
    sinks: Tensor | None = None  # [heads]: the score of one more key, whose value is zero

    @property
    def learned(self) -> list[Tensor]:
        """The tensors besides q, k and v that need gradients: the bias, then captured ones."""
        bias = self.mask.learned_bias
        captured = self.score_mod.captured if self.score_mod else []
        return ([] if bias is None else [bias]) + [t for t in captured if t.requires_grad]


@dataclass(frozen=True)
class Keys:
    """The K/V of one stage. The local ones are stage 0."""

    stage: int
    positions: Ascending
    k: Tensor
    v: Tensor


class _Pass:
    def __init__(self, q: Tensor, rows: Ascending, problem: Problem, trace: Trace) -> None:
        self._q, self._rows, self._problem, self.trace = q, rows, problem, trace
        captured = problem.score_mod.captured if problem.score_mod else []
        self._captured = [t.detach().requires_grad_(t.requires_grad) for t in captured]

    def _inputs(self, tile: Tile, keys: Keys) -> tuple[Tensor, Tensor, Tensor, Scoring]:
        problem, bias, shift = self._problem, None, None
        if tile.kind is Kind.PARTIAL:
            positions = self._rows.positions(tile.rows), keys.positions.positions(tile.keys)
            piece = problem.mask.piece(*positions, self._q.device, tile.batch)
            # A mask that was planned ahead may still lie on the host.
            bias, shift = (t if t is None else t.to(self._q.device) for t in piece)
        place = keys.stage, -1 if tile.batch is None else tile.batch, *tile.rows, *tile.keys
        seed = problem.dropout_p and derive_seed(problem.seed, *place)
        scoring = Scoring(
            scale=problem.scale,
            causal=tile.kind is Kind.CAUSAL,
            bias=bias,
            shift=shift,
            modifier=self._modifier(tile, keys),
            dropout_p=problem.dropout_p,
            seed=int(seed),
            learned_bias=problem.mask.learned_bias is not None,
        )
        rows, columns = _indices(tile)
        return self._q[rows], keys.k[columns], keys.v[columns], scoring

    def _modifier(self, tile: Tile, keys: Keys) -> Modifier | None:
        if self._problem.score_mod is None:
            return None
        batches = batch_run(tile.batch, self._q.size(0))
        rows, columns = self._rows.positions(tile.rows), keys.positions.positions(tile.keys)
        positions = (batches,), ((0, self._q.size(1)),), rows, columns
        indices = [as_index(runs, self._q.device) for runs in positions]
        return Modifier(self._problem.score_mod.program, self._captured, indices)


class ForwardPass(_Pass):
    """Merges the states of tiles into ``out`` and ``lse``, in fp32 or wider."""

    def __init__(self, q: Tensor, value_size: int, rows: Ascending, problem: Problem) -> None:
        super().__init__(q, rows, problem, {})
        self.out, self.lse = empty_state(q, value_size)
        if problem.sinks is not None:
            self.lse.copy_(problem.sinks.detach()[:, None])

    def run(self, tiles: Iterable[Tile], keys: Keys) -> None:
        for tile in tiles:
            inputs = self._inputs(tile, keys)
            kernel = choose_kernel(*inputs)
            out, lse, saved = kernel.forward(*inputs)
            self.trace[keys.stage, tile] = kernel, saved
            rows, _ = _indices(tile)
            merge_into(self.out[rows], self.lse[rows], out, lse)


class BackwardPass(_Pass):
    """Adds up the gradients of tiles, in fp32 or wider."""

    def __init__(
        self, q: Tensor, rows: Ascending, problem: Problem, trace: Trace, upstream: Upstream
    ) -> None:
        super().__init__(q, rows, problem, trace)
        # exp(-inf - 0) is 0, so an empty row gets no gradient.
        self._upstream = upstream._replace(
            lse=upstream.lse.masked_fill(upstream.lse == -math.inf, 0)
        )
        self.dq = zeros_to_accumulate(q)
        self.d_learned = [zeros_to_accumulate(tensor) for tensor in problem.learned]

    def run(self, tiles: Iterable[Tile], keys: Keys, dk: Tensor, dv: Tensor) -> None:
        for tile in tiles:
            rows, columns = _indices(tile)
            kernel, saved = self.trace[keys.stage, tile]
            if self._upstream.grad_lse is not None:
                kernel = CHUNKED
            upstream = Upstream._make(t if t is None else t[rows] for t in self._upstream)
            grads = kernel.backward(*self._inputs(tile, keys), upstream, saved)
            self.dq[rows].add_(grads.q)
            dk[columns].add_(grads.k)
            dv[columns].add_(grads.v)
            if grads.bias is not None:
                self._add_to_bias(tile, keys, grads.bias)
            for total, part in zip(self._captured_totals, grads.learned, strict=True):
                total += part

    def sink_gradient(self) -> Tensor | None:
        sinks, (out, lse, grad_out, grad_lse) = self._problem.sinks, self._upstream
        if sinks is None or not sinks.requires_grad:
            return None
        pull = -(grad_out.to(lse.dtype) * out).sum(-1) + (0 if grad_lse is None else grad_lse)
        return ((sinks[:, None] - lse).exp() * pull).sum((0, 2))

    @property
    def _captured_totals(self) -> Sequence[Tensor]:
        return self.d_learned[self._problem.mask.learned_bias is not None :]

    def _add_to_bias(self, tile: Tile, keys: Keys, grad: Tensor) -> None:
        total = self.d_learned[0][batch_slice(tile.batch)]
        rows = self._rows.positions(tile.rows) if total.size(2) > 1 else ((0, 1),)
        columns = keys.positions.positions(tile.keys) if total.size(3) > 1 else ((0, 1),)
        bands = grad.split([count((run,)) for run in rows], dim=2)
        for (start, stop), band in zip(rows, bands, strict=True):
            add_at(total[:, :, start:stop], 3, columns, band)


def _indices(tile: Tile) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
    """The tile's rows and its keys, in tensors that start ``[batch, heads, seq]``."""
    batch, heads = batch_slice(tile.batch), slice(None)
    return (batch, heads, slice(*tile.rows)), (batch, heads, slice(*tile.keys))


def zeros_to_accumulate(tensor: Tensor) -> Tensor:
    return torch.zeros_like(tensor, dtype=wide(tensor.dtype))
