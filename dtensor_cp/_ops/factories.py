"""Making sharded tensors, and converting between them and stock DTensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed.tensor as stock
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate

from dtensor_cp._checks.generators import Generator, torch_generators
from dtensor_cp._checks.rank_check import RankCheck
from dtensor_cp._core.collectives import Ranks, Split, gather_integers, reshard
from dtensor_cp._core.layout import consecutive
from dtensor_cp._gradients.local_work import NO_WEIGHTS, Weights
from dtensor_cp._tensor.context import inherited, ranks_of
from dtensor_cp._tensor.local import as_plain, context_around, enter
from dtensor_cp._tensor.placing import check_shard_shape, check_source_rank, placed, placed_as_given
from dtensor_cp._tensor.sharded import HANDLERS, Sharded, shard_as, wrap
from dtensor_cp._tensor.views import resplit
from dtensor_cp.placements import _is_split, _OrderedShard


class ReplicatedDTensor(DTensor):
    """A stock DTensor, except that `redistribute` accepts our placements."""

    def redistribute(self, *args: Any, **kwargs: Any) -> DTensor:
        return redistribute(self, *args, **kwargs)

    # nn.Parameter and deepcopy insist that these two keep the class.
    def detach(self) -> Tensor:
        return _as_replicated(super().detach())

    def clone(self, **kwargs: Any) -> Tensor:
        return _as_replicated(super().clone(**kwargs))


@torch.compiler.disable
def distribute_tensor(
    tensor: Tensor,
    device_mesh: DeviceMesh,
    placements: Sequence[Placement],
    *,
    src_data_rank: int | None = 0,
) -> DTensor:
    """As torch's ``distribute_tensor``, and it accepts our placements too.

    Args:
        tensor: The full tensor. The result is a new leaf, which requires grad if this one does.
        device_mesh: A 1-D mesh.
        placements: One placement, in a sequence.
        src_data_rank: The rank of the mesh whose values count. With None each rank cuts its part
            from its own ``tensor``, and nothing travels.

    Example::

        x = distribute_tensor(torch.randn(2, 1000, 64), mesh, [ZigZagShard(1)])
        x.to_local().shape  # (2, 500, 64) on two ranks
    """
    if not _is_ours(device_mesh, placements):
        whole = stock.distribute_tensor(
            tensor, device_mesh, placements, src_data_rank=src_data_rank
        )
        return _as_replicated(whole)
    if isinstance(tensor, DTensor):
        raise ValueError("The tensor is a DTensor already. Call its `redistribute` instead.")
    split, context = placed(placements[0], tensor.shape, device_mesh)
    ranks, data = context.ranks, as_plain(tensor).detach()
    if data.device.type != device_mesh.device_type and not data.is_meta:
        data = data.to(device_mesh.device_type)
    source, context.unchecked = None, not data.is_meta
    if src_data_rank is not None and not data.is_meta:
        check_source_rank(src_data_rank, ranks)
        kind = {"shape": tuple(data.shape), "dtype": data.dtype, "placement": repr(placements[0])}
        checked = RankCheck({f"the tensor's {name}": value for name, value in kind.items()})
        checked.check(
            ranks, data.device, "Give each rank a tensor of the source's shape and dtype."
        )
        sizes = [split.layout.length * (rank == src_data_rank) for rank in range(ranks.size)]
        source = Split(split.dim, consecutive(sizes))
        data = data.narrow(split.dim, 0, sizes[ranks.rank])
    shard = data.clone() if source == split else reshard(data, source, split, ranks)
    made: Any = wrap(shard, split, inherited(split, context))
    return made.requires_grad_(tensor.requires_grad)


@torch.compiler.disable
def from_local(
    local_tensor: Tensor,
    device_mesh: DeviceMesh,
    placements: Sequence[Placement],
    *,
    shape: Sequence[int] | None = None,
) -> DTensor:
    """As torch's ``DTensor.from_local``, and it accepts our placements too. Differentiable.

    Args:
        local_tensor: This rank's tokens, in the order of ``placement.indices``.
        device_mesh: A 1-D mesh.
        placements: One placement, in a sequence.
        shape: The global shape. Without it, the ranks exchange their shapes, which may be uneven.
            With it the host waits for nothing, and attention trusts that the ranks agree.

    Inside a styled module the result has the style's settings, and the weights that
    ``local_tensor`` was computed with get their single-device gradients.

    Example::

        own = ZigZagShard(1).indices(1000, mesh.size(), mesh.get_local_rank())
        x = from_local(ids[:, own], mesh, [ZigZagShard(1)])
    """
    if not _is_ours(device_mesh, placements):
        size = None if shape is None else torch.Size(shape)
        stride = None if size is None else torch.empty(size, device="meta").stride()
        made = DTensor.from_local(local_tensor, device_mesh, placements, shape=size, stride=stride)
        return _as_replicated(made)
    if isinstance(local_tensor, DTensor):
        raise ValueError("The tensor is a DTensor already. Call its `redistribute` instead.")
    if local_tensor.device.type != device_mesh.device_type and not local_tensor.is_meta:
        local_tensor = local_tensor.to(device_mesh.device_type)
    placement, ranks = placements[0], ranks_of(device_mesh)
    outer = context_around(local_tensor, ranks)
    shard, weights = enter(local_tensor, ranks)
    if shape is None:
        used = torch_generators(local_tensor.device) if outer else []
        (shapes,) = gather_shapes([local_tensor], ranks, device_mesh, weights, used)
        split, context = placed_as_given(placement, shapes, device_mesh)
        context.unchecked = not local_tensor.is_meta
    else:
        split, context = placed(placement, shape, device_mesh)
        check_shard_shape(local_tensor.shape, shape, split, ranks.rank, placement)
        weights.check_on_device(ranks, shard.device)
    return wrap(shard, split, inherited(split, context, outer))  # type: ignore[return-value]


def redistribute(
    x: Any,
    device_mesh: DeviceMesh | None = None,
    placements: Sequence[Placement] | None = None,
    *,
    async_op: bool = False,
    forward_dtype: torch.dtype | None = None,
    backward_dtype: torch.dtype | None = None,
) -> Any:
    """As ``DTensor.redistribute``, with our placements too. It waits, even with ``async_op``."""
    mesh = x.device_mesh
    if device_mesh is not None and device_mesh != mesh:
        raise NotImplementedError(
            "A tensor cannot move to another mesh. Distribute its `.full_tensor()` there."
        )
    if placements is None:
        raise ValueError("redistribute needs placements, as in [Replicate()].")
    if backward_dtype is not None:
        raise NotImplementedError(
            "backward_dtype is not supported. Cast with `.to(dtype)` instead."
        )
    x = x if forward_dtype is None else x.to(forward_dtype)
    if _is_ours(mesh, placements):
        split, context = placed(placements[0], x.shape, mesh)
        if isinstance(x, Sharded):
            context = replace(x._context, placement=context.placement, length=context.length)
        return resplit(x, split, context if isinstance(x, Sharded) else inherited(split, context))
    if isinstance(x, Sharded):
        x._context.warn_if_inside("redistribute", x._split)
        x = DTensor.from_local(shard_as(x, None, x._context), mesh, [Replicate()])
    return _as_replicated(DTensor.redistribute(x, mesh, placements))


HANDLERS[DTensor.redistribute] = lambda _, *args, **options: redistribute(*args, **options)


def gather_shapes(
    tensors: Sequence[Tensor],
    ranks: Ranks,
    mesh: DeviceMesh,
    weights: Weights = NO_WEIGHTS,
    generators: Sequence[Generator] = (),
) -> list[list[tuple[int, ...]]]:
    """For each tensor, its shape on each rank.

    The same message compares ``weights``, and puts ``generators`` in step again after draws for
    unlike numbers of tokens.
    """
    width = 16  # the message has one size, whatever the ranks' tensors are
    if any(tensor.ndim > width for tensor in tensors):
        raise ValueError(f"A shard can have at most {width} dimensions.")
    own = [size for t in tensors for size in (*t.shape, *[-1] * (width - t.ndim))]
    extras = [*(generator.digest() for generator in generators), weights.digest]
    table = gather_integers([*own, *extras], ranks, torch.device(mesh.device_type))
    for i, generator in enumerate(generators, len(own)):
        if any(row[i] != table[0][i] for row in table):
            generator.seed(table[0][i])
    weights.check([row[-1] for row in table])
    return [
        [tuple(size for size in row[start : start + width] if size >= 0) for row in table]
        for start in range(0, len(own), width)
    ]


def _is_ours(mesh: DeviceMesh, placements: Sequence[Placement]) -> bool:
    if isinstance(placements, Placement):
        raise TypeError(f"placements must be a sequence, as in [{placements!r}].")
    if mesh.ndim > 1 and not any(isinstance(p, _OrderedShard) for p in placements):
        return False
    ranks_of(mesh)
    if len(placements) != 1:
        raise ValueError(f"A mesh of one dimension takes one placement, not {len(placements)}.")
    return _is_split(placements[0])


def _as_replicated(x: Any) -> Any:
    if type(x) is DTensor and x.placements == (Replicate(),):
        x.__class__ = ReplicatedDTensor
    return x
