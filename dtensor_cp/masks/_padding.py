"""Key padding, here of the first key and the last.

. x x x .
. x x x .
. x x x .
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate, chain, pairwise

from torch import Tensor

from dtensor_cp._core.runs import runs_of
from dtensor_cp.masks._bands import SOME, Edge, Shape, Span, uniform
from dtensor_cp.masks._builtin import Builtin, Partition

# With more, tiles for each run would be too narrow, and partial ones over all of them are faster.
_MAX_RUNS = 32


@dataclass(frozen=True)
class Padding(Builtin):
    """Hides keys from every query."""

    parts: Partition  # hidden and visible runs of keys alternate, from a hidden one

    @classmethod
    def of(cls, attention_mask: Tensor) -> Padding:
        """The mask that hides the keys where a ``[batch, keys]`` tensor is 0."""
        if attention_mask.ndim != 2 or not attention_mask.size(0):
            raise ValueError(
                "A padding mask must be [batch, keys], with at least one batch row, but has shape "
                f"{tuple(attention_mask.shape)}."
            )
        lengths = []
        for row in attention_mask.cpu():
            bounds = [0, *chain.from_iterable(runs_of(row.nonzero().flatten())), len(row)]
            lengths.append(tuple(stop - start for start, stop in pairwise(bounds)))
        return cls(Partition(tuple(lengths)))

    @property
    def batch_size(self) -> int:
        return len(self.parts.lengths)

    def shape(self, q_len: int, k_len: int, batch: int) -> Shape:
        *bounds, length = accumulate(self.parts.lengths[batch])
        if k_len != length:
            raise ValueError(
                f"The padding mask is for {length} keys, but there are {k_len}. "
                "Pass the mask of the whole sequence, as on one device."
            )
        runs = list(zip(bounds[::2], bounds[1::2], strict=True))
        if len(runs) > _MAX_RUNS:
            return uniform(q_len, Span(Edge(runs[0][0]), Edge(runs[-1][1]), SOME))
        return uniform(q_len, *(Span(Edge(start), Edge(stop)) for start, stop in runs))

    def __call__(self, batch: Tensor, head: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return (self.parts.numbers(kv_idx.device)[batch, kv_idx] & 1) == 1
