"""The masks of a model's layers, checked, and how many visible pairs their rows hold."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any

import torch
from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._core.caching import sized_cache
from dtensor_cp._core.runs import CPU
from dtensor_cp.masks._bands import ALL, Shape
from dtensor_cp.masks._base import Kind, Mask, Tile
from dtensor_cp.masks._builtin import MAX_TOKENS, Builtin, checked_int
from dtensor_cp.masks._convert import as_mask
from dtensor_cp.masks._function import FunctionMask

MAX_RANKS = 2048
# A bare mask_mod is evaluated at every pair of tokens.
MAX_SEARCHED_TOKENS = 2**21
# The distinct masks of a model, each with the number of layers that use it.
Layers = tuple[tuple[Mask, int], ...]
# (top, bottom, a, b): each row i from top up to bottom holds a + b * i pairs.
_Ramp = tuple[int, int, int, int]


def checked_sizes(seq_len: int, world_size: int) -> tuple[int, int]:
    seq_len = checked_int(seq_len, "seq_len", 0)
    world_size = checked_int(world_size, "world_size", 1)
    if seq_len > MAX_TOKENS:
        raise ValueError(
            f"A plan covers at most {MAX_TOKENS:,} tokens, but the sequence has {seq_len:,}. Give "
            "the length of one sequence, not that of the batch."
        )
    if world_size > MAX_RANKS:
        raise ValueError(
            f"A plan covers at most {MAX_RANKS:,} ranks, but got {world_size:,}. Count only the "
            "ranks that share one sequence, not the whole job."
        )
    return seq_len, world_size


def layers_of(mask: Any, length: int) -> Layers:
    """The distinct masks in a user's mask or list of masks, each with its count."""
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
        if isinstance(layer, FunctionMask) and length > MAX_SEARCHED_TOKENS:
            raise ValueError(
                f"A plan for a bare mask_mod covers at most {MAX_SEARCHED_TOKENS:,} tokens, but "
                f"the sequence has {length:,}. Pass a mask from dtensor_cp.masks, or a BlockMask."
            )
    return layers


def batch_size_of(layers: Layers) -> int:
    return max(mask.batch_size or 1 for mask, _ in layers)


def work_above(layers: Layers, length: int, rows: Sequence[int], exact: bool) -> list[int]:
    """For each of ``rows``, the visible pairs in the rows above it, summed over the layers."""
    totals = [0] * len(rows)
    for mask, times in layers:
        weight = times * batch_size_of(layers) // (mask.batch_size or 1)
        pairs = _pairs_above(mask, length, rows, exact and not isinstance(mask, _FixedTiles))
        totals = [total + weight * more for total, more in zip(totals, pairs, strict=True)]
    return totals


def as_values(layers: Layers, length: int) -> Layers:
    """The layers as a cache's key: they hold no user's tensor, and are equal if tiled alike."""

    def as_value(mask: Mask) -> Mask:
        if isinstance(mask, Builtin):
            return mask
        return _FixedTiles(mask.tiles(length, length), mask.batch_size)

    return tuple((as_value(mask), times) for mask, times in layers)


@dataclass(frozen=True)
class _FixedTiles(Mask):
    given: tuple[Tile, ...]
    rows: int | None

    @property
    def batch_size(self) -> int | None:
        return self.rows

    def tiles(self, q_len: int, k_len: int) -> tuple[Tile, ...]:
        return self.given


def work_of_blocks(layers: Layers, length: int, block_size: int) -> list[int]:
    above = work_above(layers, length, [*range(0, length, block_size), length], exact=False)
    return [stop - start for start, stop in pairwise(above)]


@_compat.outside_modes
def _pairs_above(mask: Mask, length: int, rows: Sequence[int], exact: bool) -> list[int]:
    """For each of ``rows``, the pairs in the rows above it, summed over ``mask.batch_size``.

    Unless ``exact``, no mask is evaluated: a partial tile with no closed form counts as full,
    which is also what it costs.
    """
    shapes = mask.shapes(length, length) if isinstance(mask, Builtin) else None
    if shapes is not None and all(map(_is_closed_form, shapes)):
        return _summed((ramp for shape in shapes for ramp in _shape_ramps(shape)), rows)
    counted = _counted_above(mask, length) if exact and isinstance(mask, Builtin) else None
    if counted is not None:
        return counted[torch.tensor(rows, dtype=torch.int64, device=CPU)].tolist()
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


@sized_cache(16, lambda above: 0 if above is None else above.nbytes)
def _counted_above(mask: Builtin, length: int) -> Tensor | None:
    """The pairs above each row, with none evaluated, if the mask's irregular part can count them.

    Where only one part of a mask is irregular, a span that shows some keys shows that part's.
    """
    irregular = {
        leaf for leaf in mask.leaves if not all(map(_is_closed_form, leaf.shapes(length, length)))
    }
    if len(irregular) != 1:
        return None
    leaf, pairs = irregular.pop(), torch.zeros(length + 1, dtype=torch.int64, device=CPU)
    for top, bottom, spans in chain.from_iterable(mask.shapes(length, length)):
        rows = torch.arange(top, bottom, device=CPU)[:, None]
        for level in {span.level for span in spans}:
            edges = [edge for span in spans if span.level == level for edge in span[:2]]
            keys, slopes = torch.tensor(edges, device=CPU).T
            keys = keys + slopes * rows if slopes.any() else keys[None]
            if (below := keys if level == ALL else leaf.count_below(rows, keys)) is None:
                return None
            pairs[1:][top:bottom] += (below[:, 1::2] - below[:, ::2]).sum(1)
    return pairs.cumsum_(0)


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
    """For each of ``rows``, the ramps' pairs above it. Between two ends that is a quadratic."""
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
