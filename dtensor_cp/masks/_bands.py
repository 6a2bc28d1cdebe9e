"""The shape of a mask in closed form: bands of rows, each crossed by spans of visible keys.

A span's edges are vertical or follow a diagonal, so it is a trapezoid. The intersection and the
union of two such shapes are such shapes again, of a size that does not depend on the length.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import groupby, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._core.runs import CPU

HIDDEN, SOME, ALL = range(3)


class Edge(NamedTuple):
    offset: int
    slope: int = 0  # 0 or 1

    def at(self, row: int) -> int:
        return self.offset + self.slope * row


class Span(NamedTuple):
    """In each row, ``level`` of the keys from ``start`` up to ``stop`` are visible."""

    start: Edge
    stop: Edge
    level: int = ALL


class Band(NamedTuple):
    """The spans ascend, and no two edges cross between ``top`` and ``bottom``."""

    top: int
    bottom: int
    spans: tuple[Span, ...]


# The bands ascend, none is without rows, and together they hold every row.
Shape = list[Band]


class ClosedForm:
    """A mask's bands, for kernels: the shape of each batch row, or one shape for all."""

    def __init__(self, shapes: Sequence[Shape]) -> None:
        self._shapes = shapes

    @cached_property
    def has_one_span(self) -> bool:
        """Whether each row sees one run of keys, or none."""
        spans = (band.spans for shape in self._shapes for band in shape)
        return all(not own or (len(own) == 1 and own[0].level == ALL) for own in spans)

    def spans_at(self, rows: Tensor) -> Tensor:
        """``[2, batch or 1, rows]``: where that run starts and stops."""
        edges = []
        for tops, numbers in self._tables:
            own = numbers[:, torch.searchsorted(tops, rows, right=True) - 1]
            edges.append(own[::2] + own[1::2] * rows)
        return torch.stack(edges, 1)

    @cached_property
    @_compat.outside_modes
    def _tables(self) -> list[tuple[Tensor, Tensor]]:
        tables = []
        for shape in self._shapes:
            bands = [
                (top, *own[0].start, *own[0].stop) if own else (top, 0, 0, 0, 0)
                for top, _, own in shape
            ]
            numbers = torch.tensor(bands, dtype=torch.int64, device=CPU).T.contiguous()
            tables.append((numbers[0], numbers[1:]))
        return tables


def uniform(q_len: int, *spans: Span) -> Shape:
    return [Band(0, q_len, spans)] if q_len else []


def columns(q_len: int, start: int, stop: int) -> Shape:
    return uniform(q_len, Span(Edge(start), Edge(stop)))


def combine(first: Shape, second: Shape, pick: Callable[[int, int], int]) -> Shape:
    """The intersection if ``pick`` is ``min``, and the union if it is ``max``."""
    shape: Shape = []
    for start, stop, *sides in _overlaps(first, second):
        for top, bottom in pairwise([start, *_crossings(start, stop, *sides), stop]):
            spans = _overlay(top, bottom, sides, pick)
            if shape and shape[-1].spans == spans:
                top = shape.pop().top
            shape.append(Band(top, bottom, spans))
    return shape


def _overlaps(
    first: Shape, second: Shape
) -> Iterator[tuple[int, int, tuple[Span, ...], tuple[Span, ...]]]:
    i = j = top = 0
    while i < len(first):
        a, b = first[i], second[j]
        bottom = min(a.bottom, b.bottom)
        yield top, bottom, a.spans, b.spans
        i, j, top = i + (a.bottom == bottom), j + (b.bottom == bottom), bottom


def _crossings(top: int, bottom: int, *sides: tuple[Span, ...]) -> list[int]:
    edges = [edge for spans in sides for span in spans for edge in (span.start, span.stop)]
    diagonals = [edge.offset for edge in edges if edge.slope]
    rows = {edge.offset - diagonal for edge in edges if not edge.slope for diagonal in diagonals}
    # Edges that meet in the first or the last row keep their order.
    return sorted(row for row in rows if top < row < bottom - 1)


def _overlay(
    top: int, bottom: int, sides: list[tuple[Span, ...]], pick: Callable[[int, int], int]
) -> tuple[Span, ...]:
    changes = sorted(
        (edge.at(top) + edge.at(bottom - 1), edge, side, change)
        for side, spans in enumerate(sides)
        for start, stop, level in spans
        for edge, change in ((start, level), (stop, -level))
    )
    result: list[Span] = []
    levels, opened, level = [HIDDEN, HIDDEN], Edge(0), HIDDEN
    for _, coinciding in groupby(changes, key=lambda change: change[0]):
        for _, edge, side, change in coinciding:  # noqa: B007
            levels[side] += change
        if pick(*levels) != level:
            if level:
                result.append(Span(opened, edge, level))
            opened, level = edge, pick(*levels)
    return tuple(result)
