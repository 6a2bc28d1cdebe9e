"""Keeping the ranks' copies of a model equal: broadcasting weights, and bucketing gradients."""

from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from dtensor_cp import _compat
from dtensor_cp._checks.rank_check import RankCheck
from dtensor_cp._compat.data_parallel import FsdpGroup, is_plain_shard
from dtensor_cp._core.collectives import Ranks
from dtensor_cp._core.failures import collective
from dtensor_cp._gradients.buckets import GradientBuckets
from dtensor_cp._gradients.parameters import ParameterGradients
from dtensor_cp._gradients.wrappers import ddp_around
from dtensor_cp._tensor.context import Context, ranks_of

_SAME_MODEL = "Add the same parameters on every rank of a context group."


def broadcast_state(module: nn.Module, source: int, ranks: Ranks, mesh: DeviceMesh) -> None:
    """Overwrites the parameters and buffers of every rank with those of rank ``source``."""
    if ranks.size > 1:
        state = [*module.named_parameters(), *module.named_buffers()]
        _broadcast_all(_to_copy(state, mesh), source, mesh)


class LateBroadcast:
    """Broadcasts what a module gets after the style: adapters, a new head, or its first values."""

    def __init__(
        self, module: nn.Module, source: int, mesh: DeviceMesh, is_styled: bool = True
    ) -> None:
        self._source, self._mesh = source, mesh
        self._mark = "_inside_context_parallel" if is_styled else "_around_context_parallel"
        self._blank = {name for name, buffer in module.named_buffers() if buffer.is_meta}
        self._last_new: set[tuple[str, int]] = set()

    def broadcast(self, module: nn.Module, parts: list[nn.Module]) -> None:
        slots = map(dict.values, map(_compat.parameter_slots, parts))
        if not any(map(_is_new, chain.from_iterable(slots))):
            self._last_new = set()
            return
        new = [(name, p) for name, p in module.named_parameters() if _is_new(p) and _has_values(p)]
        # Some hooks wrap the same memory in a new parameter for each call.
        places = [(name, _data(p).data_ptr()) for name, p in new]
        remade, self._last_new = self._last_new, set(places)
        state: list[Any] = [one for one, at in zip(new, places, strict=True) if at not in remade]
        for prefix, part in module.named_modules():
            is_known = getattr(part, self._mark, False)
            buffers = part.named_buffers(prefix, recurse=False)
            state += [(name, x) for name, x in buffers if not is_known or name in self._blank]
            setattr(part, self._mark, True)
        if tensors := _to_copy(state, self._mesh):
            self._blank -= tensors.keys()
            checked = RankCheck(
                {name: f"{x.dtype} {tuple(x.shape)}" for name, x in tensors.items()}
            )
            checked.check(ranks_of(self._mesh), torch.device(self._mesh.device_type), _SAME_MODEL)
            _broadcast_all(tensors, self._source, self._mesh)


def _to_copy(state: list[tuple[str, Any]], mesh: DeviceMesh) -> dict[str, Tensor]:
    """The tensors that should be the same on all ranks. It marks the parameters as seen."""
    found: dict[str, Tensor] = {}
    sources = {i: p for group in FsdpGroup.all() for i, p in group.sharded_parameters().items()}
    for name, tensor in filter(lambda entry: _has_values(entry[1]), state):
        # Of a parameter that FSDP2 has gathered, the part that it keeps counts too.
        kept: Any = sources.get(id(tensor), tensor)
        if isinstance(tensor, nn.Parameter):
            # A weak reference would keep torch from swapping the parameter's data.
            tensor._dtensor_cp_shape = kept._dtensor_cp_shape = tensor.shape  # type: ignore[attr-defined]
        if not _is_split(kept, mesh):
            found |= {name: tensor} if kept is tensor else {name: tensor, f"{name}'s part": kept}
    return found


def _is_new(parameter: Any) -> bool:
    if type(parameter) is not nn.Parameter and not isinstance(parameter, nn.Parameter):
        return False
    shape = getattr(parameter, "_dtensor_cp_shape", None)
    return shape is None or shape != parameter.shape


def _has_values(tensor: Tensor) -> bool:
    return not (nn.parameter.is_lazy(tensor) or tensor.is_meta)


def _is_split(tensor: Tensor, mesh: DeviceMesh) -> bool:
    """Whether the ranks of ``mesh`` may hold different parts of ``tensor``."""
    if not isinstance(tensor, DTensor):
        return is_plain_shard(tensor)
    peers = set(mesh.mesh.flatten().tolist())
    groups = map(dist.get_process_group_ranks, tensor.device_mesh.get_all_groups())
    return any(
        len(peers.intersection(group)) > 1 and not placement.is_replicate()
        for group, placement in zip(groups, tensor.placements, strict=True)
    )


def _data(tensor: Tensor) -> Tensor:
    """The local data, outside autograd: a write leaves a graph that saved ``tensor`` valid."""
    return (_compat.local_data(tensor) if isinstance(tensor, DTensor) else tensor).data


def _broadcast_all(tensors: dict[str, Tensor], source: int, mesh: DeviceMesh) -> None:
    with _compat.outside_selective_checkpoint():
        for tensor in tensors.values():
            broadcast(_data(tensor), mesh, "broadcasting the weights", source)


def broadcast(tensor: Tensor, mesh: DeviceMesh, activity: str, source: int = 0) -> Tensor:
    """Overwrites a tensor of any dtype, strides and device with that of rank ``source``."""
    if tensor.numel():
        staged = tensor.to(mesh.device_type).contiguous()
        as_bytes = staged.as_strided([staged.numel()], [1]).view(torch.uint8)
        with collective(activity, mesh.get_group(), as_bytes):
            dist.broadcast(as_bytes, group=mesh.get_group(), group_src=source)
        if staged is not tensor and mesh.get_local_rank() != source:
            tensor.copy_(staged)
    return tensor


def buckets_for(
    module: nn.Module, parts: list[nn.Module], context: Context
) -> GradientBuckets | None:
    """The buckets for this call. What must outlast the call is left in ``context``."""
    if not torch.is_grad_enabled():
        return None
    context.gradients = ParameterGradients(context.ranks, ddp_around(module, context.ranks))
    return GradientBuckets(_bucketed_parameters(module, parts), context.ranks)


def _bucketed_parameters(module: nn.Module, parts: list[nn.Module]) -> list[Tensor]:
    """The parameters whose gradients may arrive late. FSDP needs its own before it moves on."""
    if any(issubclass(kind, FSDPModule) for kind in set(map(type, parts))):
        parts = _compat.modules_within(module, skip=FSDPModule)
    found = {
        id(parameter): parameter
        for part in parts
        for parameter in _compat.parameter_slots(part).values()
        if type(parameter) in (nn.Parameter, DTensor) and parameter.requires_grad
    }
    return list(found.values())
