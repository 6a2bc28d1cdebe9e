"""Checks of the arguments of the decoding functions and of the cache."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from dtensor_cp._core.collectives import Ranks
from dtensor_cp._kernels.merging import needs_grad
from dtensor_cp._tensor.context import ranks_of

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_LSE_DTYPES = (torch.float32, torch.float64)


def check_keys(k: Tensor, v: Tensor) -> None:
    if not k.ndim == v.ndim == 4 or k.shape[:3] != v.shape[:3]:
        raise ValueError(
            "k and v must be [batch, kv_heads, keys, head_dim], and agree in all but head_dim, but "
            f"their shapes are {tuple(k.shape)} and {tuple(v.shape)}."
        )
    _check_alike("k and v", k, v)


def check_attention(q: Tensor, k: Tensor, v: Tensor) -> None:
    check_keys(k, v)
    if q.ndim != 4 or (q.size(0), q.size(3)) != (k.size(0), k.size(3)):
        raise ValueError(
            f"q must be [batch, heads, queries, head_dim], with the keys' batch of {k.size(0)} and "
            f"head_dim of {k.size(3)}, but its shape is {tuple(q.shape)}."
        )
    if not k.size(1) or q.size(1) % k.size(1):
        raise ValueError(
            f"The number of KV heads must divide that of query heads, but they are {k.size(1)} "
            f"and {q.size(1)}."
        )
    _check_alike("q and k", q, k)


def _check_alike(names: str, first: Tensor, second: Tensor) -> None:
    if first.dtype != second.dtype or first.dtype not in _DTYPES:
        raise ValueError(
            f"{names} must share the dtype fp16, bf16, fp32 or fp64, but are {first.dtype} and "
            f"{second.dtype}. Cast them."
        )
    if first.device != second.device:
        raise ValueError(
            f"{names} lie on the devices {first.device} and {second.device}. Move them to one."
        )


def check_window(window: Any) -> None:
    if window is not None and not (type(window) is int and window > 0):
        raise ValueError(f"window must be a whole number from 1 up, or None, but is {window!r}.")


def check_options(
    q: Tensor, window: int | None, softcap: float | None, sinks: Tensor | None
) -> None:
    check_window(window)
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap must be a positive number, or None, but is {softcap}.")
    if sinks is not None and (sinks.shape, sinks.device) != ((q.size(1),), q.device):
        raise ValueError(
            f"sinks must hold one score for each of the {q.size(1)} query heads, on {q.device}, "
            f"but has shape {tuple(sinks.shape)} on {sinks.device}."
        )


def integers(name: str, values: Any, *shapes: tuple[int, ...]) -> Tensor | None:
    """``values`` as an int64 tensor of one of these shapes: where it lies, or on the host."""
    if values is None:
        return None
    tensor = values if isinstance(values, Tensor) else torch.as_tensor(values, device="cpu")
    is_integral = (
        not (tensor.is_floating_point() or tensor.dtype == torch.bool) or not tensor.numel()
    )
    if not is_integral or tensor.shape not in shapes:
        raise ValueError(
            f"{name} must hold integers in the shape {' or '.join(map(str, shapes))}, but holds "
            f"{tensor.dtype} in {tuple(tensor.shape)}."
        )
    return tensor.long()


def check_state(out: Tensor, lse: Tensor, base: float) -> None:
    check_plain(out=out, lse=lse)
    if not 1 < base < math.inf:
        raise ValueError(f"base must be a finite number above 1, such as 2, but is {base}.")
    if not out.ndim or out.shape[:-1] != lse.shape:
        raise ValueError(
            "lse must have the shape of out without its last dimension, but out is "
            f"{tuple(out.shape)} and lse is {tuple(lse.shape)}."
        )
    if out.dtype not in _DTYPES or lse.dtype not in _LSE_DTYPES:
        raise ValueError(
            "out must have the dtype fp16, bf16, fp32 or fp64, and lse fp32 or fp64, but they are "
            f"{out.dtype} and {lse.dtype}. Cast them."
        )
    if out.device != lse.device:
        raise ValueError(
            f"out and lse lie on the devices {out.device} and {lse.device}. Move them to one."
        )


def check_plain(**tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor) or isinstance(tensor, DTensor):
            raise TypeError(
                f"{name} must be a plain tensor, not a {type(tensor).__name__}. For a DTensor, "
                "pass its `.to_local()` or `.full_tensor()`."
            )


def refuse_grad(what: str, *tensors: Tensor | None) -> None:
    if needs_grad(*tensors):
        raise RuntimeError(
            f"{what} has no backward pass, but an input requires grad. Call it under "
            "torch.no_grad(). For gradients, use `attention` or `merge_states`."
        )


def mesh_ranks(mesh: DeviceMesh, tensor: Tensor) -> Ranks:
    """The ranks of a mesh, which must be for the device of ``tensor``."""
    if tensor.device.type != mesh.device_type:
        raise ValueError(
            f"The tensors lie on the device {tensor.device}, but the mesh is for "
            f"{mesh.device_type}. Move them there."
        )
    return ranks_of(mesh)
