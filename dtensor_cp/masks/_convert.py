"""Converts a tensor, a ``BlockMask`` or a ``mask_mod`` to a `Mask`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from dtensor_cp._core.runs import CPU
from dtensor_cp.masks._base import Everything, Mask
from dtensor_cp.masks._block import FlexMask
from dtensor_cp.masks._dense import DenseMask, without_repeats
from dtensor_cp.masks._function import FunctionMask
from dtensor_cp.masks._recorded import record


def as_mask(
    mask: Any,
    q_len: int,
    k_len: int,
    batch_and_heads: tuple[int, int] | None = None,
    device: torch.device = CPU,
    resolve: Callable[[Tensor], Tensor] = Tensor.detach,
    keeps_zeros: bool = False,
) -> Mask:
    """The `Mask` for None, a built-in mask, a ``BlockMask``, a tensor or a ``mask_mod``.

    ``resolve`` gives the plain tensor to use for a mask, or for one that a function captured.
    Without ``batch_and_heads``, as in planning, the mask's own count, and 1 for a function.
    With ``keeps_zeros``, an additive tensor has the tiles that it would have if it were learned.
    """
    if mask is None:
        return Everything()
    if isinstance(mask, Mask):
        return mask

    def function_mask(mod: Any, sizes: tuple[int, ...], device: torch.device) -> FunctionMask:
        recorded = record(mod, device, lambda tensor: resolve(tensor.detach()))
        return FunctionMask(recorded, sizes[0], sizes[1], device)

    def checked(what: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        padded = (1,) * (4 - len(shape)) + shape
        scores = *(batch_and_heads or padded[:2]), q_len, k_len
        if len(shape) > 4 or any(
            n not in (1, all_) for n, all_ in zip(padded, scores, strict=True)
        ):
            raise ValueError(
                f"{what} does not broadcast to the scores, {scores}. "
                "Build it for the whole batch and sequence, as on one device."
            )
        return scores

    if isinstance(mask, BlockMask):
        leading = tuple(mask.kv_num_blocks.shape[:-1])
        scores = checked(f"A BlockMask for batch and heads {leading}", (*leading, 1, 1))
        return FlexMask(mask, function_mask(mask.mask_mod, scores, mask.kv_num_blocks.device))
    if isinstance(mask, Tensor):
        if not (mask.dtype == torch.bool or mask.is_floating_point()):
            raise ValueError(
                f"A mask must be bool or floating point, not {mask.dtype}. Use `.bool()`."
            )
        checked(f"A mask of shape {tuple(mask.shape)}", tuple(mask.shape))
        dense = resolve(mask)[(None,) * (4 - mask.ndim)]
        return DenseMask(dense if dense.requires_grad else without_repeats(dense), keeps_zeros)
    if callable(mask):
        return function_mask(mask, batch_and_heads or (1, 1), device)
    raise TypeError(
        "mask must be None, a mask from dtensor_cp.masks, a BlockMask, a mask_mod or a tensor, "
        f"not {type(mask).__name__}."
    )
