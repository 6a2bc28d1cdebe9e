"""The backends, fastest first. The first that does not decline a call runs it."""

import logging
import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.backends import cuda as settings
from torch.nn.attention import current_flash_attention_impl

from dtensor_cp import _compat
from dtensor_cp._core.states import empty_state
from dtensor_cp._kernels.interface import Backend, Pairs, Scores, State
from dtensor_cp._kernels.merging import merge_stacks
from dtensor_cp._kernels.native import operators
from dtensor_cp._kernels.request import HOPPER, Hardware, Request, switched_on_for_dropout
from dtensor_cp._kernels.triton import launching

_CLASSES = (
    "native.backend:Native",
    "cudnn:Cudnn",
    "flash:Flash",
    "flex:Flex",
    "triton.decode:Triton",
    "tiled.backend:TiledBackend",  # it declines nothing
)
BACKENDS: Sequence[Backend] = tuple(resolve_name(f"{__package__}.{name}")() for name in _CLASSES)
_log = logging.getLogger("dtensor_cp")


class Verdict(NamedTuple):
    backend: Backend
    declined: dict[str, str]  # by each backend before it, with its reason

    def __str__(self) -> str:
        reasons = "".join(f" Not {name}: {reason}." for name, reason in self.declined.items())
        return f"{self.backend.name}.{reasons}"


def choose_backend(request: Request, pairs: Pairs) -> Verdict:
    return _first(lambda backend: backend.declines(request, pairs))


def decoded_state(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scores: Scores) -> State:
    """The state of a few queries over many keys, in fp32 or wider.

    ``mask`` is 4-D, and bool or additive. A key that a batch row never sees may hold anything, as
    the unused slots of a buffer do.
    """
    if not (k.size(2) and math.prod(q.shape[:-1]) and v.size(3)):
        return empty_state(q, v.size(3))
    verdict = _first(lambda backend: backend.declines_decoding(q, k, v, scores))
    _log.debug("Decoding runs on %s", verdict)
    outs, lses = verdict.backend.decode(q, k, v, mask, scores)
    return (outs[0], lses[0]) if len(outs) == 1 else merge_stacks([outs], [lses])


def _first(declines: Callable[[Backend], str | None]) -> Verdict:
    declined: dict[str, str] = {}
    for backend in BACKENDS:
        if (reason := declines(backend)) is None:
            return Verdict(backend, declined)
        declined[backend.name] = reason
    raise LookupError(f"Every backend declines the call: {declined}")


def hardware_for(q: Tensor, k: Tensor, v: Tensor, dropout_p: float) -> Hardware:
    """Which kernels can run on these tensors, under torch's present settings."""
    if not launching.runs_on(q) or not type(q) is type(k) is type(v):
        return Hardware(native=operators.reads(q, k, v))
    if _compat.simulated_device(q):
        return HOPPER
    with switched_on_for_dropout(dropout_p):
        switches = settings.flash_sdp_enabled(), settings.cudnn_sdp_enabled()
        switches += torch.are_deterministic_algorithms_enabled(), current_flash_attention_impl()  # type: ignore[assignment]
        return _gpu(q.device, q.dtype, max(q.size(3), v.size(3)), dropout_p, switches)


@lru_cache(maxsize=64)
@_compat.outside_modes
def _gpu(
    device: torch.device,
    dtype: torch.dtype,
    head_dim: int,
    dropout_p: float,
    switches: tuple[Any, ...],
) -> Hardware:
    """Asks torch which of its kernels work on this GPU, in backward too."""
    size = head_dim + -head_dim % 8
    with torch.enable_grad():
        probe = torch.empty(size, dtype=dtype, device=device).expand(1, 1, 1024, size)
        probe.requires_grad_()
        call = settings.SDPAParams(probe, probe, probe, None, dropout_p, True, False)
        flash, cudnn = settings.can_use_flash_attention, settings.can_use_cudnn_attention
        capability = torch.cuda.get_device_capability(device)
        return Hardware(False, True, capability, flash(call), cudnn(call), switches[-1])
