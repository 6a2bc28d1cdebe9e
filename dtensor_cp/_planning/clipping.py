"""Clips global tiles to the rows and keys that a rank has at hand.

Rows and keys are stored in ascending order. So a rectangle stays one rectangle, however scattered
its positions are, and a causal tile becomes a staircase of rectangles and square triangles.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate

from dtensor_cp._core.runs import Ascending
from dtensor_cp.masks._base import Kind, Tile, Tiles

_WORTH_CUTTING = 256 * 256  # pairs; a smaller tile hides no transfer
_WORTH_A_CALL = 32 * 32  # pairs; for less, a second call costs more than it hides
_ROW_BLOCK = 128  # kernels waste nothing on a multiple of so many rows


def clip(tiles: Iterable[Tile], rows: Ascending, keys: Ascending) -> tuple[Tile, ...]:
    """Tiles in storage offsets. None is empty, and the causal ones are square, as kernels need."""
    clipped: list[Tile] = []
    for tile in tiles:
        (top, bottom), (left, right) = map(rows.below, tile.rows), map(keys.below, tile.keys)
        if top == bottom or left == right:
            continue
        if tile.kind is Kind.CAUSAL:
            for step in _staircase(tile, rows, keys):
                clipped += step.tiles(left, tile.batch)
        else:
            clipped.append(Tile((top, bottom), (left, right), tile.kind, batch=tile.batch))
    return Tiles(tile for tile in clipped if tile.area)


def halve(tiles: tuple[Tile, ...]) -> tuple[tuple[Tile, ...], tuple[Tile, ...]]:
    """Splits clipped tiles into two lists with about half of the work each. Neighbours stay so."""
    total = sum(map(_pairs, tiles))
    if total <= _WORTH_A_CALL:
        return Tiles(tiles), ()
    sums = list(accumulate(map(_pairs, tiles), initial=0))
    i = bisect_right(sums, total / 2) - 1
    if (pairs := _pairs(tiles[i])) > max(0.6 * total, _WORTH_CUTTING):
        upper, lower = _cut(tiles[i], (total / 2 - sums[i]) / pairs)
        if upper:
            return Tiles((*tiles[:i], *upper)), Tiles((*lower, *tiles[i + 1 :]))
    middle = min(reversed(range(len(sums))), key=lambda i: abs(2 * sums[i] - total))
    return Tiles(tiles[:middle]), Tiles(tiles[middle:])


def _pairs(tile: Tile) -> int:
    return tile.area // (2 if tile.kind is Kind.CAUSAL else 1)


def _cut(tile: Tile, share: float) -> tuple[list[Tile], list[Tile]]:
    """Cuts a tile between two rows, so that no row is loaded twice. About ``share`` lies above."""
    (top, bottom), (left, right), kind, _, batch = tile
    height = int((bottom - top) * (share**0.5 if kind is Kind.CAUSAL else share))
    rounded = round(height / _ROW_BLOCK) * _ROW_BLOCK
    middle = top + (rounded if 0 < rounded < bottom - top else height)
    if middle == top:
        return [], [tile]
    if kind is not Kind.CAUSAL:
        return [tile._replace(rows=(top, middle))], [tile._replace(rows=(middle, bottom))]
    corner = left + middle - top
    upper = tile._replace(rows=(top, middle), keys=(left, corner))
    lower = tile._replace(rows=(middle, bottom), keys=(corner, right))
    return [upper], [Tile((middle, bottom), (left, corner), Kind.FULL, batch=batch), lower]


@dataclass
class _Stair:
    """Rows whose visible keys end at ``end`` in the first row, and ``slope`` later in each next."""

    top: int
    bottom: int
    end: int
    slope: int

    def absorb(self, below: "_Stair") -> bool:
        height = self.bottom - self.top
        for slope in (0, 1):
            fits = all(s.slope == slope or s.bottom - s.top == 1 for s in (self, below))
            if fits and below.end == self.end + slope * height:
                self.bottom, self.slope = below.bottom, slope
                return True
        return False

    def tiles(self, left: int, batch: int | None) -> list[Tile]:
        top, end = self.top, self.end
        if not self.slope or self.bottom - top == 1:
            return [Tile((top, self.bottom), (left, end), Kind.FULL, batch=batch)]
        if end == left:  # the first row sees nothing
            top, end = top + 1, end + 1
        rows, corner = (top, self.bottom), end - 1
        square = Tile(rows, (corner, corner + self.bottom - top), Kind.CAUSAL, corner - top, batch)
        return [Tile(rows, (left, corner), Kind.FULL, batch=batch), square]


def _staircase(tile: Tile, rows: Ascending, keys: Ascending) -> list[_Stair]:
    steps: list[_Stair] = []
    for step in _unjoined_steps(tile, rows, keys):
        if not steps or not steps[-1].absorb(step):
            steps.append(step)
    return steps


def _unjoined_steps(tile: Tile, rows: Ascending, keys: Ascending) -> Iterator[_Stair]:
    (left, right), diagonal = tile.keys, tile.diagonal

    def step(first: int, stop: int, slope: int) -> Iterator[_Stair]:
        if first < stop:
            top, end = rows.below(first), keys.below(min(max(first + diagonal + 1, left), right))
            yield _Stair(top, top + stop - first, end, slope)

    for row, end_row in rows.within(*tile.rows):
        # A row sees one key more than the row above exactly when its diagonal key is at hand.
        for low, high in keys.within(max(row + diagonal, left), min(end_row + diagonal, right)):
            yield from step(row, low - diagonal, 0)
            yield from step(low - diagonal, high - diagonal, 1)
            row = high - diagonal
        yield from step(row, end_row, 0)
