"""The model around the styled parts, when `parallelize_module` is given a dict of them.

Every rank runs its other layers on the same whole tensors, and takes the others to get the same
results. So they need the same weights and random numbers, as inside a styled module.
"""

from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from dtensor_cp import _compat
from dtensor_cp._style.agreement import share_randomness
from dtensor_cp._style.boundary import Boundary
from dtensor_cp._style.calls import Calls
from dtensor_cp._style.replicas import LateState


class Surroundings:
    def __init__(self, model: nn.Module, mesh: DeviceMesh, source: int | None) -> None:
        self._mesh, self._calls = mesh, Calls()
        self._boundaries: list[Boundary] = []
        self._state = None if source is None else LateState(model, source, mesh, is_styled=False)
        model.register_forward_pre_hook(self._enter)
        model.register_forward_hook(self._leave, always_call=True)

    @staticmethod
    def add(model: nn.Module, boundary: Boundary, source: int | None) -> None:
        owners = (getattr(hook, "__self__", None) for hook in _compat.forward_hooks(model))
        known = next((owner for owner in owners if isinstance(owner, Surroundings)), None)
        (known or Surroundings(model, boundary._mesh, source))._boundaries.append(boundary)

    @torch.compiler.disable
    def _enter(self, model: nn.Module, args: Any) -> None:
        call = self._calls.begin()
        if not all(map(self._passes_whole_tensors, self._boundaries)):
            return
        if self._state is not None:
            self._state.broadcast(model, _compat.modules_within(model))
        if all(one._options.check_ranks and not one._is_generating for one in self._boundaries):
            share_randomness(self._mesh, call.scopes)

    def _passes_whole_tensors(self, boundary: Boundary) -> bool:
        """Beside local shards, a layer may need weights and random numbers of the rank's own."""
        options = boundary._options
        is_local = options.input_layouts is not None or options.use_local_output
        return boundary.enabled and boundary._mesh == self._mesh and not is_local

    @torch.compiler.disable
    def _leave(self, model: nn.Module, args: Any, output: Any) -> None:
        self._calls.end()
