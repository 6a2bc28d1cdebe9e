"""Finds the closed form of a mask that was given in blocks.

In most masks each row sees one interval of keys, whose ends stay or move with the diagonal. Then a
few large tiles replace the many small ones along the diagonal, and need no mask in the kernel.
"""

import torch
from torch import Tensor

from dtensor_cp.masks._bands import Band, Edge, Shape, Span, columns, combine
from dtensor_cp.masks._base import Kind, Mask, Tiles, batch_slice
from dtensor_cp.masks._tiling import tiles_of_shapes

_ROWS_PER_BAND = 16  # with shorter bands on average, blocks are the larger tiles
_CHECK_EVERY = 64  # partial tiles, since a check waits for the device


def simplified(tiles: Tiles, mask: Mask, q_len: int, k_len: int, device: torch.device) -> Tiles:
    """Better tiles for the same pairs, or else ``tiles``. Reads the partial ones once."""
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
