"""Whatever a user calls a mask, as a `Mask`, where there are no queries or keys to go by."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from dtensor_cp.masks._base import Everything, Mask
from dtensor_cp.masks._block import FlexMask
from dtensor_cp.masks._dense import DenseMask
from dtensor_cp.masks._recorded import RecordedMod


def as_mask(mask: Any, q_len: int, k_len: int) -> Mask:
    if mask is None:
        return Everything()
    if isinstance(mask, Mask):
        return mask
    if isinstance(mask, BlockMask):
        batch, heads = (1, 1, *mask.kv_num_blocks.shape[:-1])[-2:]
        mask_mod = RecordedMod(mask.mask_mod, mask.kv_num_blocks.device, Tensor.detach)
        return FlexMask(mask, mask_mod, batch, heads)
    if not isinstance(mask, Tensor):
        raise TypeError(
            "mask must be None, a mask from dtensor_cp.masks, a BlockMask or a tensor, not "
            f"{type(mask).__name__}. For a mask_mod, build a BlockMask with create_block_mask."
        )
    if not (mask.dtype == torch.bool or mask.is_floating_point()):
        raise ValueError(f"A mask must be bool or floating point, not {mask.dtype}. Use `.bool()`.")
    rows, keys = (1, 1, *mask.shape)[-2:]
    if mask.ndim > 4 or rows not in (1, q_len) or keys not in (1, k_len):
        raise ValueError(
            f"The mask has shape {tuple(mask.shape)}, which does not broadcast to [batch, heads, "
            f"{q_len}, {k_len}]. Build it for the whole sequence, as on one device."
        )
    return DenseMask(mask.detach()[(None,) * (4 - mask.ndim)])
