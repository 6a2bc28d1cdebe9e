"""Hands other libraries' saved-tensor hooks a shard, where they would get a sharded tensor.

Ops save shards, but a checkpoint saves its inputs as they are. A hook that offloads one copies it
to a plain buffer, which would gather the sequence, and give backward a tensor that is not sharded.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils import checkpoint

from dtensor_cp import _compat
from dtensor_cp._compat import patches
from dtensor_cp._tensor.meta import in_memory_order
from dtensor_cp._tensor.sharded import Sharded, ShardedDTensor


def hooks_on_shards() -> AbstractContextManager[Any]:
    """The scope of one forward pass, for the hooks that are in force around it."""
    hooks = _compat.current_saved_tensor_hooks()
    if hooks is None or getattr(hooks[0], "__module__", None) == checkpoint.__name__:
        return nullcontext()
    return _on_shards(*hooks)


@patches.on_first_use
def _patch_save_on_cpu() -> None:
    """Transformers and torch's ``offload_wrapper`` enter it inside the styled module."""

    def enter(hooks: save_on_cpu) -> None:
        _on_shards(hooks.pack_hook, hooks.unpack_hook).__enter__()

    save_on_cpu.__enter__ = enter  # type: ignore[method-assign, assignment]


def _on_shards(pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]) -> Any:
    @_compat.never_compiled
    def packed(x: Tensor) -> Callable[[], Tensor]:
        if not isinstance(x, Sharded):
            return partial(unpack, pack(x))
        if not _compat.is_ordinary(x._shard) or 0 in x._strides:  # a copy would be larger
            return x.detach().detach  # its history would keep the op alive
        saved, split, context, strides = pack(x._shard.detach()), x._split, x._context, x._strides
        return lambda: ShardedDTensor(
            in_memory_order(unpack(saved), strides), split, context, strides
        )

    return saved_tensors_hooks(packed, lambda restore: restore())
