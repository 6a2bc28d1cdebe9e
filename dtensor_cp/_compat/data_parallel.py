"""What DDP and FSDP2 will do with a gradient. Neither has a public way to ask."""

import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel


def running_ddp() -> DistributedDataParallel | None:
    return DistributedDataParallel._get_active_ddp_module()


def reduced_parameters(ddp: Any) -> list[Tensor]:
    """Not those that are ignored, or were frozen when ``ddp`` was made. It allocates: ask once."""
    if not hasattr(ddp, "reducer"):
        return []
    return [p for bucket in ddp.reducer._get_zeros_like_grad_buckets() for p in bucket.parameters()]


def has_comm_hook(ddp: Any) -> bool:
    """Whether DDP has a communication hook. Only its log knows of those in C++."""
    return ddp.logger is None or bool(ddp.logger._get_ddp_logging_data().strs_map.get("comm_hook"))


def is_plain_shard(parameter: Tensor) -> bool:
    """Whether the first FSDP or DeepSpeed's ZeRO-3 keeps a part of a parameter in it."""
    return any(hasattr(parameter, mark) for mark in ("_fsdp_flattened", "_is_flat_param", "ds_id"))


class FsdpGroup:
    """The parameters that FSDP2 gathers and reduces together. It does not keep them alive."""

    def __init__(self, state: Any, group: Any) -> None:
        self._state, self._group = weakref.proxy(state), weakref.proxy(group)

    @staticmethod
    def all() -> Iterator["FsdpGroup"]:
        """Yields each FSDP2 group of the process, and keeps them alive meanwhile."""
        held = (_module_state_mapping.data.copy()).values()  # type: ignore[attr-defined]
        states = {id(state): state for ref in held if (state := ref()) is not None}
        for state in states.values():
            yield from (FsdpGroup(state, group) for group in _groups(state))

    @property
    def mesh(self) -> DeviceMesh:
        return self._group.mesh_info.mesh

    @property
    def root(self) -> int:
        """A key that is the same for all groups of one model."""
        return id(self._state._state_ctx)

    @property
    def call(self) -> int | None:
        """The number of its module's running call within a step, or None."""
        running = self._group._training_state.name == "FORWARD"
        return len(self._group._post_forward_indices) if running else None

    @property
    def has_custom_reduction(self) -> bool:
        return not type(self._group._reduce_scatter_comm).__module__.startswith("torch.distributed")

    def parameters(self) -> list[Tensor]:
        """The gathered parameters, which the module computes with."""
        return _gathered(self._group)

    def sharded_parameters(self) -> dict[int, Tensor]:
        """The parameters that the optimizer updates, by the id of the gathered one."""
        gathered = (p for p in self._group.fsdp_params if hasattr(p, "_unsharded_param"))
        return {id(p._unsharded_param): p.sharded_param for p in gathered}

    def parameters_of_root(self) -> list[Tensor]:
        states = self._state._state_ctx.all_states
        return [p for state in states for group in _groups(state) for p in _gathered(group)]


def _groups(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    group = getattr(state, "_fsdp_param_group", None)
    return [] if group is None else [group]


def _gathered(group: Any) -> list[Tensor]:
    found = (getattr(parameter, "_unsharded_param", None) for parameter in group.fsdp_params)
    return [parameter for parameter in found if parameter is not None]
