"""flex_attention's ``BlockMask``."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from dtensor_cp import _compat
from dtensor_cp._core.runs import Runs, as_index
from dtensor_cp._core.seeds import derive_seed
from dtensor_cp.masks._base import Mask, MaskPiece, Mod, Tiles, batch_slice
from dtensor_cp.masks._dense import Lookup
from dtensor_cp.masks._function import FunctionMask
from dtensor_cp.masks._tiling import simplified, tiles_of_grid


@dataclass(frozen=True, eq=False)
class _BlockGrid:
    partial: Tensor  # [batch, heads, row blocks, key blocks]
    full: Tensor
    tiles: Tiles

    @cached_property
    def digest(self) -> int:
        return derive_seed(self.tiles)


# Read once for all layers, for as long as the BlockMask lives and its lists stay the same.
_read: weakref.WeakKeyDictionary[BlockMask, tuple[list[int], _BlockGrid]] = (
    weakref.WeakKeyDictionary()
)


class FlexMask(Mask):
    """A ``BlockMask``. As in flex's kernels, its ``mask_mod`` counts only in partial blocks."""

    def __init__(self, mask: BlockMask, mask_mod: FunctionMask) -> None:
        self._mask_mod, self._size, self._lengths = mask_mod, mask.BLOCK_SIZE, mask.seq_lengths
        self._blocks = _remembered_blocks(mask)

    @property
    def batch_size(self) -> int | None:
        return len(self._blocks.full) if len(self._blocks.full) > 1 else None

    @property
    def tensors(self) -> Sequence[Tensor]:
        return self._mask_mod.tensors

    def tiles(self, q_len: int, k_len: int) -> Tiles:
        if tuple(self._lengths) != (q_len, k_len):
            raise ValueError(
                f"The BlockMask is for {self._lengths[0]} queries and {self._lengths[1]} keys, but "
                f"there are {q_len} and {k_len}. Build it for the whole sequence, as on one device."
            )
        blocks = self._blocks
        return self._mask_mod.remembered(
            blocks, lambda: simplified(blocks.tiles, self, q_len, k_len, blocks.full.device)
        )

    def piece(
        self, rows: Runs, keys: Runs, device: torch.device, batch: int | None = None
    ) -> MaskPiece:
        seen = self._mask_mod.piece(rows, keys, device, batch).bias
        row_blocks = as_index(rows, seen.device)[:, None] // self._size[0]
        key_blocks = as_index(keys, seen.device) // self._size[1]
        batches = batch_slice(batch)
        grids = self._blocks.partial, self._blocks.full
        partial, full = (grid[batches, :, row_blocks, key_blocks] for grid in grids)
        return MaskPiece(full | (partial & seen))

    def as_mask_mod(self, device: torch.device) -> Mod:
        function, captured = self._mask_mod.as_mask_mod(device)
        (partial, dims), (full, _) = map(Lookup.of, (self._blocks.partial, self._blocks.full))
        return Mod(_InBlocks(function, dims, tuple(self._size)), [partial, full, *captured])


@dataclass(frozen=True)
class _InBlocks:
    mask_mod: Callable[..., Tensor]
    lookup: Lookup
    size: tuple[int, ...]

    def __call__(self, b: Tensor, h: Tensor, i: Tensor, j: Tensor, *tensors: Tensor) -> Tensor:
        partial, full, *captured = tensors
        block = b, h, i // self.size[0], j // self.size[1]
        seen = self.mask_mod(b, h, i, j, *captured).bool()
        return self.lookup(*block, full) | (self.lookup(*block, partial) & seen)


def digest_of_blocks(mask: BlockMask) -> int:
    """A hash of the blocks, equal in every process. Only a mask's first call reads its device."""
    return _remembered_blocks(mask).digest


def _remembered_blocks(mask: BlockMask) -> _BlockGrid:
    lists = mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices
    state = [n for t in lists if t is not None for n in (id(t), _compat.version(t))]
    known, blocks = _read.get(mask, (None, None))
    if blocks is None or known != state:
        blocks = _blocks_of(mask)
        _read[mask] = state, blocks
    return blocks


@_compat.outside_modes
def _blocks_of(mask: BlockMask) -> _BlockGrid:
    q_len, k_len = mask.seq_lengths
    grid = -(-q_len // mask.BLOCK_SIZE[0]), -(-k_len // mask.BLOCK_SIZE[1])
    partial = _listed(mask.kv_num_blocks, mask.kv_indices, *grid)
    full = torch.zeros_like(partial)
    if mask.full_kv_num_blocks is not None and mask.full_kv_indices is not None:
        full = _listed(mask.full_kv_num_blocks, mask.full_kv_indices, *grid)
    tiles = tiles_of_grid((partial | full).any(1), full.all(1), mask.BLOCK_SIZE, q_len, k_len)
    return _BlockGrid(partial, full, tiles)


def _listed(counts: Tensor, indices: Tensor, rows: int, columns: int) -> Tensor:
    """The listed blocks as a ``[batch, heads, rows, columns]`` grid of flags."""
    in_use = torch.arange(indices.size(-1), device=indices.device) < counts[..., None]
    # Unused entries go to a spare column, which is then dropped.
    targets = indices.long().where(in_use, columns).clamp(max=columns)
    grid = in_use.new_zeros((*counts.shape, columns + 1)).scatter_(-1, targets, True)
    return grid[(None,) * (4 - grid.ndim)][:, :, :rows, :columns]
