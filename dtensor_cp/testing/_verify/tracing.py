"""Records what enters and leaves each module, to find the place where two runs part."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dtensor_cp import _compat
from dtensor_cp._core.trees import map_tensors
from dtensor_cp._tensor.sharded import Sharded, replicate
from dtensor_cp.testing._verify.step import error_of, gradient_floor, named_tensors


@dataclass
class _Crossing:
    """A tensor at a module's edge, with the modules whose code ran just before and after it."""

    module: str
    before: str
    after: str
    value: Tensor
    gradient: Tensor | None = None


class ModuleTrace:
    def __init__(self, model: nn.Module) -> None:
        self._crossings: dict[tuple[str, int, str], _Crossing] = {}
        self._running, self._calls = [""], Counter[str]()
        self._is_recording = True
        for name, module in model.named_modules():
            if module is not model and not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True)
                module.register_forward_hook(partial(self._leave, name))

    def stop(self) -> None:
        """Stops recording, so that a checkpoint's recomputation repeats nothing."""
        self._is_recording = False

    def gather(self) -> None:
        for one in self._crossings.values():
            one.value = replicate(one.value)
            one.gradient = None if one.gradient is None else replicate(one.gradient)

    def first_difference(
        self, expected: "ModuleTrace", tolerance: float, backward: bool
    ) -> str | None:
        pairs = self._comparable(expected)
        if not backward:
            wrong = (own for own, other in pairs if error_of(own.value, other.value) > tolerance)
            return next((own.before for own in wrong), None)
        floor = gradient_floor(other.gradient for _, other in pairs if other.gradient is not None)
        for own, other in reversed(pairs):
            has_both = own.gradient is not None and other.gradient is not None
            if has_both and error_of(own.gradient, other.gradient, floor) > tolerance:
                return own.after
        return None

    def _comparable(self, expected: "ModuleTrace") -> list[tuple[_Crossing, _Crossing]]:
        """The crossings of both runs, but for modules that ran on a rank's own tokens."""
        theirs = expected._crossings
        pairs = [(own, theirs[key]) for key, own in self._crossings.items() if key in theirs]
        local = {own.module for own, other in pairs if own.value.shape != other.value.shape}
        local |= {name for name, calls in self._calls.items() if calls != expected._calls[name]}
        return [(own, other) for own, other in pairs if own.module not in local]

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> Any:
        aliases: dict[int, Tensor] = {}

        def alias(x: Tensor) -> Tensor:
            """A view of ``x``, whose gradient comes through this module alone."""
            if not (_is_activation(x) and x.requires_grad and torch.is_grad_enabled()):
                return x
            return aliases.setdefault(id(x), x.view_as(x))

        call = map_tensors(alias, (args, kwargs))
        if self._is_recording:
            self._calls[name] += 1
            self._record(name, "input", call, self._running[-1], name)
            self._running.append(name)
        return call

    def _leave(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        if self._is_recording:
            self._running.pop()
            self._record(name, "output", output, name, self._running[-1])

    def _record(self, module: str, edge: str, tree: Any, before: str, after: str) -> None:
        for path, tensor in named_tensors(edge, tree):
            if not _is_activation(tensor):
                continue
            with _compat.outside_selective_checkpoint():
                crossing = _Crossing(module, before, after, tensor.detach().clone())
            self._crossings[module, self._calls[module], path] = crossing
            if tensor.requires_grad:
                tensor.register_hook(partial(_keep_gradient, crossing))


def _keep_gradient(crossing: _Crossing, gradient: Tensor | None) -> None:
    crossing.gradient = None if gradient is None else gradient.detach().clone()


def _is_activation(x: Tensor) -> bool:
    """False for parameters, and for lazy masks, which must not be built."""
    return (type(x) is Tensor or isinstance(x, Sharded)) and x.layout == torch.strided
