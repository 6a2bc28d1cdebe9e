"""Cuts a stage's spans into the sequences of a variable-length attention call.

Such a call has one mask for all of its sequences, aligned at their bottom right corners: none,
causal, or a causal window. A window's upper edge becomes causal if rows and keys are reversed.

    full      causal     window     reversed
    x x x x   x x . .    x x . .    x x x x
    x x x x   x x x .    . x x .    . x x x
    x x x x   x x x x    . . x x    . . x x
"""

import math
from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from dtensor_cp._core.runs import Run
from dtensor_cp._kernels.spans import Spans

FULL, CAUSAL = 0, math.inf  # windows
_FEW_ROWS = 8  # of a window: each by itself fits into any call, and may spare one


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
    """For each batch row. A row that sees a key is in one segment, and a key may be in several."""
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
