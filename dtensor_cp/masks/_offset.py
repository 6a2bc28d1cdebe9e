"""Queries that follow cached keys, here a window of 3 with an offset of 2.

x x x . .
. x x x .
. . x x x
"""

from dataclasses import dataclass

from torch import Tensor

from dtensor_cp.masks._bands import Band, Edge, Shape, Span
from dtensor_cp.masks._builtin import Builtin, checked_int


@dataclass(frozen=True)
class Offset(Builtin):
    """Query i sees what query ``i + offset`` sees under ``mask``."""

    mask: Builtin
    offset: int

    def __post_init__(self) -> None:
        checked_int(self.offset, "The position of the first query", 0)

    @property
    def batch_size(self) -> int | None:
        return self.mask.batch_size

    def shape(self, q_len: int, k_len: int, batch: int) -> Shape:
        offset = self.offset

        def raised(span: Span) -> Span:
            start, stop = (Edge(edge.at(offset), edge.slope) for edge in (span.start, span.stop))
            return Span(start, stop, span.level)

        return [
            Band(max(top - offset, 0), bottom - offset, tuple(map(raised, spans)))
            for top, bottom, spans in self.mask.shape(q_len + offset, k_len, batch)
            if bottom > offset
        ]

    def __call__(self, batch: Tensor, head: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return self.mask(batch, head, q_idx + self.offset, kv_idx)
