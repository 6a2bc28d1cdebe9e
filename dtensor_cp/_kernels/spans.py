"""A stage in which each row sees one run of keys, as in causal masks, documents and windows.

Keys are stored in ascending order, so a run of positions is a run of stored keys too, whichever of
them a stage holds.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dtensor_cp._core.runs import CPU, Ascending, as_index
from dtensor_cp.masks._bands import ClosedForm
from dtensor_cp.masks._base import Kind, Tile


class Spans(NamedTuple):
    """In storage offsets, ``[batch or 1, rows]``, on the host. An empty row has 0 and 0."""

    starts: Tensor
    stops: Tensor


def spans_of(
    tiles: Sequence[Tile],
    rows: Ascending,
    keys: Ascending,
    batch: int,
    closed_form: ClosedForm | None,
) -> Spans | None:
    if closed_form is not None and closed_form.has_one_span:
        edges = closed_form.spans_at(as_index(rows.runs))
        starts, stops = (torch.searchsorted(as_index(keys.runs), edge) for edge in edges)
    elif any(tile.kind is Kind.PARTIAL for tile in tiles):
        return None
    else:
        starts, stops, widths = _covered(tiles, batch, len(rows), len(keys))
        if (widths < stops - starts).any():
            return None
    is_empty = starts >= stops
    return Spans(starts.masked_fill_(is_empty, 0), stops.masked_fill_(is_empty, 0))


def _covered(tiles: Sequence[Tile], batch: int, rows: int, keys: int) -> Tensor:
    """For each row: its first key, the end of its keys, and their number."""
    batch = 1 if all(tile.batch is None for tile in tiles) else batch
    numbers = [
        (b * rows + top, bottom - top, left, right, kind is Kind.CAUSAL)
        for (top, bottom), (left, right), kind, _, own in tiles
        for b in (range(batch) if own is None else [own])
    ]
    table = torch.tensor(numbers, dtype=torch.int64, device=CPU).view(-1, 5)
    ends = table[:, 1].cumsum(0).repeat_interleave(table[:, 1])
    top, height, left, right, causal = table.repeat_interleave(table[:, 1], 0).T
    below = ends - 1 - torch.arange(len(ends), device=CPU)  # the tile's rows under this one
    row, stop = top + height - 1 - below, right - causal * below
    result = table.new_zeros(3, batch * rows)
    result[0].fill_(keys).scatter_reduce_(0, row, left, "amin")
    result[1].scatter_reduce_(0, row, stop, "amax")
    result[2].index_add_(0, row, stop - left)
    return result.view(3, batch, rows)
