"""flex_attention's ``BlockMask``."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from dtensor_cp._runs import Runs, as_index
from dtensor_cp.masks._base import Mask, Piece, Tile
from dtensor_cp.masks._grid import tiles_of_grid
from dtensor_cp.masks._recorded import RecordedMod


class FlexMask(Mask):
    """As in flex's kernels, ``mask_mod`` counts only in the blocks that are listed as partial."""

    def __init__(self, mask: BlockMask, mask_mod: RecordedMod, batch: int, heads: int) -> None:
        self._mask_mod, self._batch, self._heads = mask_mod, batch, heads
        self._block = mask.BLOCK_SIZE
        self._lengths = mask.seq_lengths
        rows, columns = (-(-n // size) for n, size in zip(self._lengths, self._block, strict=True))
        self._partial = _listed(mask.kv_num_blocks, mask.kv_indices, rows, columns)
        self._full = torch.zeros_like(self._partial)
        if mask.full_kv_num_blocks is not None and mask.full_kv_indices is not None:
            self._full = _listed(mask.full_kv_num_blocks, mask.full_kv_indices, rows, columns)

    @property
    def tensors(self) -> Sequence[Tensor]:
        return self._mask_mod.captured

    def tiles(self, q_len: int, k_len: int) -> tuple[Tile, ...]:
        if tuple(self._lengths) != (q_len, k_len):
            raise ValueError(
                f"The BlockMask is for {self._lengths[0]} queries and {self._lengths[1]} keys, but "
                f"there are {q_len} and {k_len}. Build it for the whole sequence, as on one device."
            )
        visible = (self._partial | self._full).any(dim=(0, 1))
        return tiles_of_grid(visible, self._full.all(dim=(0, 1)), self._block, q_len, k_len)

    def piece(
        self, rows: Runs, keys: Runs, device: torch.device, batch: int | None = None
    ) -> Piece:
        row_blocks = as_index(rows, device)[:, None] // self._block[0]
        key_blocks = as_index(keys, device) // self._block[1]
        seen = _without_repeats(self._mask_mod.evaluate(self._batch, self._heads, rows, keys))
        partial, full = (grid[:, :, row_blocks, key_blocks] for grid in (self._partial, self._full))
        return Piece(full | (partial & seen.bool()))


def _listed(counts: Tensor, indices: Tensor, rows: int, columns: int) -> Tensor:
    """The listed blocks as a ``[batch, heads, rows, columns]`` grid of flags."""
    in_use = torch.arange(indices.size(-1), device=indices.device) < counts[..., None]
    # Unused entries go to a spare column, which is then dropped.
    targets = indices.long().where(in_use, columns).clamp(max=columns)
    grid = in_use.new_zeros((*counts.shape, columns + 1)).scatter_(-1, targets, True)
    return grid[(None,) * (4 - grid.ndim)][:, :, :rows, :columns]


def _without_repeats(tensor: Tensor) -> Tensor:
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
