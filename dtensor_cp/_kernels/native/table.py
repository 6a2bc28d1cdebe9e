"""The tiles of a stage, as the compiled kernel reads them."""

from typing import NamedTuple

import torch
from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._core.caching import sized_cache
from dtensor_cp._core.runs import CPU, Ascending, Runs, as_index
from dtensor_cp.masks._base import Kind, Tile
from dtensor_cp.masks._builtin import Builtin

_KINDS = {Kind.FULL: 0, Kind.CAUSAL: 1, Kind.PARTIAL: 2}


class Table(NamedTuple):
    tiles: Tensor  # a row for each ``Tile`` of tiles.h
    spans: Tensor  # the first key and the end, for each row of the partial tiles
    others: tuple[Tile, ...]  # which the kernel cannot take


@sized_cache(256, lambda table: table.tiles.nbytes + table.spans.nbytes)
@_compat.outside_modes
def table_of(
    tiles: tuple[Tile, ...], rows: Ascending, keys: Ascending, mask: Builtin | None
) -> Table:
    """Of clipped tiles. A partial one is taken if each row sees one run of keys, as in a window."""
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
    return Table(numbers, torch.cat(spans), tuple(others))


@sized_cache(256, lambda slots: slots.nbytes)
@_compat.outside_modes
def slots_of(arrival: Runs) -> Tensor:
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
