"""What the layers of a model ask of each block of the sequence: work, and keys."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from dtensor_cp._planning.limits import check_searched
from dtensor_cp._planning.traffic import keys_seen
from dtensor_cp._planning.work import pairs_above
from dtensor_cp.masks._base import Mask, Tile
from dtensor_cp.masks._builtin import Builtin
from dtensor_cp.masks._convert import as_mask
from dtensor_cp.masks._function import FunctionMask

# The distinct masks of a model, each with the number of layers that use it.
Layers = tuple[tuple[Mask, int], ...]
TiledLayers = list[tuple[tuple[Tile, ...], int]]  # the same, with each mask as its tiles


def layers_of(mask: Any, length: int) -> Layers:
    given = mask if isinstance(mask, list | tuple) else [mask]
    if not given:
        raise ValueError(
            "The list of masks is empty. Give one for each layer, or None for no mask."
        )
    converted = {id(one): one for one in given}
    converted = {key: as_mask(one, length, length) for key, one in converted.items()}
    layers = tuple(Counter(converted[id(one)] for one in given).items())
    for layer, _ in layers:
        layer.check_batch(batch_size_of(layers))
        if isinstance(layer, FunctionMask):
            check_searched(length)
    return layers


def batch_size_of(layers: Layers) -> int:
    return max(mask.batch_size or 1 for mask, _ in layers)


def work_above(layers: Layers, length: int, rows: Sequence[int], exact: bool) -> list[int]:
    """`pairs_above`, summed over the layers."""
    totals = [0] * len(rows)
    for mask, times in layers:
        weight = times * batch_size_of(layers) // (mask.batch_size or 1)
        pairs = pairs_above(mask, length, rows, exact and not isinstance(mask, _Tiled))
        totals = [total + weight * more for total, more in zip(totals, pairs, strict=True)]
    return totals


def as_values(layers: Layers, length: int) -> Layers:
    """Stand-ins that can key a cache: they hold no user's tensor, and are equal if tiled alike."""
    return tuple(
        (
            mask
            if isinstance(mask, Builtin)
            else _Tiled(mask.tiles(length, length), mask.batch_size),
            times,
        )
        for mask, times in layers
    )


@dataclass(frozen=True)
class _Tiled(Mask):
    given: tuple[Tile, ...]
    rows: int | None

    @property
    def batch_size(self) -> int | None:
        return self.rows

    def tiles(self, q_len: int, k_len: int) -> tuple[Tile, ...]:
        return self.given


@dataclass(frozen=True)
class Demand:
    """Sets of blocks are bits of Python integers, whose union and size are fast and exact."""

    work: list[int]  # for each block
    reads: list[list[int]]  # for each mask and block: the blocks that it reads
    layers: list[int]  # for each mask: how many layers use it


def work_of_blocks(layers: Layers, length: int, block_size: int) -> list[int]:
    above = work_above(layers, length, [*range(0, length, block_size), length], exact=False)
    return [stop - start for start, stop in pairwise(above)]


def demand_of(work: list[int], tiled: TiledLayers, block_size: int) -> Demand:
    reads = [_blocks_read(tiles, len(work), block_size) for tiles, _ in tiled]
    return Demand(work, reads, [times for _, times in tiled])


def _blocks_read(tiles: Iterable[Tile], blocks: int, size: int) -> list[int]:
    reads = [0] * blocks
    for tile in tiles:
        top, bottom = tile.rows
        for block in range(top // size, -(-bottom // size)):
            start, stop = keys_seen(tile, min(bottom, (block + 1) * size))
            if start < stop:
                reads[block] |= (1 << -(-stop // size)) - (1 << start // size)
    return reads
