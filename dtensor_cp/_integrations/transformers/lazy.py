"""Stand-ins for the attention mask and the cached keys, which our attention never has to build.

A model that reads them in code of its own gets the real values, and so stays exact. Where it can,
each rank then makes only its own rows of the mask, and works only on its own cached tokens.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._core.runs import Runs, count
from dtensor_cp._decode.layer import SEQ, Layer
from dtensor_cp._tensor.deferred import DeferredShards, DeferredTensor
from dtensor_cp.masks._base import Mask


class LazyMask(DeferredTensor):
    """The ``[batch, 1, queries, keys]`` mask that a model passes to its layers."""

    mask: Mask  # the same mask, as tiles
    fully_masked_rows: Mask | None = None  # found by the first layer, and kept for the others

    @classmethod
    def of(
        cls, mask: Mask, shape: Any, dtype: torch.dtype, device: Any, build: Callable[[], Tensor]
    ) -> "LazyMask":
        like = torch.empty(0, dtype=dtype, device=device)
        self = cls(like, shape, build, partial(_part_of_mask, mask, like, shape))
        self.mask = mask
        return self


def _part_of_mask(mask: Mask, like: Tensor, shape: Any, dim: int, runs: Runs) -> Tensor | None:
    """Some rows or columns, with the values that Transformers gives them."""
    if dim < 2:
        return None
    rows, keys = (runs if dim == side else ((0, shape[side]),) for side in (2, 3))
    sizes = *shape[:2], count(rows), count(keys)
    if not runs:
        return like.new_empty(sizes)
    seen = mask.piece(rows, keys, like.device).bias.expand(sizes)
    if like.dtype == torch.bool:
        return seen.clone()
    return like.new_full(sizes, torch.finfo(like.dtype).min).masked_fill_(seen, 0)


class CachedTensor(DeferredShards):
    """All the keys, or all the values, in a layer of a sharded cache.

    To an op it is a sharded tensor. So latent attention expands only a rank's own tokens.
    """

    layer: Layer
    start: int
    is_keys: bool

    @classmethod
    def pair(cls, layer: Layer, start: int) -> tuple[Tensor, Tensor]:
        def stand_in(like: Tensor) -> Any:
            shape = *like.shape[:SEQ], layer.length - start, like.size(3)
            return _compat.new_wrapper(cls, shape, None, like.dtype, like.device)

        k, v = map(stand_in, layer.filled().sample)
        for tensor in (k, v):
            tensor.layer, tensor.start, tensor.is_keys = layer, start, tensor is k
        return k, v

    def make(self) -> Tensor:
        return self.layer.sharded_copy(self.start, self.is_keys)[:, :, : self.size(SEQ)]
