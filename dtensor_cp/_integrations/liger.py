"""Runs Liger's kernels on each rank's own tokens.

Its modules, its functions and its patches to Transformers all end in a custom function. Each
backend has a class of its own for a kernel, with the same leading arguments and a similar name.
"""

import re
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from dtensor_cp._integrations.fused import FusedCall
from dtensor_cp._ops.custom_functions import route_functions
from dtensor_cp._ops.tokens import in_range
from dtensor_cp._style.integration import Integration
from dtensor_cp._tensor.sharded import replicate


class Liger(Integration):
    model_class = ()

    @staticmethod
    def prepare(module: nn.Module) -> None:
        route_functions("liger_kernel", _route)


def _route(function: type, args: Any, kwargs: Any) -> Any:
    """A kernel that we do not know is gathered: Liger would take our tensors for torch's."""
    return _KERNELS.get(_kernel_name(function), FusedCall.gathered)(
        FusedCall(function, args, kwargs)
    )


@lru_cache(maxsize=256)
def _kernel_name(function: type) -> str:
    name = re.sub(r"^_?Liger|(CuTeDSL|CuteDSL|CuTile)?Function$", "", function.__name__)
    # A chunked loss may have a kernel's name, and other arguments.
    return f"Chunked{name}" if ".chunked_loss." in function.__module__ else name


def _by_rows(call: FusedCall, rows: tuple[int, ...] = (0,), width: int = 1) -> Any:
    """The arguments ``rows`` lead alike. The kernel works along the first's last ``width`` dims."""
    dim = call.token_dim(*rows)
    if dim is None or dim >= call[rows[0]].ndim - width:
        return call.gathered()
    return call.on_tokens(dict.fromkeys(rows, dim))


def _rotated(call: FusedCall, dim: int, angles: dict[int, int]) -> Any:
    """The queries and keys come first, and have their tokens along ``dim``."""
    return call.on_tokens({0: dim, 1: dim, **angles}, out_dims=dim)


def _rope(call: FusedCall) -> Any:
    """``[batch, heads, tokens, width]``. The angles may have a dimension for the heads."""
    cos = call[2]
    dim = 1 if cos.ndim == 4 and cos.size(2) == 1 != cos.size(1) else cos.ndim - 2
    return _rotated(call, 2, {2: dim, 3: dim})


def _multimodal_rope(call: FusedCall) -> Any:
    return _rotated(call, 2, {2: 2, 3: 2})


def _strided_rope(call: FusedCall) -> Any:
    return _rotated(call, call["seq_dim"], {2: 0, 3: 0})


def _complex_rope(call: FusedCall) -> Any:
    angles = call[2]
    return _rotated(call, 1, {2: angles.ndim - 2}) if angles.is_complex() else call.gathered()


def _cross_entropy(call: FusedCall, class_weights: str) -> Any:
    """Gives the loss, its z-loss, the accuracy and the predictions, or None for those not asked.

    A rank's own mean would have the wrong divisor, so each sums its terms.
    """
    rows, reduction = {0: 0, "target": 0}, call["reduction"]
    if not call.fits(rows):
        return call.gathered()
    target = call["target"] = replicate(call["target"])
    is_counted = target != call["ignore_index"]
    if "loss_dtype" in call:  # without the head, Liger asserts this of a rank's labels alone
        in_range(target[is_counted], call[0].size(1), 0)
    if reduction == "none":
        return call.on_tokens(rows)

    count = total = is_counted.sum()
    if reduction == "mean" and (weights := call[class_weights]) is not None:
        total = weights[target.where(is_counted, 0)].where(is_counted, 0).sum()
        if call["lse_square_scale"] and count:  # the z-loss is not weighted
            call["lse_square_scale"] *= float(total / count)
    dtype = None
    if "loss_dtype" in call and call["loss_dtype"] is None and call[0].dtype == torch.float16:
        call["loss_dtype"], dtype = torch.float32, torch.float16  # the sum would overflow
    call["reduction"] = "sum"
    sums = partial(_as_sums, call.position("target"), call["ignore_index"])
    loss, z_loss, correct, predicted = call.on_tokens(rows, sums, reduce=("sum",) * 3 + (None,))

    def reduced(value: Tensor | None) -> Tensor | None:
        if value is None:
            return None
        mean = value / total.where(count > 0, 1) if reduction == "mean" else value
        return mean.to(dtype or value.dtype)

    return reduced(loss), reduced(z_loss), None if correct is None else correct / count, predicted


def _as_sums(target: int, ignore_index: int, results: Any, *args: Any) -> Any:
    """The accuracy is a mean whatever the reduction, and NaN on a rank that has no label."""
    loss, z_loss, accuracy, predicted = results
    if accuracy is not None:
        accuracy = (accuracy.nan_to_num() * (args[target] != ignore_index).sum()).round()
    return loss, z_loss, accuracy, predicted


def _divergence(call: FusedCall, rows: tuple[int, ...]) -> Any:
    """A mean over the rows with a label, to which a rank's own mean adds by its share of them."""
    labels, reduction = call.get("shift_labels"), call.get("reduction", "mean")
    dims = dict.fromkeys(rows if labels is None else [*rows, "shift_labels"], 0)
    if reduction in ("none", "sum") or not call.fits(dims):
        return call.on_tokens(dims, reduce="sum" if reduction == "sum" else None)
    length, dtypes = len(call[0]), []

    def share(mean: Tensor, *args: Any) -> Tensor:
        dtypes.append(mean.dtype)
        if labels is None:
            return mean.float() * (len(args[0]) / length)
        return mean.float() * (args[call.position("shift_labels")] != ignored).sum() / count

    if labels is not None:
        ignored = call["ignore_index"]
        count = replicate((labels != ignored).sum()).clamp(min=1)
    return call.on_tokens(dims, share, reduce="sum").to(dtypes[0])


_KERNELS: dict[str, Callable[[FusedCall], Any]] = {
    **dict.fromkeys(["RMSNorm", "LayerNorm", "PolyNorm", "DyT", "Softmax"], _by_rows),
    **dict.fromkeys(["ReLUSquared", "FusedGateUpSiLUMul", "MLP"], _by_rows),
    **dict.fromkeys(
        ["SiLUMul", "SwiGLU", "GELUMul", "GeGLU", "FusedAddRMSNorm"], partial(_by_rows, rows=(0, 1))
    ),
    "Embedding": partial(_by_rows, rows=(1,), width=0),
    "FusedMoE": partial(_by_rows, rows=(0, 3, 4)),
    "MHCCoeffs": partial(_by_rows, width=2),
    "MHCPre": partial(_by_rows, rows=(0, 1), width=2),
    "MHCPostRes": partial(_by_rows, rows=(0, 1, 2, 3), width=2),
    "Rope": _rope,
    "Qwen2VLMRope": _multimodal_rope,
    "StridedRope": _strided_rope,
    "Llama4Rope": _complex_rope,
    "CrossEntropy": partial(_cross_entropy, class_weights="weight"),
    "FusedLinearCrossEntropy": partial(_cross_entropy, class_weights="ce_weight"),
    "FusedCETVD": partial(_by_rows, rows=(0, 1, 2)),
    **dict.fromkeys(["JSD", "KLDiv", "KLDivLoss", "TVDLoss"], partial(_divergence, rows=(0, 1))),
    **dict.fromkeys(["FusedLinearJSD", "FusedLinearKLDiv"], partial(_divergence, rows=(0, 2))),
}
