"""From a grid of blocks, each hidden, partial or full, to few large tiles."""

from dataclasses import dataclass
from itertools import groupby, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from dtensor_cp.masks._base import Kind, Tile, Tiles

BLOCK = 128  # for masks that bring no block size of their own
_KINDS = {1: Kind.PARTIAL, 2: Kind.FULL}
# The inside of a partial tile is materialised, so its size is bounded.
_PARTIAL_ROWS, _PARTIAL_KEYS = 1024, 4096


def any_in_blocks(flags: Tensor) -> Tensor:
    """From ``[batch, heads, rows, keys]`` to ``[batch, row blocks, key blocks]``."""
    flat = flags.any(1) if flags.size(1) > 1 else flags[:, 0]
    for _ in range(2):
        padded = F.pad(flat, (0, -flat.size(2) % BLOCK))
        flat = padded.unflatten(2, (-1, BLOCK)).any(-1).mT
    return flat


def without_repeats(tensor: Tensor) -> Tensor:
    """Undoes `expand`."""
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


@dataclass(frozen=True)
class Lookup:
    """Reads one entry of a tensor that broadcasts to ``[batch, heads, rows, keys]``."""

    dims: tuple[int, ...]  # those that it has

    @classmethod
    def of(cls, tensor: Tensor) -> tuple[Tensor, "Lookup"]:
        return tensor.squeeze(), cls(tuple(i for i, n in enumerate(tensor.shape) if n != 1))

    def __call__(self, b: Tensor, h: Tensor, i: Tensor, j: Tensor, tensor: Tensor) -> Tensor:
        return tensor[tuple((b, h, i, j)[dim] for dim in self.dims)] if self.dims else tensor


def tiles_of_grid(
    visible: Tensor, full: Tensor, block: tuple[int, int], q_len: int, k_len: int
) -> Tiles:
    """For each batch row and block: whether any pair is ``visible``, and whether it is ``full``."""
    codes = (visible.to(torch.int8) + (visible & full)).cpu()
    return tiles_of_batch([_tiles_of_codes(grid, block, q_len, k_len) for grid in codes])


def tiles_of_batch(by_batch: list[list[Tile]]) -> Tiles:
    """A tile that every batch row has runs as one kernel call."""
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
            tiles += bounded(Tile((first_row, row), (first_key, end), _KINDS[code]))
        growing = continued
    return tiles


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
