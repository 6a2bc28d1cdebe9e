"""A mask given as a tensor, as SDPA's ``attn_mask``.

Note [Fully masked rows]
Many models hide a key with a huge finite number instead of -inf. Beside a visible key, that number
hides as -inf does. But a row that holds nothing else is not empty: one device averages over all of
its keys. Such a row's lse is so large that it loses the count of keys, and states would merge with
the wrong weights. So the row's largest entry, its *shift*, is taken off after the mask was added.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dtensor_cp._core.runs import Runs, select
from dtensor_cp.masks._base import Mask, MaskPiece, Mod, Tile
from dtensor_cp.masks._tiling import BLOCK, any_in_blocks, tiles_of_grid

_SHIFTED_BELOW = -1e3
_HIDDEN_BELOW = -1e9


class DenseMask(Mask):
    """A bool or additive 4-D tensor as a mask. Any of its dimensions may be 1."""

    def __init__(self, tensor: Tensor, keeps_zeros: bool = False) -> None:
        self._keeps_zeros = keeps_zeros and tensor.dtype != torch.bool
        self._learned = tensor if tensor.requires_grad and torch.is_grad_enabled() else None
        self._values = tensor.detach()
        self._shift: Tensor | None = None
        if tensor.dtype != torch.bool and tensor.numel():
            self._row_max = self._values.amax(-1, keepdim=True)
            is_shifted = self._row_max.isfinite() & (self._row_max < _SHIFTED_BELOW)
            if is_shifted.any():
                self._shift = self._row_max.where(is_shifted, 0)

    @property
    def batch_size(self) -> int | None:
        return len(self._values) if len(self._values) > 1 else None

    @property
    def tensors(self) -> Sequence[Tensor]:
        return (self._values,)

    @property
    def learned_bias(self) -> Tensor | None:
        return self._learned

    @property
    def row_shift(self) -> Tensor | None:
        return self._shift

    def tiles(self, q_len: int, k_len: int) -> tuple[Tile, ...]:
        values = self._values
        if not values.numel():
            return ()
        if values.dtype == torch.bool:
            visible, changed = values, ~values
        else:
            visible, changed = ~self._hidden(values, self._row_max), values != 0
        if self._learned is not None or self._keeps_zeros:  # a bias of zero has a gradient too
            changed = torch.ones_like(changed)
        grid = -1, -(-q_len // BLOCK), -(-k_len // BLOCK)
        seen, full = any_in_blocks(visible).expand(grid), ~any_in_blocks(changed).expand(grid)
        return tiles_of_grid(seen, full, (BLOCK, BLOCK), q_len, k_len)

    def piece(
        self, rows: Runs, keys: Runs, device: torch.device, batch: int | None = None
    ) -> MaskPiece:
        def of_rows(tensor: Tensor) -> Tensor:
            return _unless_broadcast(tensor if batch is None else tensor[batch, None], 2, rows)

        bias = _unless_broadcast(of_rows(self._values), 3, keys)
        if bias.dtype == torch.bool:
            return MaskPiece(bias)
        hidden = self._hidden(bias, of_rows(self._row_max))
        shift = None if self._shift is None else of_rows(self._shift)
        return MaskPiece(bias.masked_fill(hidden, -math.inf), shift)

    def as_mask_mod(self, device: torch.device) -> Mod | None:
        values, lookup = Lookup.of(self._values)
        return Mod(lookup, [values]) if values.dtype == torch.bool else None

    def as_score_mod(self) -> Mod | None:
        if self._values.dtype == torch.bool:
            return None
        terms = [self._values] if self._shift is None else [self._values, -self._shift]
        tensors, lookups = zip(*map(Lookup.of, terms), strict=True)
        return Mod(_Added(lookups), tensors)

    @staticmethod
    def _hidden(values: Tensor, row_max: Tensor) -> Tensor:
        gap = max(_HIDDEN_BELOW, torch.finfo(values.dtype).min / 2)
        # Adding the gap to a huge maximum changes nothing, hence the second condition.
        return values.isneginf() | ((values <= row_max + gap) & (values < row_max))


def without_repeats(tensor: Tensor) -> Tensor:
    """A view with size 1 in each dimension that `expand` has repeated."""
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


@dataclass(frozen=True)
class Lookup:
    """Reads one entry of a tensor that broadcasts to ``[batch, heads, rows, keys]``."""

    dims: tuple[int, ...]  # those that it has

    @classmethod
    def of(cls, tensor: Tensor) -> tuple[Tensor, "Lookup"]:
        return tensor.squeeze(), cls(tuple(i for i, n in enumerate(tensor.shape) if n != 1))

    def __call__(self, b: Tensor, h: Tensor, i: Tensor, j: Tensor, tensor: Tensor) -> Tensor:
        return tensor[tuple((b, h, i, j)[dim] for dim in self.dims)] if self.dims else tensor


@dataclass(frozen=True)
class _Added:
    lookups: tuple[Lookup, ...]

    def __call__(self, score: Tensor, *rest: Tensor) -> Tensor:
        b, h, i, j, *tensors = rest
        for lookup, tensor in zip(self.lookups, tensors, strict=True):
            score = score + lookup(b, h, i, j, tensor).to(score.dtype)
        return score


def _unless_broadcast(tensor: Tensor, dim: int, runs: Runs) -> Tensor:
    return tensor if tensor.size(dim) == 1 else select(tensor, dim, runs)
