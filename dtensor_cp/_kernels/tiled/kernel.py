"""What a kernel for one tile takes and gives. Its tensors are never empty."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dtensor_cp._core.states import merge_into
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
    documents: tuple[int, ...] = ()  # if given, only the diagonal squares of these sides count

    @property
    def learned(self) -> list[Tensor]:
        """The captured tensors that need gradients."""
        return [t for t in self.modifier.captured if t.requires_grad] if self.modifier else []

    @property
    def fusable(self) -> bool:
        return self.shift is None and self.modifier is None and not self.learned_bias

    def without_documents(self, device: torch.device) -> "Scoring":
        """The same scores, for a kernel that needs a bias to keep documents apart."""
        if not self.documents:
            return self
        numbers = torch.repeat_interleave(torch.tensor(self.documents, device=device))
        visible = (numbers[:, None] == numbers)[None, None]
        bias = visible.tril_() if self.causal else visible
        return replace(self, causal=False, bias=bias, documents=())


class State(NamedTuple):
    """A row with no visible key has zeros and an lse of -inf."""

    out: Tensor
    lse: Tensor  # natural logarithm, [batch, heads, rows], fp32 or wider
    saved: Any = None  # small; handed back to `Kernel.backward`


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

    def add_state(
        self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, out: Tensor, lse: Tensor
    ) -> Any:
        """Merges `forward` into a running state, and returns what `backward` wants back.

        A kernel that works in several parts overrides this and the next, to spare a buffer.
        """
        state = self.forward(q, k, v, scoring)
        merge_into(out, lse, state.out, state.lse)
        return state.saved

    def add_gradients(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scoring: Scoring,
        upstream: Upstream,
        saved: Any,
        totals: Sequence[Tensor],
    ) -> Gradients | None:
        """Adds `backward` to the totals for q, k and v. The result holds any other gradients."""
        grads = self.backward(q, k, v, scoring, upstream, saved)
        for total, part in zip(totals, grads[:3], strict=True):
            total.add_(part)
        return grads


def additive(bias: Tensor, dtype: torch.dtype) -> Tensor:
    if bias.dtype != torch.bool:
        return bias.to(dtype)
    return torch.full_like(bias, -math.inf, dtype=dtype).masked_fill_(bias, 0)


def with_empty_rows(out: Tensor, lse: Tensor, bias: Tensor | None, saved: Any = None) -> State:
    """Fused kernels report 0, +inf or -inf for an empty row, and 0 is also a real lse."""
    if bias is None:
        return State(out, lse, saved)
    empty = bias.amax(-1) == -math.inf
    if empty.is_cpu and not empty.any():  # elsewhere, asking would stall the device
        return State(out, lse, saved)
    return State(out.masked_fill(empty[..., None], 0), lse.masked_fill(empty, -math.inf), saved)


def widened(tensor: Tensor, head_size: int) -> Tensor:
    """Zero-padded to ``head_size``, which changes no score, and with a last stride of 1."""
    if tensor.size(-1) != head_size:
        tensor = F.pad(tensor, (0, head_size - tensor.size(-1)))
    return tensor if tensor.stride(-1) == 1 else tensor.clone(memory_format=torch.contiguous_format)


def trimmed(grads: Sequence[Tensor], q: Tensor, v: Tensor) -> Gradients:
    """Undoes `widened` on the gradients of q, k and v."""
    dq, dk, dv = grads[:3]
    if dq.size(-1) == q.size(-1) == v.size(-1):
        return Gradients(dq, dk, dv)
    return Gradients(dq[..., : q.size(-1)], dk[..., : q.size(-1)], dv[..., : v.size(-1)])
