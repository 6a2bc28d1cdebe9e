"""A stage's tiles as the block lists of a flex ``BlockMask``."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from dtensor_cp._core.runs import CPU, Run
from dtensor_cp.masks._base import Kind, Tile, batch_run

BLOCK = 128
HIDDEN, PARTIAL, FULL = range(3)


def grid_of(tiles: Sequence[Tile], batch: int, rows: int, keys: int) -> Tensor:
    """``[batch, row blocks, key blocks]``. A block that sticks out at the end is never full."""
    corners = []
    for tile in tiles:
        for layer, (top, bottom), (left, right) in _rectangles(tile):
            for b in range(*batch_run(tile.batch, batch)) if top < bottom and left < right else ():
                corners += [(layer, b, top, left, 1), (layer, b, bottom, right, 1)]
                corners += [(layer, b, top, right, -1), (layer, b, bottom, left, -1)]
    *places, signs = torch.tensor(corners, dtype=torch.int32, device=CPU).T
    steps = signs.new_zeros(2, batch, _blocks(rows) + 1, _blocks(keys) + 1)
    covered = steps.index_put_(tuple(places), signs, accumulate=True).cumsum_(2).cumsum_(3) > 0
    return covered[:, :, :-1, :-1].sum(0, dtype=torch.int8)


def _rectangles(tile: Tile) -> Iterator[tuple[int, Run, Run]]:
    """Of blocks. Those of layer 0 touch the tile's pairs, and those of layer 1 are all pairs."""
    (top, bottom), (left, right), slope = tile.rows, tile.keys, tile.kind is Kind.CAUSAL
    cuts = range(top - top % BLOCK + BLOCK, bottom, BLOCK) if slope else ()
    for first, stop in pairwise([top, *cuts, bottom]):
        most, least = (right - slope * (bottom - row) for row in (stop, first + 1))
        yield 0, (first // BLOCK, _blocks(stop)), (left // BLOCK, _blocks(most))
        if tile.kind is not Kind.PARTIAL:
            yield 1, (_blocks(first), stop // BLOCK), (_blocks(left), least // BLOCK)


def _blocks(tokens: int) -> int:
    return -(-tokens // BLOCK)


def lists_of(grid: Tensor) -> list[Tensor]:
    """The counts and the indices of each row's partial blocks, and then of its full ones."""
    flags = torch.stack([grid == PARTIAL, grid == FULL])
    counts = flags.sum(-1, dtype=torch.int32)
    width = max(int(counts.max()), 2)  # a size of 1 would be compiled for by itself
    indices = flags.argsort(dim=-1, descending=True, stable=True).int()
    indices = F.pad(indices, (0, width - indices.size(-1)))
    return [t[:, None] for pair in zip(counts, indices, strict=True) for t in pair]
