"""Keeps the inputs of checkpoints in host memory: the style's ``offload_checkpoints``.

Ops save shards for backward, while a checkpoint saves the sharded tensors themselves. So that is
how a saved-tensor hook tells a checkpoint's input from a weight or any other activation.

One input leaves the device while the layer after it runs, and returns while backward is in the
layer before that. The latest stays, since backward starts with it.
"""

import weakref
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._memory.host import HostCopy
from dtensor_cp._tensor.meta import in_memory_order
from dtensor_cp._tensor.sharded import Sharded, ShardedDTensor


def offloading_checkpoints() -> AbstractContextManager[Any]:
    """The scope of one forward pass. Hooks that are in force already decide by themselves."""
    if not torch.is_grad_enabled() or _compat.has_saved_tensor_hooks():
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(_Packer(), lambda saved: saved.unpack())


def _check_version(tensor: Tensor, version: int) -> None:
    """torch makes this check only without hooks."""
    if _compat.version(tensor) != version:
        raise RuntimeError(
            "A tensor that backward needs has been modified by an inplace operation. Use an "
            "out-of-place op. Without offload_checkpoints, torch's own error says which it is."
        )


class _Kept:
    def __init__(self, tensor: Tensor) -> None:
        # An op's own result, with its history, would keep the op alive.
        self._tensor = tensor.detach()
        self._saved_version = _compat.version(self._tensor)

    def unpack(self) -> Tensor:
        _check_version(self._tensor, self._saved_version)
        return self._tensor


class _Offloaded:
    def __init__(self, x: Sharded) -> None:
        self._split, self._strides, self._context = x._split, x._strides, x._context
        self.copy, self.nbytes = HostCopy(x._shard.detach().contiguous()), x._shard.nbytes
        self._counter, self.version = x._shard.detach(), _compat.version(x._shard)
        self._counter.data = x._shard.new_empty(0)  # it still counts changes, but holds no memory

    def restored(self) -> Tensor:
        _check_version(self._counter, self.version)
        shard = in_memory_order(self.copy.take(), self._strides)
        return ShardedDTensor(shard, self._split, self._context, self._strides)


class _CheckpointInput:
    """One use of an offloaded tensor, in a list that leads back to the first layer."""

    def __init__(self, tensor: _Offloaded, before: "_CheckpointInput | None") -> None:
        self.tensor, self._is_unpacked = tensor, False
        self._before: Any = (lambda: None) if before is None else weakref.ref(before)
        self._largest: int = max(tensor.nbytes, 0 if before is None else before._largest)

    def unpack(self) -> Tensor:
        restored, self._is_unpacked = self.tensor.restored(), True
        # What backward needs next is past this checkpoint's other inputs, and past small ones.
        earlier, ahead = self._before(), 0
        while earlier is not None and ahead < self._largest:
            if not earlier._is_unpacked:
                earlier.tensor.copy.prefetch()
                ahead += earlier.tensor.nbytes
            earlier = earlier._before()
        return restored


class _Packer:
    def __init__(self) -> None:
        self._latest: Any = lambda: None
        self._leaving: Any = lambda: None
        self._seen: dict[int, tuple[weakref.ref[Tensor], weakref.ref[_Offloaded]]] = {}

    @_compat.never_compiled
    def __call__(self, tensor: Tensor) -> _Kept | _CheckpointInput:
        if not (isinstance(tensor, Sharded) and _can_leave(tensor)):
            return _Kept(tensor)
        saved = _CheckpointInput(self._offloaded(tensor), self._latest())
        self._latest = weakref.ref(saved)
        return saved

    def _offloaded(self, x: Sharded) -> _Offloaded:
        # What every layer is given, as cos and sin are, travels once.
        source, known = self._seen.get(id(x), (lambda: None, lambda: None))
        saved = known()
        if source() is x and saved and saved.version == _compat.version(x._shard):
            return saved
        if (before := self._leaving()) is not None:
            before.copy.release()
        with _compat.outside_selective_checkpoint():
            saved = _Offloaded(x)
        self._leaving = weakref.ref(saved)
        self._seen[id(x)] = weakref.ref(x), self._leaving
        return saved


def _can_leave(x: Sharded) -> bool:
    """Not logits that are deferred, nor an expanded tensor, whose copy would be larger."""
    return x.dtype.is_floating_point and _compat.is_ordinary(x._shard) and 0 not in x._strides
