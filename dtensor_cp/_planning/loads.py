"""How much kernel work falls to each rank, on its own tokens and on those that it receives."""

from functools import lru_cache
from typing import NamedTuple

from dtensor_cp._core.layout import Layout
from dtensor_cp._core.runs import Ascending
from dtensor_cp._planning.clipping import clip, halve
from dtensor_cp._planning.traffic import Owners, keys_seen, remote_tokens
from dtensor_cp.masks._base import Kind, Tile

_DIAGONAL = 64  # kernels compute whole blocks of about this side on the diagonal
_PARTIAL_COST = 1.5  # building and reading the mask included


class Load(NamedTuple):
    """For one head, summed over batch rows."""

    pairs: float
    rows: int
    keys: int
    tiles: int


def load_of(tiles: tuple[Tile, ...], batch: int) -> Load:
    """Of clipped tiles."""
    pairs, rows, keys = 0.0, 0, 0
    for tile in tiles:
        height, width = (stop - start for start, stop in (tile.rows, tile.keys))
        times = batch if tile.batch is None else 1
        if tile.kind is Kind.CAUSAL:
            pairs += times * height * (width + min(width, _DIAGONAL)) / 2
        else:
            pairs += times * height * width * (_PARTIAL_COST if tile.kind is Kind.PARTIAL else 1)
        rows, keys = rows + times * height, keys + times * width
    return Load(pairs, rows, keys, len(tiles))


@lru_cache(maxsize=16)
def least_load(tiles: tuple[Tile, ...], batch: int) -> Load:
    """Of global tiles. However they are clipped, the loads of the pieces add up to no less."""
    pairs, rows, keys = 0.0, 0, 0
    for tile in tiles:
        (top, bottom), (left, right) = tile.rows, keys_seen(tile, tile.rows[1])
        share = _PARTIAL_COST if tile.kind is Kind.PARTIAL else 1
        if tile.kind is Kind.CAUSAL:
            top, share = max(top, left - tile.diagonal), 0.5
        if top < bottom and left < right:
            times = batch if tile.batch is None else 1
            pairs += times * share * (bottom - top) * (right - left)
            rows, keys = rows + times * (bottom - top), keys + times * (right - left)
    return Load(pairs, rows, keys, 0)


@lru_cache(maxsize=16)
def loads(
    tiles: tuple[Tile, ...], q_layout: Layout, k_layout: Layout, batch: int, moves_queries: bool
) -> list[tuple[Load, ...]]:
    """Each rank's early, late and remote load, as if all of its messages came in one stage."""
    owners = Owners(k_layout if moves_queries else q_layout)
    touched: list[list[Tile]] = [[] for _ in q_layout.runs]
    for tile in tiles:
        for rank in {rank for rank, _ in owners.split(*tile.keys if moves_queries else tile.rows)}:
            touched[rank].append(tile)
    incoming = remote_tokens(tiles, q_layout, k_layout, moves_queries)
    is_sent = any(incoming)

    result = []
    for rank, own in enumerate(touched):
        rows, keys = Ascending(q_layout.runs[rank]), Ascending(k_layout.runs[rank])
        received = Ascending(incoming[rank])
        remote = clip(own, received, keys) if moves_queries else clip(own, rows, received)
        local = clip(own, rows, keys)
        parts = *(halve(local) if is_sent else (local, ())), remote
        result.append(tuple(load_of(part, batch) for part in parts))
    return result
