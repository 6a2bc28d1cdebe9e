"""Tensor-parallel layers inside a context-parallel module.

torch's tensor-parallel styles take any DTensor for one of their own. The layers that they support
treat each token alone, so they are given the plain shard, and their result is wrapped again.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from dtensor_cp import _compat
from dtensor_cp._tensor.sharded import Sharded, shard_of, wrap
from dtensor_cp._trees import tensors_in


def bridge_tensor_parallel(root: nn.Module) -> None:
    """Cheap to repeat, so that the two styles can be applied in either order."""
    for name, module in root.named_modules():
        hooks = _compat.forward_hooks(module)
        if any(map(_is_tensor_parallel, hooks)) and not any(map(_is_bridge, hooks)):
            _Bridge(name or type(module).__name__).install(module)


def _is_tensor_parallel(hook: Any) -> bool:
    return (getattr(hook, "__module__", None) or "").startswith("torch.distributed.tensor")


def _is_bridge(hook: Any) -> bool:
    return isinstance(getattr(hook, "__self__", None), _Bridge)


class _Bridge:
    def __init__(self, name: str) -> None:
        self._name = name
        self._input: Sharded | None = None
        self._swapped: dict[str, Tensor] = {}

    def install(self, module: nn.Module) -> None:
        # All other hooks see the shard; only `forward` sees the shared parameters.
        module.register_forward_pre_hook(self._unwrap, prepend=True, with_kwargs=True)
        module.register_forward_pre_hook(self._share_parameters)
        module.register_forward_hook(self._restore_parameters, prepend=True, always_call=True)
        module.register_forward_hook(self._wrap, always_call=True)

    @torch.compiler.disable
    def _unwrap(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if not any(isinstance(tensor, Sharded) for tensor in tensors_in((args, kwargs))):
            return None
        if not isinstance(module, (nn.Linear, nn.Embedding)) or len(args) != 1 or kwargs:
            raise self._unsupported(f"is a {type(module).__name__} with a tensor-parallel style")
        (x,) = args
        if isinstance(module, nn.Linear) and x._split.dim == x.ndim - 1:
            raise self._unsupported("is a tensor-parallel layer that mixes tokens")
        self._input = x
        shard, dim = shard_of(x), x._split.dim
        if not shard.size(dim):  # stock DTensor fails on empty tensors, so it gets a blank token
            shard = torch.cat([shard, shard.new_zeros(x._split.resized(shard.shape, 1))], dim)
        return (shard,), kwargs

    @torch.compiler.disable
    def _share_parameters(self, module: nn.Module, args: Any) -> None:
        if self._input is None:
            return
        context, slots = self._input._context, _compat.parameter_slots(module)
        self._swapped = {name: p for name, p in slots.items() if p is not None and p.requires_grad}
        for name, p in self._swapped.items():
            if not isinstance(p, DTensor):
                slots[name] = context.share(p)
            elif p.device_mesh == context.mesh:
                raise self._unsupported("is tensor-parallel over the context-parallel mesh")
            else:
                slots[name] = DTensor.from_local(
                    context.share(p.to_local()),
                    p.device_mesh,
                    p.placements,
                    shape=p.shape,
                    stride=p.stride(),
                )

    @torch.compiler.disable
    def _restore_parameters(self, module: nn.Module, args: Any, output: Any) -> None:
        _compat.parameter_slots(module).update(self._swapped)
        self._swapped = {}

    @torch.compiler.disable
    def _wrap(self, module: nn.Module, args: Any, output: Any) -> Any:
        x, self._input = self._input, None
        if x is None or output is None:
            return None
        if isinstance(output, DTensor):
            raise self._unsupported("returns a DTensor (use_local_output=False)")
        dim = x._split.dim
        tokens = x._shard.size(dim)
        if output.shape[: dim + 1] != (*x.shape[:dim], max(tokens, 1)):
            raise self._unsupported("splits the batch or the sequence, as in sequence parallelism")
        return wrap(output if tokens else output.narrow(dim, 0, 0), x._split, x._context)

    def _unsupported(self, fault: str) -> Exception:
        return NotImplementedError(
            f"{self._name} {fault}. Inside ContextParallel, use ColwiseParallel and "
            "RowwiseParallel on another mesh dimension, with layouts on the last dimension and "
            "local outputs."
        )
