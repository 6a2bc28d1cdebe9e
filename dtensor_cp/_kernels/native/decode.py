"""A few queries against many keys, which are read once and in their own dtype."""

import struct

import torch
from torch import Tensor

from dtensor_cp._kernels.native import library

_MOST_ROWS = 32  # of all heads in a group; beyond, compute sets the pace and BLAS is faster
_LONGEST_SPLIT = 2**13  # keys that are summed one block after another
_SHORTEST_SPLIT = 2**10  # that repays a thread
_SETTINGS = struct.Struct("qd")


def accepts(q: Tensor, k: Tensor, v: Tensor) -> bool:
    in_vectors = all(t.stride(3) == 1 and not t.size(3) % 8 for t in (k, v)) and k.dtype == v.dtype
    rows = q.size(1) // k.size(1) * q.size(2)
    return in_vectors and rows <= _MOST_ROWS and library.reads(q, k, v)


def _split_states(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """``(outs, lses)`` in fp32, with a first dimension for the splits of the keys."""
    threads, length = torch.get_num_threads(), k.size(2)
    for_threads = min(-(-threads // (len(k) * k.size(1))), length // _SHORTEST_SPLIT)
    splits = max(for_threads, -(-length // _LONGEST_SPLIT))
    outs = q.new_empty((splits, *q.shape[:3], v.size(3)), dtype=torch.float32)
    lses = outs.new_empty(outs.shape[:-1])
    if bias is not None:
        bias = bias.expand(-1, -1, -1, length).float().contiguous().expand(*q.shape[:3], length)
    tensors = q, k, v, bias, outs.flatten(0, 1), lses.flatten(0, 1)
    library.call("decode", _SETTINGS.pack(threads, scale), *tensors)
    return outs, lses


split_states = library.operator(
    "split_states(Tensor q, Tensor k, Tensor v, Tensor? bias, float scale) -> (Tensor, Tensor)",
    _split_states,
)
