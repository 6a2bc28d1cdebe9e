"""Turns a mask's closed form, or a grid of its blocks, into few large tiles.

Kernels know rectangles and lower triangles. A diagonal *start* of a span is neither, so the rows
are cut into strips there, and in each strip only the keys that the edge crosses are partial.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from dtensor_cp._core.runs import Run, union, without
from dtensor_cp.masks._bands import SOME, Band, ClosedForm, Edge, Shape, Span, columns, combine
from dtensor_cp.masks._base import Kind, Mask, Tile, Tiles, batch_slice

# A strip wastes about its height over the span's width; each one costs a few kernel calls.
_STRIPS_PER_WIDTH = 8
_MIN_HEIGHT, _MAX_HEIGHT = 128, 1024
BLOCK = 128  # for masks that bring no block size of their own
_KINDS = {1: Kind.PARTIAL, 2: Kind.FULL}
# The inside of a partial tile is materialised, so its size is bounded.
_PARTIAL_ROWS, _PARTIAL_KEYS = 1024, 4096
_ROWS_PER_BAND = 16  # with shorter bands on average, blocks are the larger tiles
_CHECK_EVERY = 64  # partial tiles, since a check waits for the device


def tiles_of_shapes(shapes: Sequence[Shape]) -> Tiles:
    """The tiles for each batch row's shape, or for one shape that all rows have."""
    tiles = _tiles_of_batch([_tiles_of_shape(shape) for shape in shapes])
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
        if span.start.slope or (span.level == SOME and span.stop.slope)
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
        yield from _bounded(Tile(rows, keys, Kind.PARTIAL))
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


def any_in_blocks(flags: Tensor) -> Tensor:
    """Which blocks of ``[batch, heads, rows, keys]`` have a flag, for each batch row."""
    flat = flags.any(1) if flags.size(1) > 1 else flags[:, 0]
    for _ in range(2):
        padded = F.pad(flat, (0, -flat.size(2) % BLOCK))
        flat = padded.unflatten(2, (-1, BLOCK)).any(-1).mT
    return flat


def tiles_of_grid(
    visible: Tensor, full: Tensor, block: tuple[int, int], q_len: int, k_len: int
) -> Tiles:
    """The tiles for flags by batch row and block: any pair is ``visible``, or it is ``full``."""
    codes = (visible.to(torch.int8) + (visible & full)).cpu()
    return _tiles_of_batch([_tiles_of_codes(grid, block, q_len, k_len) for grid in codes])


def _tiles_of_batch(by_batch: list[list[Tile]]) -> Tiles:
    """All batch rows' tiles. One that every row has is listed once, so it runs as one call."""
    if len(by_batch) <= 1:
        return Tiles(tile for tiles in by_batch for tile in tiles)
    common = set(by_batch[0]).intersection(*by_batch[1:])
    own = [
        tile._replace(batch=batch)
        for batch, tiles in enumerate(by_batch)
        for tile in tiles
        if tile not in common
    ]
    return Tiles([tile for tile in by_batch[0] if tile in common] + own)


def _tiles_of_codes(grid: Tensor, block: tuple[int, int], q_len: int, k_len: int) -> list[Tile]:
    height, width = block
    # Only the places where a row changes its code reach Python.
    padded = F.pad(grid, (1, 1))
    rows, columns = (padded[:, 1:] != padded[:, :-1]).nonzero(as_tuple=True)
    changes = zip(rows.tolist(), columns.tolist(), padded[rows, columns + 1].tolist(), strict=True)
    by_row = {row: list(found) for row, found in groupby(changes, key=lambda change: change[0])}

    tiles: list[Tile] = []
    growing: dict[tuple[int, int, int], int] = {}  # (first key, end, code) -> first row
    for i in range(len(grid) + 1):
        row = min(i * height, q_len)
        strips = [
            (start * width, min(stop * width, k_len), code)
            for (_, start, code), (_, stop, _) in pairwise(by_row.get(i, ()))
            if code
        ]
        continued = {strip: growing.pop(strip, row) for strip in strips}
        for (first_key, end, code), first_row in growing.items():
            tiles += _bounded(Tile((first_row, row), (first_key, end), _KINDS[code]))
        growing = continued
    return tiles


def _bounded(tile: Tile) -> list[Tile]:
    if tile.kind is Kind.FULL:
        return [tile]
    (top, bottom), (left, right) = tile.rows, tile.keys
    return [
        tile._replace(
            rows=(row, min(row + _PARTIAL_ROWS, bottom)),
            keys=(key, min(key + _PARTIAL_KEYS, right)),
        )
        for row in range(top, bottom, _PARTIAL_ROWS)
        for key in range(left, right, _PARTIAL_KEYS)
    ]


def simplified(tiles: Tiles, mask: Mask, q_len: int, k_len: int, device: torch.device) -> Tiles:
    """Fewer and larger tiles for the same pairs, or else ``tiles``. Reads the partial ones once.

    In most masks each row sees one interval of keys, whose ends stay or move with the diagonal.
    Then a few large tiles replace the many small ones there, and need no mask in the kernel.
    """
    partial = [tile for tile in tiles if tile.kind is Kind.PARTIAL]
    if not partial:
        return tiles
    first, end, count = torch.zeros(
        3, mask.batch_size or 1, q_len, dtype=torch.int64, device=device
    )
    first += k_len
    irregular = torch.zeros((), dtype=torch.bool, device=device)
    for i, tile in enumerate(partial + [tile for tile in tiles if tile.kind is Kind.FULL]):
        (left, right), rows = tile.keys, slice(*tile.rows)
        at = batch_slice(tile.batch), rows
        if tile.kind is Kind.FULL:
            first[at].clamp_(max=left), end[at].clamp_(min=right), count[at].add_(right - left)
            continue
        seen = mask.piece((tile.rows,), (tile.keys,), device, tile.batch).bias
        shared = seen[: len(first[at]), :1]
        irregular |= (seen != shared).any()
        keys = torch.arange(left, right, dtype=torch.int32, device=device)
        low, high = keys.where(shared, k_len).amin(-1), (keys + 1).where(shared, 0).amax(-1)
        number = shared.expand(-1, -1, -1, right - left).sum(-1)
        irregular |= (number < high - low).any()
        if i % _CHECK_EVERY == 0 and irregular:
            return tiles
        first[at].clamp_(max=low[:, 0]), end[at].clamp_(min=high[:, 0])
        count[at].add_(number[:, 0])
    first = first.minimum(end)  # an empty row starts and ends at 0
    if irregular or (count != end - first).any():
        return tiles
    shapes = [_shape(*row, k_len) for row in zip(first.cpu(), end.cpu(), strict=True)]
    if any(shape is None for shape in shapes):
        return tiles
    closed = tiles_of_shapes([shape or [] for shape in shapes])
    return closed if len(closed) <= len(tiles) else tiles


def _shape(first: Tensor, end: Tensor, k_len: int) -> Shape | None:
    slopes = torch.stack([first.diff(), end.diff()], 1)
    changes = ((slopes[1:] != slopes[:-1]).any(1).nonzero().flatten() + 1).tolist()
    if len(changes) > 8 + len(first) // _ROWS_PER_BAND:
        return None
    starts, stops = first.tolist(), end.tolist()
    bands: Shape = []
    top = 0
    # The steps from row to row are the same up to each change, so one band reaches that row.
    for last in [*changes, len(starts) - 1]:
        while top <= last:
            steps = [edge[min(top + 1, last)] - edge[top] for edge in (starts, stops)]
            bottom, steps = (last + 1, steps) if set(steps) <= {0, 1} else (top + 1, [0, 0])
            edges = (Edge(e[top] - s * top, s) for e, s in zip((starts, stops), steps, strict=True))
            bands.append(Band(top, bottom, (Span(next(edges), next(edges)),)))
            top = bottom
    return combine(bands, columns(len(starts), 0, k_len), min)
