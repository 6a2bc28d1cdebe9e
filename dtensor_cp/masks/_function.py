"""A bare ``mask_mod``. Its tiles are found by evaluating it once, a strip at a time."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._core import caching
from dtensor_cp._core.runs import Runs, as_index
from dtensor_cp._core.uploads import keep_if_capturing
from dtensor_cp.masks._base import Mask, MaskPiece, Mod, Tiles, batch_run
from dtensor_cp.masks._dense import without_repeats
from dtensor_cp.masks._recorded import RecordedMod
from dtensor_cp.masks._tiling import BLOCK, any_in_blocks, simplified, tiles_of_grid

_STRIP_PAIRS = 2**22
_CHANGED = (
    "A tensor that a mask_mod captured was changed through .data, by a kernel or between replays "
    "of a CUDA graph, so the plan no longer fits it. Make a new tensor for each new mask."
)
# Each layer brings the same function. Captured tensors are compared by value, since they may be
# made anew for each layer, or refilled for each batch.
_recent: deque[tuple[Any, list["_Snapshot"], Tiles]] = deque(maxlen=8)
_recent_lock = threading.Lock()


class _Snapshot:
    def __init__(self, tensor: Tensor) -> None:
        self.values = tensor.detach().clone()
        self._note(tensor)

    def _note(self, tensor: Tensor) -> None:
        self._storage, self._state = weakref.ref(tensor.untyped_storage()), _state_of(tensor)

    def matches(self, tensor: Tensor) -> bool:
        """Whether the values are the same. For an untouched GPU tensor, only the GPU checks."""
        if (self.values.dtype, self.values.device) != (tensor.dtype, tensor.device):
            return False
        same_storage = self._storage() is tensor.untyped_storage()
        is_untouched = same_storage and self._state == _state_of(tensor)
        if is_untouched and not (tensor.is_cpu or tensor.is_inference()):
            is_same = self.values == tensor
            if tensor.is_floating_point():
                is_same |= tensor != tensor  # NaN
            keep_if_capturing(self)
            _compat.assert_on_device(is_same.all(), _CHANGED)
            return True
        if not torch.equal(self.values, tensor):
            return False
        self._note(tensor)
        return True


def _state_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), _compat.version(tensor)


class FunctionMask(Mask):
    def __init__(self, mod: RecordedMod, batch: int, heads: int, device: torch.device) -> None:
        self._mod, self._batch, self._heads, self._device = mod, batch, heads, device

    @property
    def batch_size(self) -> int | None:
        return self._batch if self._batch > 1 else None

    @property
    def tensors(self) -> Sequence[Tensor]:
        return self._mod.captured

    def tiles(self, q_len: int, k_len: int) -> Tiles:
        return self.remembered((q_len, k_len), lambda: self._search(q_len, k_len))

    def remembered(self, question: object, find: Callable[[], Tiles]) -> Tiles:
        """Calls ``find``, unless it has answered ``question`` for these captured values before."""
        program, captured = self._mod
        key = program, self._batch, self._heads, question
        with _recent_lock:
            for known, snapshots, tiles in _recent:
                if known == key and all(map(_Snapshot.matches, snapshots, captured)):
                    return tiles
        tiles = _compat.outside_modes(find)()
        with _recent_lock:
            while sum(s.values.nbytes for _, own, _ in _recent for s in own) > caching.MAX_BYTES:
                _recent.popleft()
            _recent.append((key, list(map(_Snapshot, captured)), tiles))
        return tiles

    def piece(
        self, rows: Runs, keys: Runs, device: torch.device, batch: int | None = None
    ) -> MaskPiece:
        batches = batch_run(batch, self._batch)
        positions = (batches,), ((0, self._heads),), rows, keys
        indices = [as_index(runs, self._device) for runs in positions]
        return MaskPiece(
            without_repeats(self._mod.program.evaluate(indices, self._mod.captured)).bool()
        )

    def as_mask_mod(self, device: torch.device) -> Mod:
        return Mod(*self._mod)

    def _search(self, q_len: int, k_len: int) -> Tiles:
        if not (q_len and k_len and self._batch and self._heads):
            return Tiles()
        pairs_per_row = k_len * self._batch * self._heads
        height = BLOCK * max(_STRIP_PAIRS // (BLOCK * pairs_per_row), 1)
        grid = -(-q_len // BLOCK), -(-k_len // BLOCK)
        visible, holed = torch.empty(2, self._batch, *grid, dtype=torch.bool, device=self._device)
        for top in range(0, q_len, height):
            rows = top, min(top + height, q_len)
            seen = self.piece((rows,), ((0, k_len),), self._device).bias
            blocks = slice(top // BLOCK, (top + height) // BLOCK)
            visible[:, blocks], holed[:, blocks] = any_in_blocks(seen), any_in_blocks(~seen)
        tiles = tiles_of_grid(visible, ~holed, (BLOCK, BLOCK), q_len, k_len)
        return simplified(tiles, self, q_len, k_len, self._device)
