"""The backends, fastest first. The first that does not decline a call runs it."""

import logging
import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from dtensor_cp._core.states import empty_state
from dtensor_cp._kernels.cudnn import Cudnn
from dtensor_cp._kernels.flash import Flash
from dtensor_cp._kernels.flex import Flex
from dtensor_cp._kernels.interface import Backend, Pairs, Scores
from dtensor_cp._kernels.merging import merge_stacks
from dtensor_cp._kernels.native.backend import Native
from dtensor_cp._kernels.request import Request
from dtensor_cp._kernels.tiled.backend import Tiled
from dtensor_cp._kernels.triton.backend import Triton

BACKENDS: tuple[Backend, ...] = (Native(), Cudnn(), Flash(), Flex(), Triton(), Tiled())
_log = logging.getLogger("dtensor_cp")


class Verdict(NamedTuple):
    backend: Backend
    declined: dict[str, str]  # by each backend before it, with its reason

    def __str__(self) -> str:
        reasons = "".join(f" Not {name}: {reason}." for name, reason in self.declined.items())
        return f"{self.backend.name}.{reasons}"


def choose_backend(request: Request, pairs: Pairs) -> Verdict:
    return _first(lambda backend: backend.declines(request, pairs))


def decoded_state(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scores: Scores
) -> tuple[Tensor, Tensor]:
    """The state of a few queries over many keys, in fp32 or wider.

    ``mask`` is 4-D, and bool or additive. A key that a batch row never sees may hold anything, as
    the unused slots of a buffer do.
    """
    if not (k.size(2) and math.prod(q.shape[:-1]) and v.size(3)):
        return empty_state(q, v.size(3))
    scale = max(q.size(3), 1) ** -0.5 if scores.scale is None else scores.scale
    verdict = _first(lambda backend: backend.declines_decoding(q, k, v, scores))
    _log.debug("Decoding runs on %s", verdict)
    outs, lses = verdict.backend.decode(q, k, v, mask, scale, scores.softcap)
    return (outs[0], lses[0]) if len(outs) == 1 else merge_stacks([outs], [lses])


def _first(declines: Callable[[Backend], str | None]) -> Verdict:
    declined: dict[str, str] = {}
    for backend in BACKENDS:
        if (reason := declines(backend)) is None:
            return Verdict(backend, declined)
        declined[backend.name] = reason
    raise LookupError(f"Every backend declines the call: {declined}")
