"""Merging attention states on one device."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from dtensor_cp._kernels.merging import merge_stacks, needs_grad

OUT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_LSE_DTYPES = (torch.float32, torch.float64)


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
    for number, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        check_state(out, lse, base)
        if _described(out, lse) != _described(outs[0], lses[0]):
            raise ValueError(
                "All states must have the same shapes, dtypes and device, but state 0 is "
                f"{_described(outs[0], lses[0])}, and state {number} is {_described(out, lse)}."
            )
    return merge_stacks([out[None] for out in outs], [lse[None] for lse in lses], base)


def check_state(out: Tensor, lse: Tensor, base: float) -> None:
    check_plain(out=out, lse=lse)
    if not 1 < base < math.inf:
        raise ValueError(f"base must be a finite number above 1, such as 2, but is {base}.")
    if not out.ndim or out.shape[:-1] != lse.shape:
        raise ValueError(
            "lse must have the shape of out without its last dimension, but out is "
            f"{tuple(out.shape)} and lse is {tuple(lse.shape)}."
        )
    if out.dtype not in OUT_DTYPES or lse.dtype not in _LSE_DTYPES:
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


def _described(out: Tensor, lse: Tensor) -> str:
    return f"{tuple(out.shape)} in {out.dtype} with a {lse.dtype} lse on {out.device}"
