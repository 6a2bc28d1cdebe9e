"""What a backend takes and gives. Tensors are ``[batch, heads, tokens, size]``."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtensor_cp._core.runs import Ascending, Runs
from dtensor_cp._core.uploads import Upload
from dtensor_cp._kernels.request import Request
from dtensor_cp._kernels.spans import Segment, Spans, segments_of, spans_of
from dtensor_cp._planning.ulysses import Heads
from dtensor_cp.masks._bands import ClosedForm
from dtensor_cp.masks._base import Mask, Tile
from dtensor_cp.masks._recorded import RecordedMod

State = tuple[Tensor, Tensor]  # out and lse


@dataclass(frozen=True)
class Problem:
    """The mask and the options of an attention call."""

    mask: Mask
    tiles: tuple[Tile, ...]  # the mask's, in global positions
    scale: float
    heads: Heads  # those of this rank's tensors
    score_mod: RecordedMod | None = None
    dropout_p: float = 0.0
    seed: int = 0
    sinks: Tensor | None = None  # [all heads]: the score of one more key, whose value is zero
    returns_lse: bool = False
    lse_has_gradient: bool = False

    @property
    def learned(self) -> list[Tensor]:
        """The tensors besides q, k and v that need gradients: the bias, then captured ones."""
        bias = self.mask.learned_bias
        captured = self.score_mod.captured if self.score_mod else []
        return ([] if bias is None else [bias]) + [t for t in captured if t.requires_grad]


@dataclass(frozen=True, eq=False)
class Pairs:
    """The visible pairs of one stage: all that the mask shows between its rows and its keys."""

    stage: int  # the rank's own tokens are stage 0
    # Clipped tiles. Two groups ask for two launches, so that backward can hide two transfers.
    groups: tuple[tuple[Tile, ...], ...]
    rows: Ascending
    keys: Ascending
    batch: int
    closed_form: ClosedForm | None = None  # of the whole mask
    unsorted: Runs = ()  # where the keys belong, if they lie in the order of their arrival

    @property
    def tiles(self) -> list[Tile]:
        return [tile for group in self.groups for tile in group]

    @property
    def in_halves(self) -> bool:
        return len(self.groups) > 1

    @cached_property
    def spans(self) -> Spans | None:
        """Each row's run of keys, or None if a row may see several."""
        return spans_of(self.tiles, self.rows, self.keys, self.batch, self.closed_form)

    @cached_property
    def segments(self) -> list[list[Segment]]:
        """The spans as sequences of a variable-length call, for each batch row that they have."""
        return [] if self.spans is None else segments_of(self.spans)


class Operands(NamedTuple):
    """The inputs of a launch: a stage's q, k and v, and the call's options."""

    problem: Problem
    saved: dict[Any, Any]  # the call's own: a launch keeps small things there for backward
    first_head: int  # the global number of q's first head
    q: Tensor
    k: Tensor
    v: Tensor


class Sum(NamedTuple):
    """A running sum, in fp32 or wider.

    Note [Lazy sums]
    With short documents, zeroing an fp32 tensor, adding to it and rounding it take a third as long
    as the attention itself. But most rows get only one part. So a lazy sum starts uninitialised, in
    the result's dtype, and counts each row's parts. The first is stored in ``value``. Later ones
    are added in ``wide``, and ``value`` gets the rounded total. A plain sum is only ``value``.
    """

    value: Tensor
    wide: Tensor | None = None
    counts: Tensor | None = None  # [batch, heads, tokens]: 0, 1, or 2 for more

    def of_heads(self, heads: slice) -> "Sum":
        return Sum._make(t if t is None else t[:, heads] for t in self)


class RunningState(NamedTuple):
    """The state over the keys so far. A row that has seen none has an lse of -inf."""

    out: Sum
    lse: Tensor  # natural logarithm, [batch, heads, rows], fp32 or wider


class Upstream(NamedTuple):
    """The merged state of a stage's rows, over all keys, and its gradient."""

    out: Tensor
    lse: Tensor  # finite: 0 stands for an empty row
    grad_out: Tensor
    grad_lse: Tensor | None = None


class Totals(NamedTuple):
    """The running sums of the gradients."""

    q: Sum
    k: Sum
    v: Sum
    learned: Sequence[Tensor] = ()  # as `Problem.learned`


class Launch(ABC):
    """Attention over a stage, or over half of one. It is cached, and holds no tensor of a call."""

    takes_lazy_sums = False  # if not, it only has to add to each `Sum.value`

    @abstractmethod
    def forward(self, given: Operands, state: RunningState) -> None:
        """Merges the state of its pairs into ``state``."""

    @abstractmethod
    def backward(self, given: Operands, upstream: Upstream, totals: Totals) -> None:
        """Adds the gradients of its pairs to ``totals``."""


class Scores(NamedTuple):
    """How a decoding step's scores are formed."""

    scale: float | None = None
    softcap: float | None = None

    def scale_for(self, q: Tensor) -> float:
        return max(q.size(3), 1) ** -0.5 if self.scale is None else self.scale


class Backend:
    """A family of kernels. It overrides the methods for stages, those for decoding, or both."""

    name: str

    def declines(self, request: Request, pairs: Pairs) -> str | None:
        """The reason why it does not take this stage, or None if it does."""
        return "it only decodes"

    def prepare(self, request: Request, pairs: Pairs, upload: Upload) -> list[Launch]:
        """The launches of a stage that has pairs. Their index tensors go into ``upload``."""
        raise NotImplementedError

    def reads_unsorted_keys(self, request: Request, pairs: Pairs) -> bool:
        """Whether it finds keys that lie in the order of their arrival."""
        return False

    def declines_decoding(self, q: Tensor, k: Tensor, v: Tensor, scores: Scores) -> str | None:
        """As `declines`, for a few queries against many keys."""
        return "it has no decoding kernel"

    def decode(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scores: Scores) -> State:
        """A stack of states in fp32 or wider, one for each split of the keys."""
        raise NotImplementedError


def additive(bias: Tensor, dtype: torch.dtype) -> Tensor:
    """A bool or additive mask, as a bias to add to the scores."""
    if bias.dtype != torch.bool:
        return bias.to(dtype)
    return torch.full_like(bias, -math.inf, dtype=dtype).masked_fill_(bias, 0)
