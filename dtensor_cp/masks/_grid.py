"""From a grid of blocks, each hidden, partial or full, to few large tiles."""

from itertools import groupby

from torch import Tensor

from dtensor_cp.masks._base import Kind, Tile

_KINDS = {1: Kind.PARTIAL, 2: Kind.FULL}
# The inside of a partial tile is materialised, so its size is bounded.
_PARTIAL_ROWS, _PARTIAL_KEYS = 1024, 4096


def tiles_of_grid(
    visible: Tensor, full: Tensor, block: tuple[int, int], q_len: int, k_len: int
) -> tuple[Tile, ...]:
    """``visible`` and ``full`` say of each block whether any pair, and every pair, is seen."""
    height, width = block
    grid: list[list[int]] = (visible.int() + (visible & full).int()).tolist()
    tiles: list[Tile] = []
    growing: dict[tuple[int, int, int], int] = {}  # (first key, end, code) -> first row
    for i, codes in enumerate([*grid, []]):
        row, key, strips = min(i * height, q_len), 0, []
        for code, blocks in groupby(codes):
            end = min(key + width * len(list(blocks)), k_len)
            if code:
                strips.append((key, end, code))
            key = end
        continued = {strip: growing.pop(strip, row) for strip in strips}
        for (first_key, end, code), first_row in growing.items():
            tiles += bounded(Tile((first_row, row), (first_key, end), _KINDS[code]))
        growing = continued
    return tuple(tiles)


def bounded(tile: Tile) -> list[Tile]:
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
