"""What the benchmarks need of torch's private parts: its own context parallelism, and a meter."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

BALANCERS = ("none", "head-tail", "PTRR")


def torch_context_parallel(
    module: nn.Module, mesh: DeviceMesh, length: int, balancer: str, block_mask: Any
) -> tuple[Tensor, Any]:
    """Applies torch's style for flex, or for SDPA if there is no block mask.

    Returns this rank's positions, and its part of the block mask.
    """
    from torch.distributed.tensor.experimental._context_parallel import _attention, _load_balancer

    balancers: dict[str, Callable[[], Any]] = {
        "none": lambda: None,
        "head-tail": lambda: _load_balancer._HeadTailLoadBalancer(
            length, mesh.size(), mesh.device_type
        ),
        "PTRR": lambda: _load_balancer._PTRRLoadBalancer(block_mask, mesh.size()),
    }
    kinds = _attention._ContextParallel.AttentionType
    kind = kinds.SDPA if block_mask is None else kinds.FLEX
    parallelize_module(module, mesh, _attention._ContextParallel(2, kind))
    if block_mask is None:
        _attention._enable_context_parallel_dispatcher()
    buffers = [torch.arange(length, device=mesh.device_type)[None]]
    buffers += [] if block_mask is None else [block_mask]
    sharded: list[Any] = _attention._context_parallel_shard(
        mesh, buffers, [1, 2][: len(buffers)], balancers[balancer]()
    )
    return sharded[0][0].cpu(), None if block_mask is None else sharded[1]


class TensorMemory(TorchDispatchMode):
    """The most bytes alive in storages that ops made inside the block."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._alive: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = _storages((args, kwargs))
        if made := [storage for storage in _storages(result) if storage not in given]:
            self._alive.update((storage, storage.nbytes()) for storage in made)
            self.peak = max(self.peak, sum(self._alive.values()))
        return result


def _storages(tree: Any) -> list[torch.UntypedStorage]:
    leaves = (getattr(leaf, "_local_tensor", leaf) for leaf in tree_leaves(tree))
    return [leaf.untyped_storage() for leaf in leaves if type(leaf) is Tensor and not leaf.is_meta]
