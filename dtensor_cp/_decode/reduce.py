"""Merging attention states across ranks."""

import math

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from dtensor_cp._collectives import Ranks
from dtensor_cp._compat import symmetric
from dtensor_cp._decode.merge import check_state, refuse_grad
from dtensor_cp._decode.nodes import peers_of
from dtensor_cp._decode.schedule import Collective, Move, Packing, collectives
from dtensor_cp._failures import doing
from dtensor_cp._kernels.merging import merge_stacks
from dtensor_cp._kernels.triton import launching
from dtensor_cp._tensor.context import ranks_of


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

    A small state takes one collective. A large one is scattered, merged and gathered. As for any
    collective, all ranks must pass the same shapes and dtypes. It has no backward pass.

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
    merged_out, merged_lse = reduced(out, lse, mesh_ranks(mesh, out), base, symmetric_memory)
    return out.copy_(merged_out), lse.copy_(merged_lse)


def mesh_ranks(mesh: DeviceMesh, tensor: Tensor) -> Ranks:
    if tensor.device.type != mesh.device_type:
        raise ValueError(
            f"The tensors lie on the device {tensor.device}, but the mesh is for "
            f"{mesh.device_type}. Move them there."
        )
    return ranks_of(mesh)


def reduced(
    out: Tensor, lse: Tensor, ranks: Ranks, base: float = math.e, symmetric_memory: bool = False
) -> tuple[Tensor, Tensor]:
    """The merged state, in new tensors. The output may come back in a wider dtype."""
    shape = out.shape
    state = Packing(lse.numel(), out.size(-1), out.dtype, lse.dtype)
    out, lse = out.reshape(state.rows, state.head_dim), lse.reshape(state.rows)
    peers = peers_of(ranks, out.device)
    steps = collectives(state, *map(len, peers))
    if not steps:
        out, lse = merge_stacks([out[None]], [lse[None]], base)
    elif symmetric_memory:
        out, lse = _merged_from_peers(out, lse, state, ranks, base)
    else:
        for step in steps:
            outs, lses = _swapped(out, lse, step, peers[step.level], ranks)
            if step.move is Move.GATHER:
                out, lse = outs.flatten(0, 1), lses.flatten()
            else:
                out, lse = merge_stacks([outs], [lses], base)
    return out[: state.rows].view(shape), lse[: state.rows].view(shape[:-1])


def _swapped(
    out: Tensor, lse: Tensor, step: Collective, peers: list[int], ranks: Ranks
) -> tuple[Tensor, Tensor]:
    """Sends each peer its block, and returns the stack of states that they sent."""
    block = step.block
    if step.move is Move.SCATTER:
        if padding := step.peers * block.rows - len(lse):
            out, lse = F.pad(out, (0, 0, 0, padding)), F.pad(lse, (0, padding))
        out, lse = (t.unflatten(0, (step.peers, block.rows)) for t in (out, lse))
    else:  # an earlier gather may have brought padding back
        out, lse = out[: block.rows], lse[: block.rows]
    sent = out.new_empty((step.peers, block.nbytes), dtype=torch.uint8)
    for slot, part in zip(_unpacked(sent, block), (out, lse), strict=True):
        slot.copy_(part)
    sizes = [0] * ranks.size
    for peer in peers:
        sizes[peer] = block.nbytes
    received = torch.empty_like(sent)
    with doing("merging states for decoding"):
        dist.all_to_all_single(received.view(-1), sent.view(-1), sizes, sizes, ranks.group)
    return _unpacked(received, block)


def _unpacked(blocks: Tensor, block: Packing) -> tuple[Tensor, Tensor]:
    """Views of ``[count, bytes]`` as ``[count, rows, head_dim]`` and ``[count, rows]``."""
    first = block.out_start // block.out_dtype.itemsize
    outs = blocks.view(block.out_dtype).narrow(1, first, block.rows * block.head_dim)
    lses = blocks.view(block.lse_dtype).narrow(1, 0, block.rows)
    return outs.unflatten(1, (block.rows, block.head_dim)), lses


def _merged_from_peers(
    out: Tensor, lse: Tensor, state: Packing, ranks: Ranks, base: float
) -> tuple[Tensor, Tensor]:
    if not launching.runs_on(out):
        raise ValueError(
            "symmetric_memory=True needs Triton, and tensors on a GPU of compute capability 8.0 or "
            f"more, but they lie on {out.device}. Leave it out."
        )
    workspace = symmetric.workspace(ranks.group, state.nbytes)
    buffers = (workspace.get_buffer(r, (1, state.nbytes), torch.uint8) for r in range(ranks.size))
    outs, lses = zip(*(_unpacked(buffer, state) for buffer in buffers), strict=True)
    workspace.barrier()  # torch's own ops share the workspace, and a peer may still be in one
    outs[ranks.rank].copy_(out)
    lses[ranks.rank].copy_(lse)
    workspace.barrier()
    merged = merge_stacks(outs, lses, base)
    workspace.barrier()  # nobody writes again before all have read
    return merged
