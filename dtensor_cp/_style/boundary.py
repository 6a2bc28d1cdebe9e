"""The two hooks that a style puts on a module."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from dtensor_cp import _compat
from dtensor_cp._collectives import Split
from dtensor_cp._integrations.transformers.model import TransformersModel
from dtensor_cp._style.inputs import Inputs, shard_inputs
from dtensor_cp._style.options import Options
from dtensor_cp._style.outputs import Entry, GradientScale, lay_out
from dtensor_cp._style.replicas import buckets_for
from dtensor_cp._style.tensor_parallel import bridge_tensor_parallel
from dtensor_cp._tensor.sharded import resplit, whole_of, wrap
from dtensor_cp._trees import map_tensors


class Boundary:
    def __init__(self, options: Options, mesh: DeviceMesh) -> None:
        self._options, self._mesh = options, mesh
        self._entries: list[Entry | None] = []  # of the calls in progress
        self._warned: set[tuple[str, str, int]] = set()
        self.enabled = True

    @staticmethod
    def within(module: nn.Module) -> list["Boundary"]:
        hooks = (hook for part in module.modules() for hook in _compat.forward_hooks(part))
        owners = (getattr(hook, "__self__", None) for hook in hooks)
        return list(dict.fromkeys(owner for owner in owners if isinstance(owner, Boundary)))

    @staticmethod
    def check_vacant(module: nn.Module) -> None:
        for name, part in module.named_modules():
            # Two styled modules may share a submodule, so below the top only a style counts.
            hooks = (getattr(hook, "__self__", None) for hook in _compat.forward_hooks(part))
            is_inside = part is module and getattr(part, "_inside_context_parallel", False)
            if is_inside or any(isinstance(owner, Boundary) for owner in hooks):
                where = f"its submodule {name!r}" if name else "it, or to a module around it"
                raise ValueError(
                    f"{type(module).__name__} is context-parallel already: the style was applied "
                    f"to {where}. Apply it once, to the outermost module that should be split."
                )

    def install(self, module: nn.Module) -> None:
        for part in module.modules():
            part._inside_context_parallel = True  # type: ignore[assignment]
        module.register_forward_pre_hook(self._enter, with_kwargs=True)
        module.register_forward_hook(self._leave, always_call=True)

    @torch.compiler.disable
    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        self._entries.append(None)
        if not self.enabled:
            return None
        inputs, scale, alone = Inputs(module, args, kwargs), GradientScale(), self._mesh.size() == 1
        if self._options.use_local_output and not alone:
            inputs.values = map_tensors(_once_each(scale.apply), inputs.values)
        model = None if alone else TransformersModel.within(module)
        main, arrival, hints = shard_inputs(inputs, self._options, self._mesh, model)
        context = main._context
        context.warned = self._warned
        if alone:
            inputs.values = map_tensors(_once_each(whole_of), inputs.values)
        else:
            bridge_tensor_parallel(module)
            context.buckets = buckets_for(module, context)
        entry = self._entries[-1] = Entry(context, main._split, arrival, scale)
        if model is not None:
            scope = model.forward(hints.named, context.length, hints.document_start())
            entry.scopes.enter_context(scope)
        return inputs.as_call()

    @torch.compiler.disable
    def _leave(self, module: nn.Module, args: Any, output: Any) -> Any:
        entry = self._entries.pop() if self._entries else None
        if entry is None:
            return None
        entry.scopes.close()
        entry.context.buckets = None
        if output is None:
            return None
        if entry.context.ranks.size == 1:
            output = map_tensors(lambda tensor: _as_on_more_ranks(tensor, entry), output)
        return lay_out(output, self._options, entry)


def _once_each(function: Any) -> Any:
    """A tensor that is passed twice stays one tensor."""
    results: dict[int, Tensor] = {}

    def apply(tensor: Tensor) -> Tensor:
        if id(tensor) not in results:
            results[id(tensor)] = function(tensor)
        return results[id(tensor)]

    return apply


def _as_on_more_ranks(tensor: Tensor, entry: Entry) -> Tensor:
    """One rank runs the module on plain tensors, but its caller expects DTensors all the same."""
    dim, layout = entry.split
    if type(tensor) is not Tensor or tensor.ndim <= dim or tensor.size(dim) != layout.length:
        return tensor
    whole = Split(dim, layout.ascending)
    x = wrap(tensor, whole, entry.context)
    return x if whole == entry.split else resplit(x, entry.split, entry.context)
