"""Every rank holds the whole model, and must start from the same values."""

from itertools import chain

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from dtensor_cp import _compat
from dtensor_cp._collectives import Ranks
from dtensor_cp._failures import doing
from dtensor_cp._tensor.buckets import GradientBuckets
from dtensor_cp._tensor.context import Context
from dtensor_cp._tensor.gradients import ParameterGradients
from dtensor_cp._tensor.wrappers import ddp_around


@torch.no_grad()
def broadcast_state(module: nn.Module, source: int, ranks: Ranks, mesh: DeviceMesh) -> None:
    """Overwrites the parameters and buffers of every rank with those of rank ``source``."""
    if ranks.size == 1:
        return
    peers = set(mesh.mesh.flatten().tolist())
    for tensor in chain(module.parameters(), module.buffers()):
        if isinstance(tensor, DTensor):
            if len(peers.intersection(tensor.device_mesh.mesh.flatten().tolist())) > 1:
                continue  # our ranks hold different parts of it
            tensor = tensor.to_local()
        if tensor.is_meta or nn.parameter.is_lazy(tensor) or not tensor.numel():
            continue
        staged = tensor.detach().to(mesh.device_type).contiguous()
        with doing("broadcasting the weights"):
            dist.broadcast(staged.view(-1).view(torch.uint8), group=ranks.group, group_src=source)
        if staged.data_ptr() != tensor.data_ptr():
            tensor.copy_(staged)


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
