"""Where Triton kernels can run, and the one function that launches them."""

from contextlib import nullcontext
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._core.trees import tensors_in


def runs_on(tensor: Tensor) -> bool:
    if type(tensor) is not Tensor:
        return _compat.simulated_device(tensor) == "cuda"
    return tensor.is_cuda and _supports(tensor.device)


@cache
def _supports(device: torch.device) -> bool:
    return find_spec("triton") is not None and torch.cuda.get_device_capability(device) >= (8, 0)


@cache
def processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def power_of_two(size: int) -> int:
    """The least power of two that is not below ``size``."""
    return 1 << max(size - 1, 0).bit_length()


def launch(name: str, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """Runs a kernel, named as in ``"glue.copy"``, on the device of its first argument."""
    first = args[0]
    if not first.is_cuda and any(map(_compat.simulated_device, tensors_in(args))):
        return
    is_elsewhere = first.is_cuda and first.get_device() != torch.cuda.current_device()
    with torch.cuda.device(first.device) if is_elsewhere else nullcontext():
        kernel(name)[grid](*args, enable_fp_fusion=True, **constants)


@cache
def kernel(name: str) -> Any:
    module, function = name.split(".")
    return getattr(import_module(f"{__package__}.{module}_kernels"), function)
