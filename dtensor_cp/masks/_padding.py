"""Key padding, here of the first key and the last.

. x x x .
. x x x .
. x x x .
"""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import Any

from torch import Tensor

from dtensor_cp._runs import Runs, runs_of
from dtensor_cp.masks._bands import SOME, Edge, Shape, Span, uniform
from dtensor_cp.masks._builtin import Builtin
from dtensor_cp.masks._table import RunNumbers

# With more, tiles for each run would be too narrow, and partial ones over all of them are faster.
_MAX_RUNS = 32


@dataclass(frozen=True)
class Padding(Builtin):
    """In batch row b, every query sees the keys in ``visible[b]``."""

    visible: tuple[Runs, ...]
    length: int
    _numbers: RunNumbers = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        # Hidden and visible runs alternate, so the visible ones get the odd numbers.
        bounds = ([0, *chain.from_iterable(runs), self.length] for runs in self.visible)
        lengths = [[stop - start for start, stop in pairwise(row)] for row in bounds]
        object.__setattr__(self, "_numbers", RunNumbers(lengths))

    @classmethod
    def of(cls, attention_mask: Tensor) -> Padding:
        """``attention_mask`` is ``[batch, keys]``, and 0 at the keys to hide."""
        if attention_mask.ndim != 2 or not attention_mask.size(0):
            raise ValueError(
                "A padding mask must be [batch, keys], with at least one batch row, but has shape "
                f"{tuple(attention_mask.shape)}."
            )
        visible = tuple(runs_of(row.nonzero().flatten()) for row in attention_mask.cpu())
        return cls(visible, attention_mask.size(1))

    @property
    def batch_size(self) -> int:
        return len(self.visible)

    def shape(self, q_len: int, k_len: int, batch: int) -> Shape:
        if k_len != self.length:
            raise ValueError(
                f"The padding mask is for {self.length} keys, but there are {k_len}. "
                "Pass the mask of the whole sequence, as on one device."
            )
        runs = self.visible[batch]
        if len(runs) > _MAX_RUNS:
            return uniform(q_len, Span(Edge(runs[0][0]), Edge(runs[-1][1]), SOME))
        return uniform(q_len, *(Span(Edge(start), Edge(stop)) for start, stop in runs))

    def __call__(self, batch: Tensor, head: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return (self._numbers.on(kv_idx.device)[batch, kv_idx] & 1) == 1

    def __reduce__(self) -> tuple[Any, ...]:
        return Padding, (self.visible, self.length)
