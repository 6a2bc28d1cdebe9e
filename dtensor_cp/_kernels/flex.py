"""Compiled flex_attention, for any mask and any ``score_mod``.

A launch takes the blocks of rows and keys that have work, gathered into dense tensors of at least
two whole blocks. Positions, block lists and captured tensors are inputs of the compiled code, and
their sizes are dynamic. So a new packing, length or placement compiles nothing.
"""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from dtensor_cp import _compat
from dtensor_cp._core.runs import CPU, Ascending, Run, as_index, runs_of
from dtensor_cp._core.uploads import Upload, keep_if_capturing, sent_to
from dtensor_cp._kernels.interface import Backend, Launch, Operands, Pairs
from dtensor_cp._kernels.request import Request, declined_by_fused_kernels
from dtensor_cp._kernels.selection import Format, GatheredLaunch, Tokens
from dtensor_cp.masks._base import Kind, Mod, Tile, batch_run

BLOCK = 128
HIDDEN, PARTIAL, FULL = range(3)
_NARROWEST_HEAD = 16
_WORTH_HALVING = 1024  # blocks
_compiling = threading.Lock()  # while one thread traces, torch refuses compiled calls in others


class Flex(Backend):
    name = "flex"

    def declines(self, request: Request, pairs: Pairs) -> str | None:
        if reason := declined_by_fused_kernels(request):
            return reason
        if request.dropout:
            return "it has no dropout"
        is_simple = all(len(tiles) <= 2 for tiles in pairs.groups) and pairs.spans is not None
        is_simple = is_simple and all(tile.kind is not Kind.PARTIAL for tile in pairs.tiles)
        if (
            is_simple
            and request.dtype == torch.float32
            and request.is_plain
            and not request.lse_has_gradient
        ):
            return "a tile or two in fp32 need nothing compiled"
        return None

    def prepare(self, request: Request, pairs: Pairs, upload: Upload) -> list[Launch]:
        grid = grid_of(pairs.tiles, request.batch, len(pairs.rows), len(pairs.keys))
        work = grid.count_nonzero((0, 2))
        busy, above = work.nonzero().flatten(), work.cumsum(0)
        halves = [busy]
        if pairs.in_halves and above[-1] >= _WORTH_HALVING:
            is_early = 2 * above[busy] <= above[-1]
            halves = [busy[is_early], busy[~is_early]]
        return [_BlockSparse(request, pairs, grid, half, upload) for half in halves if len(half)]


def grid_of(tiles: Sequence[Tile], batch: int, rows: int, keys: int) -> Tensor:
    """Each block's kind, ``[batch, row blocks, key blocks]``. A ragged last block is not full."""
    corners = []
    for tile in tiles:
        for layer, (top, bottom), (left, right) in _rectangles(tile):
            for b in range(*batch_run(tile.batch, batch)) if top < bottom and left < right else ():
                corners += [(layer, b, top, left, 1), (layer, b, bottom, right, 1)]
                corners += [(layer, b, top, right, -1), (layer, b, bottom, left, -1)]
    *places, signs = torch.tensor(corners, dtype=torch.int32, device=CPU).T
    steps = signs.new_zeros(2, batch, _blocks(rows) + 1, _blocks(keys) + 1)
    covered = steps.index_put_(tuple(places), signs, accumulate=True).cumsum_(2).cumsum_(3) > 0
    return covered[:, :, :-1, :-1].sum(0, dtype=torch.int8)


def _rectangles(tile: Tile) -> Iterator[tuple[int, Run, Run]]:
    """Rectangles of blocks. In layer 0 they touch the tile, and in layer 1 they lie within it."""
    (top, bottom), (left, right), slope = tile.rows, tile.keys, tile.kind is Kind.CAUSAL
    cuts = range(top - top % BLOCK + BLOCK, bottom, BLOCK) if slope else ()
    for first, stop in pairwise([top, *cuts, bottom]):
        most, least = (right - slope * (bottom - row) for row in (stop, first + 1))
        yield 0, (first // BLOCK, _blocks(stop)), (left // BLOCK, _blocks(most))
        if tile.kind is not Kind.PARTIAL:
            yield 1, (_blocks(first), stop // BLOCK), (_blocks(left), least // BLOCK)


def _blocks(tokens: int) -> int:
    return -(-tokens // BLOCK)


def _lists_of(grid: Tensor) -> list[Tensor]:
    """The counts and the indices of each row's partial blocks, and then of its full ones."""
    flags = torch.stack([grid == PARTIAL, grid == FULL])
    counts = flags.sum(-1, dtype=torch.int32)
    width = max(int(counts.max()), 2)  # a size of 1 would be compiled for by itself
    indices = flags.argsort(dim=-1, descending=True, stable=True).int()
    indices = F.pad(indices, (0, width - indices.size(-1)))
    return [t[:, None] for pair in zip(counts, indices, strict=True) for t in pair]


class _Taken:
    """The tokens of some blocks, and then zeros."""

    def __init__(self, numbers: Tensor, stored: Ascending) -> None:
        offsets = (numbers[:, None] * BLOCK + torch.arange(BLOCK, device=CPU)).flatten()
        self.offsets, self.blocks = offsets[offsets < len(stored)], max(len(numbers), 2)
        self.zeros = self.blocks * BLOCK - len(self.offsets)
        self.positions = F.pad(as_index(stored.runs)[self.offsets], (0, self.zeros), value=-1)

    def tokens(self, batch: int) -> list[Tokens]:
        runs = (*runs_of(self.offsets), *[(-self.zeros, 0)] * bool(self.zeros))
        return [Tokens(b, run) for b in range(batch) for run in runs]


class _BlockSparse(GatheredLaunch):
    lse_base = 2

    def __init__(
        self, request: Request, pairs: Pairs, grid: Tensor, row_blocks: Tensor, upload: Upload
    ) -> None:
        key_blocks = grid[:, row_blocks].count_nonzero((0, 1)).nonzero().flatten()
        rows, keys = _Taken(row_blocks, pairs.rows), _Taken(key_blocks, pairs.keys)
        # Inductor's blocks for keys of 129 to 255 do not fit in an A100's shared memory.
        key_width = 256 if request.head_dim > 128 else max(request.head_dim, _NARROWEST_HEAD)
        widths = key_width, max(request.value_dim, _NARROWEST_HEAD)
        form = Format(widths, is_batched=True, takes_views=False, always_gathers=True)
        tokens = rows.tokens(request.batch), keys.tokens(request.batch)
        super().__init__(request, form, *tokens, (0, request.kv_heads), upload)
        spare = 0, keys.blocks - len(key_blocks), 0, rows.blocks - len(row_blocks)
        grid = F.pad(grid[:, row_blocks][:, :, key_blocks], spare)
        self._lists = [upload.add(t) for side in (grid, grid.mT) for t in _lists_of(side)]
        self._positions = upload.add(rows.positions), upload.add(keys.positions)
        self._spans = []
        for edge in pairs.spans or ():
            own = torch.searchsorted(keys.offsets, edge[:, rows.offsets], out_int32=True)
            self._spans.append(upload.add(F.pad(own, (0, rows.zeros)).expand(request.batch, -1)))

    def attend(self, given: Operands, tensors: list[Tensor]) -> Sequence[Tensor]:
        problem, device = given.problem, given.q.device
        heads = as_index(((given.first_head, given.first_head + given.q.size(1)),), device)
        at = [heads, *(table.tensor for table in self._positions)]
        mods = [Mod(*mod) for mod in (problem.score_mod, problem.mask.as_score_mod()) if mod]
        score = Mod(
            _ScoreMod(tuple((mod.function, len(mod.captured)) for mod in mods)),
            [*at, *(tensor for mod in mods for tensor in mod.captured)] if mods else [],
        )
        if self._spans:
            mask = Mod(_in_spans, [table.tensor for table in self._spans])
        else:
            function, captured = problem.mask.as_mask_mod(device) or (None, ())
            mask = Mod(_MaskMod(function), [*at, *captured])
        keep_if_capturing(mask.captured)
        return run(tensors, [table.tensor for table in self._lists], score, mask, problem.scale)

    attend_backward = attend  # `run` tells them apart by the number of tensors


def _global(b: Tensor, h: Tensor, i: Tensor, j: Tensor, *at: Tensor) -> tuple[Tensor, ...]:
    """The batch row, head, query and key, as one device would number them."""
    return b.long(), at[0][h], at[1][i].clamp(min=0), at[2][j].clamp(min=0)


@dataclass(frozen=True)
class _ScoreMod:
    mods: tuple[tuple[Callable[..., Tensor], int], ...]  # each with the number of its tensors

    def __call__(self, score: Tensor, *rest: Tensor) -> Tensor:
        tensors = rest[7:]
        for mod, count in self.mods:
            # A copy, since the function may change its argument in place.
            score = mod(score.float().clone(), *_global(*rest[:7]), *tensors[:count]).float()
            tensors = tensors[count:]
        return score


@dataclass(frozen=True)
class _MaskMod:
    mod: Callable[..., Tensor] | None

    def __call__(self, b: Tensor, h: Tensor, i: Tensor, j: Tensor, *rest: Tensor) -> Tensor:
        is_real = (rest[1][i] >= 0) & (rest[2][j] >= 0)
        if self.mod is None:
            return is_real
        return is_real & self.mod(*_global(b, h, i, j, *rest[:3]), *rest[3:]).bool()


def _in_spans(b: Tensor, h: Tensor, i: Tensor, j: Tensor, starts: Tensor, stops: Tensor) -> Tensor:
    return (j >= starts[b, i]) & (j < stops[b, i])


def run(
    tensors: list[Tensor], lists: list[Tensor], score: Mod, mask: Mod, scale: float
) -> Sequence[Tensor]:
    """``(out, lse)`` in base 2 for q, k and v; their gradients if the upstream comes too."""
    q, device = tensors[0], tensors[0].device
    if _compat.simulated_device(q):
        lse = q.new_empty(len(q), q.size(2), q.size(1), dtype=torch.float32)
        state = [q.new_empty(*q.shape[:3], tensors[2].size(3)), lse]
        return state if len(tensors) == 3 else list(map(torch.empty_like, tensors[:3]))
    captured = [sent_to(device, t.detach()) for t in (*score.captured, *mask.captured)]
    for tensor in tensors:
        _compat.mark_size_dynamic(tensor, 1 if tensor.ndim == 4 else 2)
    for tensor, first in [*((t, 2) for t in lists), *((t, 0) for t in captured)]:
        for dim in range(first, tensor.ndim):
            _compat.mark_size_dynamic(tensor, dim)
    kinds = [(t.dtype, t.size(0), t.shape[2:] if t.ndim == 4 else ()) for t in tensors]
    kinds += [(t.dtype, t.ndim, ()) for t in captured]
    with _compiling, _compat.without_modes(), torch.inference_mode(False), torch.no_grad():
        variant = _Variant(score.function, len(score.captured), mask.function, scale, tuple(kinds))
        with _compat.without_saved_tensor_hooks():  # `torch.func` refuses them
            return _compiled(variant)(tensors, lists, captured)


class _Variant(NamedTuple):
    score_mod: Callable[..., Tensor]
    score_tensors: int
    mask_mod: Callable[..., Tensor]
    scale: float
    kinds: tuple[Any, ...]  # all that is static in the tensors

    def attend(
        self, tensors: Sequence[Tensor], lists: Sequence[Tensor], captured: Sequence[Tensor]
    ) -> list[Tensor]:
        from dtensor_cp._compat import flex

        q, k, v, *upstream = (t.transpose(1, 2) if t.ndim == 4 else t for t in tensors)
        sides = q.size(2), k.size(2)
        block_mask = BlockMask(sides, *lists, (BLOCK, BLOCK), self.mask_mod)  # type: ignore[call-arg, arg-type]
        first, second = captured[: self.score_tensors], captured[self.score_tensors :]
        scores = flex.FlexScores(self.score_mod, first, block_mask, second, self.scale)
        if upstream:
            out, grad_out, lse, *grad_lse = upstream
            in_base_2 = grad_lse[0] * math.log(2) if grad_lse else None
            results = flex.backward(q, k, v, out, lse / math.log(2), grad_out, in_base_2, scores)
        else:
            results = flex.forward(q, k, v, scores)  # type: ignore[assignment]
        return [t.transpose(1, 2).contiguous() if t.ndim == 4 else t for t in results]


@lru_cache(maxsize=128)
def _compiled(variant: _Variant) -> Callable[..., Sequence[Tensor]]:
    """Each variant is a function of its own, so that none uses up another's recompile limit."""
    traced = torch.compiler.allow_in_graph(lambda *groups: variant.attend(*groups))

    def attend(tensors: Any, lists: Any, captured: Any) -> Any:
        return traced(tensors, lists, captured)

    attend.__code__ = attend.__code__.replace()
    # Only the marked sizes are dynamic: Inductor fails on a symbolic number of heads.
    return torch.compile(attend, fullgraph=True, dynamic=False)
