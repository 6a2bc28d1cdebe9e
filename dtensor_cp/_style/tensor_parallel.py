"""Tensor-parallel layers inside a context-parallel module.

torch's tensor-parallel styles take any DTensor for one of their own. The layers that they support
treat each token alone, so they are given the plain shard, and their result is wrapped again.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Placement, Shard

from dtensor_cp import _compat
from dtensor_cp._compat.tensor_parallel import AppliedStyle, applied_style, is_tensor_parallel
from dtensor_cp._core.trees import tensors_in
from dtensor_cp._tensor.deferred import as_sharded
from dtensor_cp._tensor.sharded import Sharded, shard_of, wrap

_SPLITS_TOKENS = "splits the batch or the sequence, as for SequenceParallel"
_WAY_OUT = (
    "Inside ContextParallel, use ColwiseParallel and RowwiseParallel on another mesh dimension, "
    "with layouts on the last dimension and local outputs."
)


def bridge_tensor_parallel(root: nn.Module, parts: list[nn.Module]) -> None:
    """Hooks each new tensor-parallel layer. Every call runs it, as styles come in any order."""
    hooked = _hooked(parts)
    for hook in (hook for hooks in hooked.values() for hook in hooks if _is_bridge(hook)):
        hook.__self__.reset()
    for module, name, style in _unbridged(root, hooked):
        _Bridge(name, style).install(module)


def check_tensor_parallel(root: nn.Module) -> None:
    """Raises for the styles that can be seen not to work before any tensor arrives."""
    _unbridged(root, _hooked(_compat.modules_within(root)))


def _hooked(parts: list[nn.Module]) -> dict[nn.Module, list[Any]]:
    modules = filter(_compat.has_forward_hooks, parts)
    return {module: _compat.forward_hooks(module) for module in modules}


def _unbridged(
    root: nn.Module, hooked: dict[nn.Module, list[Any]]
) -> list[tuple[nn.Module, str, AppliedStyle]]:
    found = {}
    for module, hooks in hooked.items():
        if not any(map(_is_bridge, hooks)) and any(map(is_tensor_parallel, hooks)):
            found[module] = applied_style(hooks)
    if not found:
        return []
    names = {module: name or type(module).__name__ for name, module in root.named_modules()}
    for module, style in found.items():
        if style.name == "SequenceParallel":
            raise NotImplementedError(
                f"{names[module]} is a {type(module).__name__} with SequenceParallel, but "
                "ContextParallel splits the sequence already. Leave SequenceParallel out of the "
                f"plan; more context-parallel ranks save the same memory. {_WAY_OUT}"
            )
    for module, style in found.items():
        if not style.use_local_output:
            raise _returns_dtensor(names[module])
    return [(module, names[module], style) for module, style in found.items()]


def _returns_dtensor(name: str) -> Exception:
    return NotImplementedError(
        f"{name} returns a DTensor (use_local_output=False), as for loss_parallel, but a tensor "
        "cannot be split by both styles. Give an output layer "
        f"ColwiseParallel(output_layouts=Replicate()), and use an ordinary loss. {_WAY_OUT}"
    )


def _splits_tokens(layouts: Sequence[Placement], ndim: int) -> bool:
    return any(isinstance(p, Shard) and p.dim not in (-1, ndim - 1) for p in layouts)


def _is_bridge(hook: Any) -> bool:
    return isinstance(getattr(hook, "__self__", None), _Bridge)


class _Bridge:
    """Hooks that run one tensor-parallel layer on the local shard."""

    def __init__(self, name: str, style: AppliedStyle) -> None:
        self._name, self._style = name, style
        self._input: Sharded | None = None
        self._swapped: list[tuple[dict[str, Any], str, Tensor]] = []

    def install(self, module: nn.Module) -> None:
        # All other hooks see the shard; only `forward` sees the shared parameters.
        module.register_forward_pre_hook(self._unwrap, prepend=True, with_kwargs=True)
        module.register_forward_pre_hook(self._share_parameters)
        module.register_forward_hook(self._restore_parameters, prepend=True, always_call=True)
        module.register_forward_hook(self._wrap, always_call=True)

    def reset(self) -> None:
        """Undoes what a call left behind. See Note [Interrupted calls]."""
        self._input = None
        self._put_back()

    def _put_back(self) -> None:
        for slots, name, parameter in self._swapped:
            if not isinstance(slots.get(name), nn.Parameter):  # or FSDP has put a newer one there
                slots[name] = parameter
        self._swapped = []

    @torch.compiler.disable
    def _unwrap(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        self.reset()
        args = tuple(map(as_sharded, args))  # a latent cache, on its way to be expanded
        if not any(isinstance(tensor, Sharded) for tensor in tensors_in((args, kwargs))):
            return None
        if not isinstance(module, (nn.Linear, nn.Embedding)) or len(args) != 1 or kwargs:
            raise self._unsupported(f"is a {type(module).__name__} with {self._style.name}")
        (x,) = args
        if isinstance(module, nn.Linear) and x._split.dim == x.ndim - 1:
            raise self._unsupported("is a tensor-parallel layer that mixes tokens")
        # Before the layer communicates: shards of unequal length would not fail on every rank.
        output_ndim = x.ndim + isinstance(module, nn.Embedding)
        if _splits_tokens(self._style.input_layouts, output_ndim) or _splits_tokens(
            self._style.output_layouts, output_ndim
        ):
            raise self._unsupported(_SPLITS_TOKENS)
        self._input = x
        shard, dim = shard_of(x), x._split.dim
        if not shard.size(dim):  # stock DTensor fails on empty tensors, so it gets a blank token
            shard = torch.cat([shard, shard.new_zeros(x._split.resized(shard.shape, 1))], dim)
        return (shard,), kwargs

    @torch.compiler.disable
    def _share_parameters(self, module: nn.Module, args: Any) -> None:
        if self._input is None:
            return
        context = self._input._context
        # Under DDP, a tensor-parallel weight is a plain attribute during the forward pass.
        self._swapped = [
            (slots, name, p)
            for slots in (_compat.parameter_slots(module), vars(module))
            for name, p in slots.items()
            if isinstance(p, Tensor) and p.requires_grad
        ]
        for slots, name, p in self._swapped:
            if not isinstance(p, DTensor):
                slots[name] = context.all_reduce_grad(p)
            elif p.device_mesh == context.mesh:
                raise self._unsupported("is tensor-parallel over the context-parallel mesh")
            else:
                slots[name] = DTensor.from_local(
                    context.all_reduce_grad(p),
                    p.device_mesh,
                    p.placements,
                    shape=p.shape,
                    stride=p.stride(),
                )

    @torch.compiler.disable
    def _restore_parameters(self, module: nn.Module, args: Any, output: Any) -> None:
        self._put_back()

    @torch.compiler.disable
    def _wrap(self, module: nn.Module, args: Any, output: Any) -> Any:
        x, self._input = self._input, None
        if x is None or output is None:
            return None
        if isinstance(output, DTensor):
            raise _returns_dtensor(self._name)
        dim = x._split.dim
        tokens = x._shard.size(dim)
        if output.shape[: dim + 1] != (*x.shape[:dim], max(tokens, 1)):
            raise self._unsupported(_SPLITS_TOKENS)
        return wrap(output if tokens else output.narrow(dim, 0, 0), x._split, x._context)

    def _unsupported(self, fault: str) -> Exception:
        return NotImplementedError(f"{self._name} {fault}. {_WAY_OUT}")
