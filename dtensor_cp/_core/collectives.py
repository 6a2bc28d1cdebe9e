"""Differentiable collectives: resharding and all-reduces.

Note [True gradients]
A tensor is either sharded or replicated. Its gradient is of the same kind, and is the single-device
one. So the backward of a reshard is the opposite reshard, and a replicated tensor that feeds each
rank's own work passes through `all_reduce_grad`, whose backward sums the partial gradients.

Ranks must reach collectives in the same order in backward too. So no function here depends on the
rank in whether it is recorded, and none saves a tensor, which could set off a checkpoint's
recomputation on some ranks only.
"""

import json
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._core.caching import sized_cache
from dtensor_cp._core.failures import collective, log_of
from dtensor_cp._core.layout import Layout
from dtensor_cp._core.runs import as_index
from dtensor_cp._core.states import acc_dtype
from dtensor_cp._core.uploads import Upload

# torch has no `index_copy_` for these dtypes.
_SAME_SIZE = {
    torch.uint16: torch.int16,
    torch.uint32: torch.int32,
    torch.uint64: torch.int64,
    torch.float8_e4m3fn: torch.int8,
    torch.float8_e5m2: torch.int8,
}


@dataclass(frozen=True)
class Ranks:
    """A context group, and this rank's place in it."""

    group: dist.ProcessGroup
    rank: int
    size: int


class Split(NamedTuple):
    """How a tensor is sharded: along which dimension, and in what layout."""

    dim: int
    layout: Layout

    def resized(self, shape: torch.Size | tuple[int, ...], size: int) -> tuple[int, ...]:
        """``shape``, with ``size`` in the sharded dimension."""
        return (*shape[: self.dim], size, *shape[self.dim + 1 :])


def reshard(part: Tensor, source: Split | None, target: Split | None, ranks: Ranks) -> Tensor:
    """This rank's shard under ``target``, from its shard under ``source``. None is replicated."""
    if source == target:
        return part
    if part.requires_grad:
        return _Reshard.apply(part, source, target, ranks)
    with _compat.outside_selective_checkpoint():
        return _moved(part, source, target, ranks)


def all_reduce(part: Tensor, ranks: Ranks) -> Tensor:
    """The sum over the context group, added in fp32 or wider. Differentiable."""
    return part if ranks.size == 1 else _AllReduce.apply(part, ranks)


def all_reduce_grad(whole: Tensor, ranks: Ranks) -> Tensor:
    """``whole`` as it is, except that backward sums its partial gradients over the group."""
    needed = ranks.size > 1 and whole.requires_grad and torch.is_grad_enabled()
    return _AllReduceGrad.apply(whole, ranks) if needed else whole


def gather_integers(values: list[int], ranks: Ranks, device: torch.device) -> list[list[int]]:
    """Each rank's ``values``, of which every rank must have equally many."""
    if ranks.size == 1:
        return [values]
    size = f"{len(values)} of {torch.int64}"
    with collective("checking sizes and settings with the other ranks", ranks.group, size):
        if device.type != "cpu" and (log := log_of(ranks.group)) is not None:
            return log.hosts.gather(values)
        sent = torch.tensor([values] * ranks.size, dtype=torch.int64, device="cpu")
        received = sent.clone()
        dist.all_to_all_single(received, sent, group=ranks.group)
    return received.tolist()


def gather_json(value: Any, ranks: Ranks, device: torch.device) -> list[Any]:
    """Each rank's small ``value``, which JSON must be able to hold."""
    own = json.dumps(value).encode()
    longest = max(size for (size,) in gather_integers([len(own)], ranks, device))
    everyone = gather_integers(list(own.ljust(longest)), ranks, device)
    return [json.loads(bytes(text)) for text in everyone]


class _Reshard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, source: Any, target: Any, ranks: Ranks) -> Tensor:
        ctx.back = target, source, ranks
        with _compat.outside_selective_checkpoint():
            return _moved(part, source, target, ranks)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return reshard(grad, *ctx.back), None, None, None


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, ranks: Ranks) -> Tensor:
        ctx.ranks = ranks
        exact = not (part.is_floating_point() or part.is_complex())
        dtype = torch.int64 if exact else acc_dtype(part.dtype)  # backends lack some integer types
        with _compat.outside_selective_checkpoint():
            result = part.to(dtype, memory_format=torch.contiguous_format, copy=True)
            with collective("summing a loss, a gradient or another total", ranks.group, result):
                dist.all_reduce(result, group=ranks.group)
        return result.to(part.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return all_reduce_grad(grad, ctx.ranks), None


class _AllReduceGrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, ranks: Ranks) -> Tensor:
        ctx.ranks = ranks
        return whole.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return all_reduce(grad, ctx.ranks), None


def _moved(part: Tensor, source: Split | None, target: Split | None, ranks: Ranks) -> Tensor:
    if (bits := _SAME_SIZE.get(part.dtype)) is not None:
        return _moved(part.view(bits), source, target, ranks).view(part.dtype)
    if source is None:
        assert target is not None
        return part.index_select(target.dim, as_index(target.layout.runs[ranks.rank], part.device))
    return _exchanged(part, source, target, ranks)


def _exchanged(part: Tensor, source: Split, target: Split | None, ranks: Ranks) -> Tensor:
    """Reshards a sharded tensor, with one all-to-all if any token changes its owner."""

    def index(split: Split, rank: int) -> Tensor:
        return as_index(split.layout.runs[rank], part.device)

    everyone, shape = range(ranks.size), source.resized(part.shape, source.layout.length)
    crosses_ranks = ranks.size > 1
    if target is not None and target.dim == source.dim:
        upload, picks, slots = _routes(source.layout, target.layout, ranks.rank, part.device)
        upload.use()
        pieces = [part.index_select(source.dim, pick) for pick in picks]
        crosses_ranks = source.layout.ascending != target.layout.ascending
    else:
        slots = [index(source, rank) for rank in everyone]
        pieces = [
            part if target is None else part.index_select(target.dim, index(target, rank))
            for rank in everyone
        ]
    if target is not None:
        shape = target.resized(shape, target.layout.sizes[ranks.rank])

    result = part.new_empty(shape)
    result.index_copy_(source.dim, slots[ranks.rank], pieces[ranks.rank])
    if crosses_ranks:
        shapes = [source.resized(shape, len(slot)) for slot in slots]
        for rank, piece in _swap(pieces, shapes, ranks, _described(part, source, target)).items():
            result.index_copy_(source.dim, slots[rank], piece)
    return result


@sized_cache(64, lambda routes: routes[0].nbytes)
@_compat.outside_modes
def _routes(
    source: Layout, target: Layout, rank: int, device: torch.device
) -> tuple[Upload, list[Tensor], list[Tensor]]:
    """For each peer: the offsets that ``rank`` sends it, and those that ``rank`` fills from it."""
    located, upload = [source.locate(as_index(runs)) for runs in target.runs], Upload(device)
    picks = [upload.add(offsets[owners == rank]) for owners, offsets in located]
    senders = located[rank][0]
    slots = [upload.add((senders == peer).nonzero().flatten()) for peer in range(len(picks))]
    upload.send()
    return upload, [pick.tensor for pick in picks], [slot.tensor for slot in slots]


def _described(part: Tensor, source: Split, target: Split | None) -> str:
    """A text for the collective's size, which is the same on every rank."""
    shape = source.resized(part.shape, source.layout.length)
    return f"{shape} of {part.dtype}, layouts {hash((source, target or ())) % 2**24:x}"


def _swap(
    pieces: list[Tensor], shapes: list[tuple[int, ...]], ranks: Ranks, size: str
) -> dict[int, Tensor]:
    """Sends each other rank its piece, and receives one of the given shape from each."""
    others = [rank for rank in range(ranks.size) if rank != ranks.rank]
    sent = torch.cat([pieces[rank].reshape(-1) for rank in others])
    send = [piece.numel() for piece in pieces]
    receive = [math.prod(shape) for shape in shapes]
    send[ranks.rank] = receive[ranks.rank] = 0
    received = sent.new_empty(sum(receive))
    # As bytes, since backends differ in the dtypes that they take.
    incoming, outgoing = ([n * sent.element_size() for n in counts] for counts in (receive, send))
    with collective("moving shards", ranks.group, size):
        dist.all_to_all_single(as_bytes(received), as_bytes(sent), incoming, outgoing, ranks.group)
    parts = received.split(receive)
    return {rank: parts[rank].view(shapes[rank]) for rank in others}


def as_bytes(flat: Tensor) -> Tensor:
    """A uint8 view of a 1-D tensor, which may be empty."""
    return flat.view(torch.uint8) if flat.numel() else flat.new_empty(0, dtype=torch.uint8)


def as_movable(tensor: Tensor) -> Tensor:
    """A view of ``tensor`` in a dtype that `index_copy_` takes."""
    return tensor.view(_SAME_SIZE[tensor.dtype]) if tensor.dtype in _SAME_SIZE else tensor
