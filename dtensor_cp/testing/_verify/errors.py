"""How far two runs' tensors are apart, and how far rounding may take them."""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

# Many models compute a norm, a softmax or the loss in fp32 whatever their dtype.
_TOLERANCES = {torch.float64: 1e-6, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
# A gradient that is zero in theory, as a key's bias has, is all rounding. So none counts as smaller
# than this share of the largest.
_GRADIENT_FLOOR = 1e-2
_MASKED = 1e4  # values from this size up that are the same in both runs stand in for infinity


def default_tolerance(tensors: Iterable[Tensor], device: str) -> float:
    """That of the coarsest arithmetic in use."""
    dtypes = {tensor.dtype.to_real() for tensor in tensors}
    if torch.is_autocast_enabled(device):
        dtypes.add(torch.get_autocast_dtype(device))
    if device == "cuda" and torch.float32 in dtypes and _uses_tf32():
        dtypes.add(torch.float16)  # which has as many digits
    known = (_TOLERANCES[dtype] for dtype in dtypes if dtype in _TOLERANCES)
    return max(known, default=_TOLERANCES[torch.float32])


def _uses_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def _largest(tensor: Tensor) -> float:
    """Of its finite values."""
    if not tensor.numel():
        return 0.0
    return float(tensor.abs().nan_to_num(0, 0).max())


def gradient_floor(gradients: Iterable[Tensor]) -> float:
    return _GRADIENT_FLOOR * max(map(_largest, gradients), default=0)


def error_of(actual: Tensor | None, expected: Tensor | None, floor: float = 0) -> float:
    """The largest difference over the largest value. Integers and infinities must be equal."""
    if actual is None or expected is None:
        return 0.0 if actual is expected else math.inf
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return math.inf
    actual, expected = _widened(actual), _widened(expected)
    differs = (actual != expected) & ~(actual.isnan() & expected.isnan())
    if not differs.any():
        return 0.0
    if not (expected.is_floating_point() or expected.is_complex()):
        return math.inf
    scale = max(_largest(expected[differs | (expected.abs() < _MASKED)]), floor)
    if not scale:
        return math.inf
    error = float((actual[differs] - expected[differs]).abs().max()) / scale
    return math.inf if math.isnan(error) else error


def errors_of(
    actual: Mapping[str, Tensor], expected: Mapping[str, Tensor], floor: float = 0
) -> dict[str, float]:
    names = {**expected, **actual}
    return {name: error_of(actual.get(name), expected.get(name), floor) for name in names}


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor
