"""What a kernel for one tile takes and gives. Its tensors are never empty."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dtensor_cp._kernels.interface import Upstream
from dtensor_cp.masks._program import Program


class Modifier(NamedTuple):
    """A ``score_mod``, on one tile."""

    program: Program
    captured: Sequence[Tensor]  # leaves
    indices: Sequence[Tensor]  # the global batch rows, heads, rows and keys


@dataclass(frozen=True)
class Scoring:
    """How a tile's scores are formed: scaled, modified, masked, shifted, in that order."""

    scale: float
    causal: bool = False  # the tile is square then, and has no bias
    bias: Tensor | None = None  # 4-D, bool or additive
    shift: Tensor | None = None
    modifier: Modifier | None = None
    dropout_p: float = 0.0
    seed: int = 0
    learned_bias: bool = False

    @property
    def learned(self) -> list[Tensor]:
        """The captured tensors that need gradients."""
        return [t for t in self.modifier.captured if t.requires_grad] if self.modifier else []

    @property
    def fusable(self) -> bool:
        return self.shift is None and self.modifier is None and not self.learned_bias


Part = tuple[Scoring, list[Tensor], list[Tensor]]  # with the views of its rows and of its keys


class TileState(NamedTuple):
    """A tile's state. A row with no visible key has zeros and an lse of -inf."""

    out: Tensor
    lse: Tensor  # natural logarithm, [batch, heads, rows], fp32 or wider
    saved: Any = None  # small; handed back to `Kernel.backward`


class TileGradients(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None = None
    learned: Sequence[Tensor] = ()


class Kernel(ABC):
    def accepts(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> bool:
        return True

    @abstractmethod
    def forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> TileState: ...

    @abstractmethod
    def backward(
        self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, upstream: Upstream, saved: Any
    ) -> TileGradients:
        """This tile's part of the gradients."""

    def parts(self, scoring: Scoring, rows: list[Tensor], keys: list[Tensor]) -> Iterator[Part]:
        """Cuts a tile into kernel calls. ``rows`` and ``keys`` are all its tensors, sums too."""
        yield scoring, rows, keys


def with_empty_rows(out: Tensor, lse: Tensor, bias: Tensor | None, saved: Any = None) -> TileState:
    """The state with its empty rows marked. Fused kernels give them an lse of 0, +inf or -inf."""
    if bias is None:
        return TileState(out, lse, saved)
    empty = bias.amax(-1) == -math.inf
    if empty.is_cpu and not empty.any():  # elsewhere, asking would stall the device
        return TileState(out, lse, saved)
    return TileState(out.masked_fill(empty[..., None], 0), lse.masked_fill(empty, -math.inf), saved)


def widened(tensor: Tensor, head_size: int) -> Tensor:
    """Zero-padded to ``head_size``, which changes no score, and with a last stride of 1."""
    if tensor.size(-1) != head_size:
        tensor = F.pad(tensor, (0, head_size - tensor.size(-1)))
    return tensor if tensor.stride(-1) == 1 else tensor.clone(memory_format=torch.contiguous_format)


def trimmed(grads: Sequence[Tensor], q: Tensor, v: Tensor) -> TileGradients:
    """Undoes `widened` on the gradients of q, k and v."""
    dq, dk, dv = grads[:3]
    if dq.size(-1) == q.size(-1) == v.size(-1):
        return TileGradients(dq, dk, dv)
    return TileGradients(dq[..., : q.size(-1)], dk[..., : q.size(-1)], dv[..., : v.size(-1)])
