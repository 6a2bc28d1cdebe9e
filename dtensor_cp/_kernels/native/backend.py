"""Our CPU kernels as a backend. The tiles that they cannot take go to torch's."""

from typing import Any

import torch
from torch import Tensor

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
from dtensor_cp._kernels.native import attention, decode
from dtensor_cp._kernels.native.table import slots_of, table_of
from dtensor_cp._kernels.request import Request
from dtensor_cp._kernels.tiled.backend import TileLoop
from dtensor_cp._kernels.tiled.kernel import additive
from dtensor_cp.masks._base import Tile

_UNAVAILABLE = "it needs an x86 CPU, a C++ compiler, and fp32, bf16 or fp16"


class Native(Backend):
    name = "native"
    takes_lazy_sums = False

    def declines(self, request: Request, pairs: Pairs) -> str | None:
        if not request.hardware.native:
            return _UNAVAILABLE
        return None if request.is_plain else "it takes no score_mod, dropout or learned bias"

    def prepare(self, request: Request, pairs: Pairs, upload: Upload) -> list[Launch]:
        return [_NativeCall(request, pairs, tiles) for tiles in pairs.groups]

    def reads_unsorted_keys(self, request: Request, pairs: Pairs) -> bool:
        tables = (table_of(own, pairs.rows, pairs.keys, request.builtin) for own in pairs.groups)
        return not any(table.others for table in tables)

    def declines_decoding(self, q: Tensor, k: Tensor, v: Tensor, scores: Scores) -> str | None:
        if scores.softcap is not None:
            return "it takes no soft-capping"
        return None if decode.accepts(q, k, v) else f"{_UNAVAILABLE}; and few queries"

    def decode(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, cap: float | None
    ) -> tuple[Tensor, Tensor]:
        bias = None if mask is None else additive(mask, torch.float32)
        return decode.split_states(q, k, v, bias, scale)


class _NativeCall(Launch):
    def __init__(self, request: Request, pairs: Pairs, tiles: tuple[Tile, ...]) -> None:
        self._key, self._unsorted = (tiles, pairs.rows, pairs.keys, request.builtin), pairs.unsorted
        others = table_of(*self._key).others
        self._has_tiles = len(others) < len(tiles)
        self._rest = TileLoop(request, pairs, others) if others else None

    def forward(self, given: Operands, state: RunningState, saved: dict[Any, Any]) -> None:
        if self._has_tiles:
            attention.forward(*self._arguments(given), state.out.value, state.lse)
        if self._rest:
            self._rest.forward(given, state, saved)

    def backward(
        self, given: Operands, upstream: Upstream, totals: Totals, saved: dict[Any, Any]
    ) -> None:
        if self._has_tiles:
            sums = totals.q.value, totals.k.value, totals.v.value
            attention.backward(*self._arguments(given), *upstream, *sums)
        if self._rest:
            self._rest.backward(given, upstream, totals, saved)

    def _arguments(self, given: Operands) -> tuple[Any, ...]:
        table, slots = table_of(*self._key), slots_of(self._unsorted) if self._unsorted else None
        return table.tiles, table.spans, slots, given.problem.scale, given.q, given.k, given.v
