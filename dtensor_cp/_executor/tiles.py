"""The work on tiles, forward and backward. It knows nothing of where the tokens came from."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from dtensor_cp._compat.profiling import in_phase
from dtensor_cp._executor.buffers import zeros_to_accumulate
from dtensor_cp._kernels import choose_kernel, joining_limits
from dtensor_cp._kernels.chunked import CHUNKED
from dtensor_cp._kernels.interface import Kernel, Modifier, Scoring, Upstream
from dtensor_cp._kernels.native import attention as native
from dtensor_cp._kernels.native import library
from dtensor_cp._kernels.native.table import Table, slots_of, table_of
from dtensor_cp._planning.joining import Limits, with_documents_joined
from dtensor_cp._planning.rank_plan import Stage
from dtensor_cp._planning.teams import Heads
from dtensor_cp._random import derive_seed
from dtensor_cp._runs import Ascending, Run, Runs, add_at, as_index, count
from dtensor_cp.masks._base import Kind, Mask, Piece, Tile, batch_run, batch_slice
from dtensor_cp.masks._builtin import Builtin
from dtensor_cp.masks._recorded import RecordedMod


@dataclass
class Trace:
    """What forward chose. It depends on torch's settings, which may differ in backward."""

    # For each stage, tile and run of heads: the kernel, and what it wants back.
    kernels: dict[tuple[int, Tile, Run], tuple[Kernel, Any]] = field(default_factory=dict)
    limits: dict[int, Limits] = field(default_factory=dict)  # for each stage
    native: set[int] = field(default_factory=set)  # the stages that our own kernel ran
    stages: Sequence[Stage] = field(init=False)  # as they ran


@dataclass(frozen=True)
class Problem:
    """All of an attention call but its tensors and their layouts."""

    mask: Mask
    scale: float
    heads: Heads  # those of this rank's tensors
    score_mod: RecordedMod | None = None
    dropout_p: float = 0.0
    seed: int = 0
    sinks: Tensor | None = None  # [all heads]: the score of one more key, whose value is zero
    returns_lse: bool = False

    @property
    def learned(self) -> list[Tensor]:
        """The tensors besides q, k and v that need gradients: the bias, then captured ones."""
        bias = self.mask.learned_bias
        captured = self.score_mod.captured if self.score_mod else []
        return ([] if bias is None else [bias]) + [t for t in captured if t.requires_grad]

    @property
    def is_plain(self) -> bool:
        """Whether a tile that needs no mask is attention and nothing more."""
        return not (self.score_mod or self.dropout_p) and self.mask.learned_bias is None


class Operands(NamedTuple):
    """What the tiles of one stage are cut from. The rank's own tokens are stage 0."""

    stage: int
    rows: Ascending
    keys: Ascending
    q: Tensor
    k: Tensor
    v: Tensor
    unsorted: Runs = ()  # the stage's


class _Call(NamedTuple):
    """One call of a kernel."""

    tile: Tile
    heads: Run  # in global numbers
    rows: tuple[slice, ...]  # an index into tensors that start [batch, heads, seq]
    keys: tuple[slice, ...]
    inputs: tuple[Tensor, Tensor, Tensor, Scoring]


class TileWork:
    """Serves one pass. It adds up states and gradients in fp32 or wider."""

    def __init__(self, problem: Problem, trace: Trace, with_gradients: bool = False) -> None:
        self._problem, self.trace, self._parts = problem, trace, problem.heads.parts
        captured = problem.score_mod.captured if problem.score_mod else []
        self._captured = [t.detach().requires_grad_(t.requires_grad) for t in captured]
        self.d_learned = [zeros_to_accumulate(t) for t in problem.learned if with_gradients]

    @in_phase("tiles")
    def forward(self, tiles: tuple[Tile, ...], given: Operands, out: Tensor, lse: Tensor) -> None:
        if tiles and self._is_native(given):
            self.trace.native.add(given.stage)
            tiles = self._natively(native.forward, tiles, given, (out, lse), ())
        if not tiles:
            return
        for call in self._calls(tiles, given):
            kernel = choose_kernel(*call.inputs)
            saved = kernel.add_state(*call.inputs, out[call.rows], lse[call.rows])
            self.trace.kernels[given.stage, call.tile, call.heads] = kernel, saved

    @in_phase("tiles backward")
    def backward(
        self, tiles: tuple[Tile, ...], given: Operands, upstream: Upstream, totals: Sequence[Tensor]
    ) -> None:
        """``totals`` are the gradients of the operands' q, k and v."""
        dq, dk, dv = totals
        if tiles and given.stage in self.trace.native:
            tiles = self._natively(native.backward, tiles, given, (*upstream, dq), (dk, dv))
        if not tiles:
            return
        d_captured = self.d_learned[self._problem.mask.learned_bias is not None :]
        for call in self._calls(tiles, given):
            kernel, saved = self.trace.kernels[given.stage, call.tile, call.heads]
            if upstream.grad_lse is not None:
                kernel = CHUNKED
            of_rows = Upstream._make(t if t is None else t[call.rows] for t in upstream)
            sums = dq[call.rows], dk[call.keys], dv[call.keys]
            if (grads := kernel.add_gradients(*call.inputs, of_rows, saved, sums)) is None:
                continue
            if grads.bias is not None:
                self._add_to_bias(call, given, grads.bias)
            for total, part in zip(d_captured, grads.learned, strict=True):
                total += part

    def as_taken(self, own: Operands, stages: Sequence[Stage]) -> Sequence[Stage]:
        """Visiting keys stay as they arrive if they can, which only our own kernel allows."""
        if all(len(stage.arrival) <= 1 for stage in stages) or not self._is_native(own):
            return stages
        if any(self._table(stage.tiles, own.rows, stage.positions).others for stage in stages):
            return stages
        return [stage.as_it_arrives for stage in stages]

    def _is_native(self, given: Operands) -> bool:
        return self._problem.is_plain and library.reads(given.q, given.k, given.v)

    def _natively(
        self,
        kernel: Callable[..., None],
        tiles: tuple[Tile, ...],
        given: Operands,
        of_rows: Sequence[Tensor | None],
        of_keys: Sequence[Tensor],
    ) -> tuple[Tile, ...]:
        """Runs in one call the tiles that the kernel takes, and returns the others."""
        table = self._table(tiles, given.rows, given.keys)
        if len(table.others) == len(tiles):
            return tiles
        settings = slots_of(given.unsorted) if given.unsorted else None, self._problem.scale
        for q_heads, kv_heads in self._parts:
            rows, keys = [given.q, *of_rows], [given.k, given.v, *of_keys]
            if len(self._parts) > 1:
                rows = [t if t is None else t[:, slice(*q_heads)] for t in rows]
                keys = [t[:, slice(*kv_heads)] for t in keys]
            kernel(table.tiles, table.spans, *settings, rows[0], *keys[:2], *rows[1:], *keys[2:])
        return table.others

    def _table(self, tiles: tuple[Tile, ...], rows: Ascending, keys: Ascending) -> Table:
        mask = self._problem.mask
        return table_of(tiles, rows, keys, mask if isinstance(mask, Builtin) else None)

    def _calls(self, tiles: tuple[Tile, ...], given: Operands) -> Iterator[_Call]:
        problem, first = self._problem, self._problem.heads.query[0]
        if not self._parts:
            return
        for tile, documents in with_documents_joined(tiles, self._limits(given)):
            piece, batch = self._piece(tile, given), batch_slice(tile.batch)
            for q_heads, kv_heads in self._parts:
                heads = first + q_heads[0], first + q_heads[1]
                bias, shift = (t if t is None else _of_heads(t, heads) for t in piece)
                place = given.stage, tile.batch, tile.rows, tile.keys, heads
                scoring = Scoring(
                    scale=problem.scale,
                    causal=tile.kind is Kind.CAUSAL,
                    bias=bias,
                    shift=shift,
                    modifier=self._modifier(tile, heads, given),
                    dropout_p=problem.dropout_p,
                    seed=derive_seed(problem.seed, *place) if problem.dropout_p else 0,
                    learned_bias=problem.mask.learned_bias is not None,
                    documents=documents,
                )
                rows = batch, slice(*q_heads), slice(*tile.rows)
                keys = batch, slice(*kv_heads), slice(*tile.keys)
                inputs = given.q[rows], given.k[keys], given.v[keys], scoring
                yield _Call(tile, heads, rows, keys, inputs)

    def _limits(self, given: Operands) -> Limits:
        """Only fused kernels gain, and one that is given a gradient of the lse is none."""
        problem = self._problem
        if problem.returns_lse or not problem.is_plain:
            return Limits(0, 0)
        q_heads, kv_heads = (slice(*run) for run in self._parts[0])
        if given.stage not in self.trace.limits:
            tensors = given.q[:, q_heads], given.k[:, kv_heads], given.v[:, kv_heads]
            self.trace.limits[given.stage] = Limits(*joining_limits(*tensors))
        return self.trace.limits[given.stage]

    def _piece(self, tile: Tile, given: Operands) -> tuple[Tensor | None, ...]:
        if tile.kind is not Kind.PARTIAL:
            return None, None
        positions = given.rows.positions(tile.rows), given.keys.positions(tile.keys)
        piece: Piece = self._problem.mask.piece(*positions, given.q.device, tile.batch)
        # A mask that was planned ahead may still lie on the host.
        return tuple(t if t is None else t.to(given.q.device) for t in piece)

    def _modifier(self, tile: Tile, heads: Run, given: Operands) -> Modifier | None:
        if self._problem.score_mod is None:
            return None
        batches = batch_run(tile.batch, given.q.size(0))
        rows, keys = given.rows.positions(tile.rows), given.keys.positions(tile.keys)
        indices = [as_index(runs, given.q.device) for runs in ((batches,), (heads,), rows, keys)]
        return Modifier(self._problem.score_mod.program, self._captured, indices)

    def _add_to_bias(self, call: _Call, given: Operands, grad: Tensor) -> None:
        total = _of_heads(self.d_learned[0][batch_slice(call.tile.batch)], call.heads)
        rows = given.rows.positions(call.tile.rows) if total.size(2) > 1 else ((0, 1),)
        keys = given.keys.positions(call.tile.keys) if total.size(3) > 1 else ((0, 1),)
        bands = grad.split([count((run,)) for run in rows], dim=2)
        for (start, stop), band in zip(rows, bands, strict=True):
            add_at(total[:, :, start:stop], 3, keys, band)


def _of_heads(tensor: Tensor, heads: Run) -> Tensor:
    return tensor if tensor.size(1) == 1 else tensor[:, slice(*heads)]
