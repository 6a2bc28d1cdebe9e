"""Merging attention states, on one device and across ranks."""

import math
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from dtensor_cp._compat import symmetric
from dtensor_cp._core.collectives import Ranks
from dtensor_cp._core.failures import collective
from dtensor_cp._core.nodes import ranks_per_node
from dtensor_cp._decode.agreement import Agreement, number
from dtensor_cp._decode.checks import check_state, mesh_ranks, refuse_grad
from dtensor_cp._decode.schedule import Collective, Move, Packing, collectives
from dtensor_cp._kernels.merging import merge_stacks
from dtensor_cp._kernels.triton import launching

Parts = tuple[Tensor, Tensor, Tensor]  # out, lse and fingerprints


def merge_states(
    outs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor, *, base: float = math.e
) -> tuple[Tensor, Tensor]:
    """The state of attention over all keys, from the states over disjoint sets of them.

    A state whose lse is -inf is empty, and is ignored whatever its ``out`` holds. Any other NaN
    shows in the result. The merge is differentiable, and runs in fp32 or wider.

    Args:
        outs: The outputs, each ``[..., head_dim]``, in fp16, bf16, fp32 or fp64. A tensor stands
            for the list of its rows.
        lses: The log of each output row's sum of exponentiated scores, each ``[...]``, in fp32 or
            fp64.
        base: That of the logarithms, the result's too. FlashInfer's is 2.

    Returns:
        ``(out, lse)``, in the dtypes that came in. Empty states alone give zeros and -inf.

    Example:
        >>> outs = [torch.tensor([1.0, 0.0]), torch.tensor([0.0, 1.0])]
        >>> merge_states(outs, [torch.tensor(3.0), torch.tensor(3.0)], base=2)
        (tensor([0.5000, 0.5000]), tensor(4.))
    """
    outs, lses = list(outs), list(lses)
    if not outs or len(outs) != len(lses):
        raise ValueError(
            "merge_states needs at least one state, and one lse for each out, but got "
            f"{len(outs)} outs and {len(lses)} lses."
        )
    for i, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        check_state(out, lse, base)
        if _described(out, lse) != _described(outs[0], lses[0]):
            raise ValueError(
                "All states must have the same shapes, dtypes and device, but state 0 is "
                f"{_described(outs[0], lses[0])}, and state {i} is {_described(out, lse)}."
            )
    return merge_stacks([out[None] for out in outs], [lse[None] for lse in lses], base)


def _described(out: Tensor, lse: Tensor) -> str:
    return f"{tuple(out.shape)} in {out.dtype} with a {lse.dtype} lse on {out.device}"


@torch.compiler.disable
def all_reduce_state(
    out: Tensor,
    lse: Tensor,
    mesh: DeviceMesh,
    *,
    base: float = math.e,
    symmetric_memory: bool = False,
) -> tuple[Tensor, Tensor]:
    """`merge_states` over the ranks of a 1-D mesh, in place. Every rank ends with the same bits.

    A small state takes one collective. A large one is scattered, merged and gathered. If the ranks
    differ in a shape, a dtype or ``base``, all raise; on a GPU the result is NaN, and a later call
    raises. It has no backward pass.

    Args:
        out: This rank's output, ``[..., head_dim]``, in fp16, bf16, fp32 or fp64.
        lse: Its log-sum-exp, ``[...]``, in fp32 or fp64. -inf marks a row that saw no key.
        mesh: The ranks, whose sets of keys are disjoint.
        base: That of the logarithm. FlashInfer's is 2.
        symmetric_memory: Merge straight from the peers' memory, with no collective. It needs
            Triton and the GPUs of one node, and has not yet run on them.

    Returns:
        ``(out, lse)``, the tensors that were passed.

    Example::

        out, lse = attention(q, local_k, local_v, return_lse=True)
        all_reduce_state(out, lse, mesh)  # now over the keys of all ranks
    """
    check_state(out, lse, base)
    refuse_grad("all_reduce_state", out, lse)
    settings: dict[str, object] = {
        "the shape of out": tuple(out.shape),
        "the dtype of out": out.dtype,
        "the dtype of lse": lse.dtype,
        "base": number(base),
    }
    ranks = mesh_ranks(mesh, out)
    merged_out, merged_lse = reduced(out, lse, ranks, Agreement(settings), base, symmetric_memory)
    return out.copy_(merged_out), lse.copy_(merged_lse)


def reduced(
    out: Tensor,
    lse: Tensor,
    ranks: Ranks,
    agreement: Agreement,
    base: float = math.e,
    symmetric_memory: bool = False,
) -> tuple[Tensor, Tensor]:
    """The merged state, in new tensors. The output may come back in a wider dtype."""
    shape = out.shape
    state = Packing(lse.numel(), out.size(-1), out.dtype, lse.dtype, agreement.words)
    out, lse = out.reshape(state.rows, state.head_dim), lse.reshape(state.rows)
    peers = _peers(ranks, out.device)
    steps = collectives(state, *map(len, peers))
    if not steps:
        out, lse = merge_stacks([out[None]], [lse[None]], base)
        return out.view(shape), lse.view(shape[:-1])
    prints = agreement.start(state.rows, ranks, out.device)
    if symmetric_memory:
        out, lse = _merged_from_peers((out, lse, prints), state, ranks, agreement, base)
    else:
        for step in steps:
            stacks = _swapped(
                (out, lse, prints), step, peers[step.level], ranks, agreement.settings
            )
            if step.move is Move.GATHER:
                out, lse, prints = (stack.flatten(0, 1) for stack in stacks)
                lse, prints = lse.contiguous(), prints.contiguous()
                agreement.compared(prints[None], lse)  # for what the other ranks have found
            else:
                prints = agreement.compared(stacks[2], stacks[1][0])
                out, lse = merge_stacks([stacks[0]], [stacks[1]], base)
    agreement.finish(ranks)
    return out[: state.rows].view(shape), lse[: state.rows].view(shape[:-1])


def _peers(ranks: Ranks, device: torch.device) -> tuple[range, range]:
    """The ranks on this one's node, and those that have its place on each node."""
    # Reducing inside the nodes first takes two nodes of two ranks.
    size = ranks_per_node(ranks, device) if ranks.size >= 4 else ranks.size
    place = ranks.rank % size
    return range(ranks.rank - place, ranks.rank - place + size), range(place, ranks.size, size)


def _swapped(
    parts: Parts, step: Collective, peers: range, ranks: Ranks, settings: Mapping[str, object]
) -> Parts:
    """Sends each peer its block, and returns the stacks that they sent."""
    block = step.block
    sent = parts[0].new_empty((step.peers, block.nbytes), dtype=torch.uint8)
    for slot, part in zip(_unpacked(sent, block), parts, strict=True):
        if step.move is not Move.SCATTER:
            slot.copy_(part[: block.rows])  # an earlier gather may have brought padding back
            continue
        padding = (0, 0) * (part.ndim - 1) + (0, step.peers * block.rows - len(part))
        slot.copy_((F.pad(part, padding) if padding[-1] else part).unflatten(0, slot.shape[:2]))
    sizes = [0] * ranks.size
    for peer in peers:
        sizes[peer] = block.nbytes
    received = torch.empty_like(sent)
    with collective("merging states for decoding", ranks.group, f"{block.nbytes} bytes", settings):
        dist.all_to_all_single(received.view(-1), sent.view(-1), sizes, sizes, ranks.group)
    return _unpacked(received, block)


def _unpacked(blocks: Tensor, block: Packing) -> Parts:
    """Views of ``[count, bytes]``, each of which starts with ``[count, rows]``."""

    def field(start: int, dtype: torch.dtype, *shape: int) -> Tensor:
        flat = blocks.view(dtype).narrow(1, start // dtype.itemsize, math.prod(shape))
        return flat.view(len(blocks), *shape)

    return (
        field(block.out_start, block.out_dtype, block.rows, block.head_dim),
        field(block.lse_start, block.lse_dtype, block.rows),
        field(0, torch.int32, block.rows, block.words),
    )


def _merged_from_peers(
    parts: Parts, state: Packing, ranks: Ranks, agreement: Agreement, base: float
) -> tuple[Tensor, Tensor]:
    if not launching.runs_on(parts[0]):
        raise ValueError(
            "symmetric_memory=True needs Triton, and tensors on a GPU of compute capability 8.0 or "
            f"more, but they lie on {parts[0].device}. Leave it out."
        )
    size = f"{state.nbytes} bytes"
    with collective("merging states in symmetric memory", ranks.group, size, agreement.settings):
        workspace = symmetric.workspace(ranks.group, state.nbytes)
    buffers = (workspace.get_buffer(r, (1, state.nbytes), torch.uint8) for r in range(ranks.size))
    outs, lses, prints = zip(*(_unpacked(buffer, state) for buffer in buffers), strict=True)
    workspace.barrier()  # torch's own ops share the workspace, and a peer may still be in one
    for slots, part in zip((outs, lses, prints), parts, strict=True):
        slots[ranks.rank].copy_(part)
    workspace.barrier()
    first = lses[0].clone()  # the check writes to it
    agreement.compared(torch.cat(prints), first[0])
    merged = merge_stacks(outs, [first, *lses[1:]], base)
    workspace.barrier()  # nobody writes again before all have read
    return merged
