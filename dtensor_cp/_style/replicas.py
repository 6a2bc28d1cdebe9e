"""Every rank holds the whole model, and must start from the same values."""

from itertools import chain

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from dtensor_cp._collectives import Ranks
from dtensor_cp._tensor.buckets import GradientBuckets
from dtensor_cp._tensor.context import Context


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
        dist.broadcast(staged.view(-1).view(torch.uint8), group=ranks.group, group_src=source)
        if staged.data_ptr() != tensor.data_ptr():
            tensor.copy_(staged)


def buckets_for(module: nn.Module, context: Context) -> GradientBuckets | None:
    if not torch.is_grad_enabled():
        return None
    return GradientBuckets(bucketed_parameters(module), context.ranks)


def bucketed_parameters(module: nn.Module) -> list[Tensor]:
    """The parameters whose gradients may arrive late. FSDP needs its own before it moves on."""
    found: dict[int, Tensor] = {}

    def visit(current: nn.Module) -> None:
        if isinstance(current, FSDPModule) and current is not module:
            return
        for parameter in current.parameters(recurse=False):
            if parameter.requires_grad and type(parameter) is nn.Parameter:
                found.setdefault(id(parameter), parameter)
        for child in current.children():
            visit(child)

    visit(module)
    return list(found.values())
