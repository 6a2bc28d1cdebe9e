"""Our CPU kernels as a backend. The tiles that they cannot take go to torch's."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._core.caching import sized_cache
from dtensor_cp._core.runs import CPU, Ascending, Runs, as_index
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
    additive,
)
from dtensor_cp._kernels.native import operators
from dtensor_cp._kernels.request import Request
from dtensor_cp._kernels.tiled.backend import TileLoop
from dtensor_cp.masks._base import Kind, Tile
from dtensor_cp.masks._builtin import Builtin

_UNAVAILABLE = "it needs an x86 CPU, a C++ compiler, and fp32, bf16 or fp16"
_MOST_ROWS = 32  # in decoding, of all heads in a group; beyond, BLAS is faster
_KINDS = {Kind.FULL: 0, Kind.CAUSAL: 1, Kind.PARTIAL: 2}


class Native(Backend):
    name = "native"

    def declines(self, request: Request, pairs: Pairs) -> str | None:
        if not request.hardware.native:
            return _UNAVAILABLE
        return None if request.is_plain else "it takes no score_mod, dropout or learned bias"

    def prepare(self, request: Request, pairs: Pairs, upload: Upload) -> list[Launch]:
        return [_NativeLaunch(request, pairs, tiles) for tiles in pairs.groups]

    def reads_unsorted_keys(self, request: Request, pairs: Pairs) -> bool:
        tables = (_table_of(own, pairs.rows, pairs.keys, request.builtin) for own in pairs.groups)
        return not any(table.others for table in tables)

    def declines_decoding(self, q: Tensor, k: Tensor, v: Tensor, scores: Scores) -> str | None:
        if scores.softcap is not None:
            return "it takes no soft-capping"
        in_vectors = all(t.stride(3) == 1 and not t.size(3) % 8 for t in (k, v))
        rows = q.size(1) // k.size(1) * q.size(2)
        if in_vectors and k.dtype == v.dtype and rows <= _MOST_ROWS and operators.reads(q, k, v):
            return None
        return f"{_UNAVAILABLE}; and few queries"

    def decode(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scores: Scores) -> State:
        bias = None if mask is None else additive(mask, torch.float32)
        return operators.split_states(q, k, v, bias, scores.scale_for(q))


class _NativeLaunch(Launch):
    def __init__(self, request: Request, pairs: Pairs, tiles: tuple[Tile, ...]) -> None:
        self._key, self._unsorted = (tiles, pairs.rows, pairs.keys, request.builtin), pairs.unsorted
        others = _table_of(*self._key).others
        self._has_tiles = len(others) < len(tiles)
        self._rest = TileLoop(request, pairs, others) if others else None

    def forward(self, given: Operands, state: RunningState) -> None:
        if self._has_tiles:
            operators.attend_tiles(*self._arguments(given), state.out.value, state.lse)
        if self._rest:
            self._rest.forward(given, state)

    def backward(self, given: Operands, upstream: Upstream, totals: Totals) -> None:
        if self._has_tiles:
            sums = totals.q.value, totals.k.value, totals.v.value
            operators.attend_tiles_backward(*self._arguments(given), *upstream, *sums)
        if self._rest:
            self._rest.backward(given, upstream, totals)

    def _arguments(self, given: Operands) -> tuple[Any, ...]:
        table, slots = _table_of(*self._key), _slots_of(self._unsorted) if self._unsorted else None
        return table.tiles, table.spans, slots, given.problem.scale, given.q, given.k, given.v


class _TileTable(NamedTuple):
    tiles: Tensor  # a row for each ``Tile`` of tiles.h
    spans: Tensor  # the first key and the end, for each row of the partial tiles
    others: tuple[Tile, ...]  # which the kernel cannot take


@sized_cache(256, lambda table: table.tiles.nbytes + table.spans.nbytes)
@_compat.outside_modes
def _table_of(
    tiles: tuple[Tile, ...], rows: Ascending, keys: Ascending, mask: Builtin | None
) -> _TileTable:
    """Clipped tiles as the kernel reads them. A partial one needs one run of keys in each row."""
    taken, others, first_span = [], [], 0
    spans = [torch.empty((0, 2), dtype=torch.int64, device=CPU)]
    for tile in tiles:
        own = _spans(tile, rows, keys, mask) if mask and tile.kind is Kind.PARTIAL else None
        if own is None and tile.kind is Kind.PARTIAL:
            others.append(tile)
            continue
        batch = -1 if tile.batch is None else tile.batch
        taken.append((*tile.rows, *tile.keys, batch, _KINDS[tile.kind], first_span))
        if own is not None:
            spans.append(own)
            first_span += len(own)
    numbers = torch.tensor(taken, dtype=torch.int64, device=CPU)
    return _TileTable(numbers, torch.cat(spans), tuple(others))


@sized_cache(256, lambda slots: slots.nbytes)
@_compat.outside_modes
def _slots_of(arrival: Runs) -> Tensor:
    """For each key in ascending order, its place among the keys as they arrived."""
    return as_index(arrival).argsort()


def _spans(tile: Tile, rows: Ascending, keys: Ascending, mask: Builtin) -> Tensor | None:
    positions = rows.positions(tile.rows), keys.positions(tile.keys)
    by_batch = mask.piece(*positions, CPU, tile.batch).bias[:, 0]
    seen = by_batch[0]
    run_counts = (seen[:, 1:] > seen[:, :-1]).sum(1) + seen[:, 0]
    if run_counts.max() > 1 or not all(torch.equal(seen, other) for other in by_batch[1:]):
        return None
    starts = seen.view(torch.uint8).argmax(1) + tile.keys[0]
    return torch.stack([starts, starts + seen.sum(1)], 1)
