"""From a shape to few large tiles.

Kernels know rectangles and lower triangles. A diagonal *start* of a span is neither, so the rows
are cut into strips there, and in each strip only the keys that the edge crosses are partial.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from dtensor_cp._core.runs import Run, union, without
from dtensor_cp.masks._bands import SOME, Band, ClosedForm, Shape, Span
from dtensor_cp.masks._base import Kind, Tile, Tiles
from dtensor_cp.masks._grid import bounded, tiles_of_batch

# A strip wastes about its height over the span's width; each one costs a few kernel calls.
_STRIPS_PER_WIDTH = 8
_MIN_HEIGHT, _MAX_HEIGHT = 128, 1024


def tiles_of_shapes(shapes: Sequence[Shape]) -> Tiles:
    """Of each batch row's shape, or of one for all."""
    tiles = tiles_of_batch([_tiles_of_shape(shape) for shape in shapes])
    tiles.closed_form = ClosedForm(shapes)
    return tiles


def _tiles_of_shape(shape: Shape) -> list[Tile]:
    return _stacked(
        tile for band in shape for rows in _strips(band) for tile in _tiles(rows, band.spans)
    )


def _strips(band: Band) -> Iterable[Run]:
    top, bottom, spans = band
    widths = [
        max(span.stop.at(row) - span.start.at(row) for row in (top, bottom - 1))
        for span in spans
        if span.start.slope or span.level == SOME
    ]
    if not widths:
        return [(top, bottom)]
    height = _MIN_HEIGHT
    while height < _MAX_HEIGHT and 2 * height * _STRIPS_PER_WIDTH <= max(widths):
        height *= 2
    # Cut at multiples of the height, where the blocks of placements end too.
    return pairwise([top, *range(top - top % height + height, bottom, height), bottom])


def _tiles(rows: Run, spans: tuple[Span, ...]) -> Iterator[Tile]:
    top, last = rows[0], rows[1] - 1
    partial = union(_irregular(span, top, last) for span in spans)
    for keys in partial:
        yield from bounded(Tile(rows, keys, Kind.PARTIAL))
    # A partial tile shows all that is visible inside it, whichever span that belongs to.
    for start, stop, _ in spans:
        for keys in without(((start.at(last), stop.at(last)),), partial):
            if stop.at(top) >= keys[1]:
                yield Tile(rows, keys, Kind.FULL)
            else:
                yield Tile(rows, keys, Kind.CAUSAL, stop.offset - 1)


def _irregular(span: Span, top: int, last: int) -> Run:
    start, stop, level = span
    edges_overlap = start.at(last) > stop.at(top)
    return start.at(top), stop.at(last) if level == SOME or edges_overlap else start.at(last)


def _stacked(tiles: Iterable[Tile]) -> list[Tile]:
    """Joins each tile to the one that it continues downwards."""
    result: list[Tile] = []
    ends: dict[tuple[Kind, int, int, int], int] = {}
    for tile in tiles:
        (top, bottom), (left, right) = tile.rows, tile.keys
        # A causal tile goes on only if its diagonal, and not its last key, bounds its last row.
        grows = tile.kind is Kind.CAUSAL and right == bottom + tile.diagonal
        if tile.kind is not Kind.FULL and not grows:
            result.append(tile)
            continue
        bound = tile.diagonal if grows else right
        i = ends.pop((tile.kind, left, bound, top), len(result))
        if i == len(result):
            result.append(tile)
        else:
            result[i] = tile._replace(rows=(result[i].rows[0], bottom))
        ends[tile.kind, left, bound, bottom] = i
    return result
