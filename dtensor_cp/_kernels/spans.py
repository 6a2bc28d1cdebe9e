"""Stages in which each row sees one span of keys, as in causal masks, documents and windows.

Keys are stored in ascending order, so a run of positions is a run of stored keys too, whichever of
them a stage holds.

The spans are cut into segments, the sequences of a variable-length attention call.
Such a call has one mask for all of its sequences, aligned at their bottom right corners: none,
causal, or a causal window. A window's upper edge becomes causal if rows and keys are reversed.

    full      causal     window     reversed
    x x x x   x x . .    x x . .    x x x x
    x x x x   x x x .    . x x .    . x x x
    x x x x   x x x x    . . x x    . . x x
"""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dtensor_cp._core.runs import CPU, Ascending, Run, as_index
from dtensor_cp.masks._bands import ClosedForm
from dtensor_cp.masks._base import Kind, Tile

FULL, CAUSAL = 0, math.inf  # windows
_FEW_ROWS = 8  # of a window: each by itself fits into any call, and may spare one


class Spans(NamedTuple):
    """Each row's keys as storage offsets, ``[batch or 1, rows]``. An empty row has 0 and 0."""

    starts: Tensor
    stops: Tensor


def spans_of(
    tiles: Sequence[Tile],
    rows: Ascending,
    keys: Ascending,
    batch: int,
    closed_form: ClosedForm | None,
) -> Spans | None:
    """Each row's run of keys, or None if a row may see several."""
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


class Segment(NamedTuple):
    """One sequence of a call."""

    batch: int
    rows: Run
    keys: Run
    window: float  # the most keys that a row sees, or FULL or CAUSAL
    is_reversed: bool = False

    @property
    def height(self) -> int:
        return self.rows[1] - self.rows[0]

    @property
    def width(self) -> int:
        return self.keys[1] - self.keys[0]


def segments_of(spans: Spans) -> list[list[Segment]]:
    """Each batch row's segments. A row that sees a key is in one, and a key may be in several."""
    return [list(_segments(*edges)) for edges in zip(*spans, strict=True)]


def calls_of(by_batch: list[list[Segment]], batch: int) -> dict[float, list[Segment]]:
    """The segments by the window of their call, in as few calls as their windows allow."""
    segments = [one._replace(batch=b) for b in range(batch) for one in by_batch[b % len(by_batch)]]
    windows = {one.window for one in segments if one.height > 1}
    widest = max(windows - {FULL, CAUSAL}, default=0)
    if any(one.window == CAUSAL and one.height > 1 and one.width > widest for one in segments):
        widest = CAUSAL
    calls: dict[float, list[Segment]] = {}
    for one in segments:
        window = widest if one.window == CAUSAL else one.window
        if one.height == 1:
            window = widest if one.width <= widest else FULL
        calls.setdefault(window, []).append(one)
    return calls


def _segments(first_keys: Tensor, ends: Tensor) -> Iterator[Segment]:
    steps = torch.stack([first_keys.diff(), ends.diff()], 1)
    starts, stops = first_keys.tolist(), ends.tolist()
    final = len(starts) - 1
    # The rows at which the step to the next row changes.
    bends = [*((steps[1:] != steps[:-1]).any(1).nonzero().flatten() + 1).tolist(), final]

    def step_at(row: int) -> tuple[int, int] | None:
        if row == final or not stops[row + 1]:
            return None
        return starts[row + 1] - starts[row], stops[row + 1] - stops[row]

    def bend_after(row: int) -> int:
        return bends[bisect_right(bends, row)]

    top = 0
    while top <= final:
        if not stops[top]:
            top = top + 1 if top == final or stops[top + 1] else bend_after(top) + 1
            continue
        step, last, window = step_at(top), top, CAUSAL
        if step in ((0, 0), (0, 1), (1, 0), (1, 1)):
            last = bend_after(top)
            window = FULL if step == (0, 0) else CAUSAL
        if step == (0, 1) and step_at(last) == (1, 1):  # the start of a window, and the rest
            last, window = bend_after(last), stops[last] - starts[last]
        elif step == (1, 1):
            last -= step_at(last) in ((0, 0), (0, 1))  # that row starts the next document
            last, window = (last if last - top >= _FEW_ROWS else top), stops[top] - starts[top]
        yield Segment(0, (top, last + 1), (starts[top], stops[last]), window, step == (1, 0))
        top = last + 1
