"""How many pairs the rows of a mask hold."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._core.runs import CPU
from dtensor_cp.masks._bands import ALL, Shape
from dtensor_cp.masks._base import Kind, Mask, Tile
from dtensor_cp.masks._builtin import Builtin

# (top, bottom, a, b): each row i from top up to bottom holds a + b * i pairs.
_Ramp = tuple[int, int, int, int]


@_compat.outside_modes
def pairs_above(mask: Mask, length: int, rows: Sequence[int], exact: bool) -> list[int]:
    """For each of ``rows``, the pairs in the rows above it, summed over ``mask.batch_size``.

    Unless ``exact``, no mask is evaluated: a partial tile with no closed form counts as full,
    which is also what it costs.
    """
    shapes = mask.shapes(length, length) if isinstance(mask, Builtin) else None
    if shapes is not None and all(map(_is_closed_form, shapes)):
        return _summed((ramp for shape in shapes for ramp in _shape_ramps(shape)), rows)
    tiles = mask.tiles(length, length)
    totals = _summed(_tile_ramps(tiles, mask.batch_size or 1), rows)
    if not (partial := [tile for tile in tiles if exact and tile.kind is Kind.PARTIAL]):
        return totals
    hidden = torch.zeros(length + 1, dtype=torch.int64, device=CPU)
    for tile in partial:
        hidden[1:][slice(*tile.rows)] += _hidden_pairs(mask, tile)
    above = hidden.cumsum_(0)[torch.tensor(rows, dtype=torch.int64, device=CPU)].tolist()
    return [total - less for total, less in zip(totals, above, strict=True)]


def _is_closed_form(shape: Shape) -> bool:
    return all(span.level == ALL for band in shape for span in band.spans)


def _shape_ramps(shape: Shape) -> Iterator[_Ramp]:
    for top, bottom, spans in shape:
        for start, stop, _ in spans:
            yield top, bottom, stop.offset - start.offset, stop.slope - start.slope


def _tile_ramps(tiles: Iterable[Tile], batch_size: int) -> Iterator[_Ramp]:
    for (top, bottom), (left, right), kind, diagonal, batch in tiles:
        times, whole = batch_size if batch is None else 1, top
        if kind is Kind.CAUSAL:
            first, whole = (min(max(key - diagonal, top), bottom) for key in (left, right))
            yield first, whole, times * (diagonal + 1 - left), times
        yield whole, bottom, times * (right - left), 0


def _summed(ramps: Iterable[_Ramp], rows: Sequence[int]) -> list[int]:
    """Between two ends of ramps, the pairs above row r are ``c + a * r + b * r * (r - 1) / 2``."""
    ends = [(0, 0, 0)]
    for top, bottom, a, b in ramps:
        ends += (top, a, b), (bottom, -a, -b)
    ends.sort()
    places, terms, (c, a, b) = [row for row, _, _ in ends], [], (0, 0, 0)
    for row, more_a, more_b in ends:
        c, a, b = c - more_a * row - more_b * (row * (row - 1) // 2), a + more_a, b + more_b
        terms.append((c, a, b))
    found = (terms[bisect_right(places, row) - 1] for row in rows)
    return [c + a * r + b * (r * (r - 1) // 2) for r, (c, a, b) in zip(rows, found, strict=True)]


def _hidden_pairs(mask: Mask, tile: Tile) -> Tensor:
    bias = mask.piece((tile.rows,), (tile.keys,), CPU, tile.batch).bias
    hidden = (~bias if bias.dtype == torch.bool else bias.isneginf()).all(1)
    if mask.batch_size is None:
        hidden = hidden.all(0, keepdim=True)
    batch = (mask.batch_size or 1) if tile.batch is None else 1
    sizes = (stop - start for start, stop in (tile.rows, tile.keys))
    return hidden.expand(batch, *sizes).sum((0, 2)).to(CPU)
