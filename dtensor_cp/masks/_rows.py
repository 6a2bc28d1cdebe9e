"""A mask of which each rank holds only the rows of its own queries, as top-k attention makes."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dtensor_cp._core.runs import Ascending, Runs, as_index
from dtensor_cp.masks._base import Kind, Mask, MaskPiece, Mod, Tile, Tiles
from dtensor_cp.masks._dense import DenseMask, Lookup


class OwnRows(Mask):
    """No rank knows the others' rows, so the plan is for all pairs, and queries must not travel.

    Args:
        values: Bool, and broadcastable to ``[batch, heads, own rows, keys]``.
        rows: The positions of those rows, ascending.
    """

    def __init__(self, values: Tensor, rows: Runs) -> None:
        self._tensors: Sequence[Tensor] = (values,)
        self._rows = Ascending(rows)

    @property
    def tensors(self) -> Sequence[Tensor]:
        return self._tensors

    def with_tensors(self, tensors: Sequence[Tensor]) -> Mask:
        mask = copy.copy(self)
        mask._tensors = tensors[:1]
        return mask

    def tiles(self, q_len: int, k_len: int) -> Tiles:
        return Tiles([Tile((0, q_len), (0, k_len), Kind.PARTIAL)])

    def piece(
        self, rows: Runs, keys: Runs, device: torch.device, batch: int | None = None
    ) -> MaskPiece:
        return DenseMask(self._tensors[0]).piece(self._rows.offsets(rows), keys, device, batch)

    def as_mask_mod(self, device: torch.device) -> Mod:
        values, lookup = Lookup.of(self._tensors[0])
        # At least two, since a size of 1 would be compiled for by itself.
        positions = torch.arange(max(self._rows.runs[-1][1], 2), device=device)
        offsets = torch.searchsorted(as_index(self._rows.runs, device), positions)
        return Mod(_AtOffset(lookup), [offsets, values])


@dataclass(frozen=True)
class _AtOffset:
    lookup: Callable[..., Tensor]

    def __call__(
        self, b: Tensor, h: Tensor, i: Tensor, j: Tensor, offsets: Tensor, values: Tensor
    ) -> Tensor:
        return self.lookup(b, h, offsets[i], j, values)
