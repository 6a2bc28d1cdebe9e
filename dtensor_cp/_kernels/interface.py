"""What every kernel takes and gives. Tensors are ``[batch, heads, seq, head_dim]``, never empty."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dtensor_cp._runs import Run


@dataclass(frozen=True)
class Scoring:
    """How a tile's scores are formed: scaled, modified, masked, shifted, in that order."""

    scale: float
    causal: bool = False  # the tile is square then, and has no bias
    bias: Tensor | None = None  # 4-D, bool or additive
    shift: Tensor | None = None
    modify: Callable[[Tensor, Run, Run], Tensor] | None = None  # scores, their rows and keys
    dropout_p: float = 0.0
    seed: int = 0
    learned_bias: bool = False
    learned: Sequence[Tensor] = ()  # the leaves that `modify` reads and that need gradients

    @property
    def fusable(self) -> bool:
        return self.shift is None and self.modify is None and not self.learned_bias


class State(NamedTuple):
    """A row with no visible key has zeros and an lse of -inf."""

    out: Tensor
    lse: Tensor  # natural logarithm, [batch, heads, rows], fp32 or wider
    saved: Any = None  # small; handed back to `Kernel.backward`


class Upstream(NamedTuple):
    """The merged state of a tile's rows, over all keys, and its gradient."""

    out: Tensor
    lse: Tensor  # finite: 0 stands for an empty row
    grad_out: Tensor
    grad_lse: Tensor | None = None  # only the chunked kernel takes one


class Gradients(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None = None
    learned: Sequence[Tensor] = ()


class Kernel(ABC):
    def accepts(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> bool:
        return True

    @abstractmethod
    def forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> State: ...

    @abstractmethod
    def backward(
        self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, upstream: Upstream, saved: Any
    ) -> Gradients:
        """This tile's part of the gradients."""


def additive(bias: Tensor, dtype: torch.dtype) -> Tensor:
    if bias.dtype != torch.bool:
        return bias.to(dtype)
    return torch.zeros_like(bias, dtype=dtype).masked_fill_(~bias, -math.inf)


def with_empty_rows(out: Tensor, lse: Tensor, bias: Tensor | None, saved: Any = None) -> State:
    """Fused kernels report 0, +inf or -inf for an empty row, and 0 is also a real lse."""
    if bias is None:
        return State(out, lse, saved)
    empty = bias.amax(-1) == -math.inf
    return State(out.masked_fill(empty[..., None], 0), lse.masked_fill(empty, -math.inf), saved)


def widened(tensor: Tensor, head_size: int) -> Tensor:
    """Zero-padded to ``head_size``, which changes no score, and with a last stride of 1."""
    if tensor.size(-1) != head_size:
        tensor = F.pad(tensor, (0, head_size - tensor.size(-1)))
    return tensor if tensor.stride(-1) == 1 else tensor.clone(memory_format=torch.contiguous_format)


def trimmed(grads: Sequence[Tensor], q: Tensor, v: Tensor) -> Gradients:
    """Undoes `widened` on the gradients of q, k and v."""
    dq, dk, dv = grads[:3]
    return Gradients(dq[..., : q.size(-1)], dk[..., : q.size(-1)], dv[..., : v.size(-1)])
