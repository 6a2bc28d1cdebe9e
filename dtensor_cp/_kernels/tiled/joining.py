"""Joins neighbouring documents into one kernel call, since a call costs more than a short one."""

from functools import lru_cache
from typing import NamedTuple

from dtensor_cp.masks._base import Kind, Tile


class Limits(NamedTuple):
    document: int  # the longest that is joined
    total: int


@lru_cache(maxsize=256)
def with_documents_joined(
    tiles: tuple[Tile, ...], limits: Limits
) -> list[tuple[Tile, tuple[int, ...]]]:
    """Clipped tiles, each with the lengths of the squares on its diagonal if it is several."""
    groups: list[tuple[Tile, list[int]]] = []
    for tile in tiles:
        side = tile.rows[1] - tile.rows[0]
        if tile.kind is Kind.PARTIAL or side * side != tile.area or side > limits.document:
            groups.append((tile, []))
        elif groups and (longer := _continued(*groups[-1], tile, limits.total)):
            groups[-1][1].append(side)
            groups[-1] = longer, groups[-1][1]
        else:
            groups.append((tile, [side]))
    return [(tile, tuple(lengths) if len(lengths) > 1 else ()) for tile, lengths in groups]


def _continued(first: Tile, lengths: list[int], tile: Tile, most: int) -> Tile | None:
    corner = first.rows[1], first.keys[1], first.batch
    if not lengths or corner != (tile.rows[0], tile.keys[0], tile.batch):
        return None
    # A single token is as causal as it is full.
    is_any_kind = first.rows[1] - first.rows[0] == len(lengths)
    if tile.kind is not first.kind and tile.area > 1 and not is_any_kind:
        return None
    if tile.rows[1] - first.rows[0] > most:
        return None
    rows, keys = (first.rows[0], tile.rows[1]), (first.keys[0], tile.keys[1])
    return Tile(rows, keys, tile.kind if is_any_kind else first.kind, keys[0] - rows[0], tile.batch)
