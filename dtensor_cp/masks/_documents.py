"""Documents packed into one sequence, here of lengths 2 and 3: causal, and not.

x . . . .      x x . . .
x x . . .      x x . . .
. . x . .      . . x x x
. . x x .      . . x x x
. . x x x      . . x x x
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from torch import Tensor

from dtensor_cp.masks._bands import Band, Edge, Shape, Span
from dtensor_cp.masks._builtin import MAX_TOKENS, Builtin, Partition, checked_int


@dataclass(frozen=True)
class Documents(Builtin):
    parts: Partition  # one row for the whole batch, unless `by_row`
    by_row: bool
    causal: bool

    @property
    def batch_size(self) -> int | None:
        return len(self.parts.lengths) if self.by_row else None

    def shape(self, q_len: int, k_len: int, batch: int) -> Shape:
        lengths = self.parts.lengths[batch if self.by_row else 0]
        if not sum(lengths) == q_len == k_len:
            actual = f"{q_len} tokens" if q_len == k_len else f"{q_len} queries and {k_len} keys"
            raise ValueError(
                f"The document lengths sum to {sum(lengths)}, but the sequence has {actual}. "
                "List the documents of the whole sequence, with any padding as one more."
            )
        return [
            Band(start, stop, (Span(Edge(start), Edge(1, 1) if self.causal else Edge(stop)),))
            for start, stop in pairwise(accumulate(lengths, initial=0))
            if start < stop
        ]

    def __call__(self, batch: Tensor, head: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        numbers, row = self.parts.numbers(q_idx.device), batch if self.by_row else q_idx * 0
        same = numbers[row, q_idx] == numbers[batch if self.by_row else kv_idx * 0, kv_idx]
        return same & (kv_idx <= q_idx) if self.causal else same

    def __repr__(self) -> str:
        rows = [list(row) for row in self.parts.lengths]
        option = "" if self.causal else ", causal=False"
        return f"documents({rows if self.by_row else rows[0]}{option})"


def documents(
    lengths: Sequence[int] | Sequence[Sequence[int] | Tensor] | Tensor, causal: bool = True
) -> Documents:
    """Each query sees only its own document. It is also a flex ``mask_mod``.

    Args:
        lengths: The documents' lengths, in order, as a list or a 1-D tensor. They sum to the
            length of the sequence, and may be 0. If batch rows are packed differently, one such
            list for each row, or a 2-D tensor padded with zeros.
        causal: If False, a query also sees the later keys of its document.

    Example:
        >>> import torch
        >>> documents([1, 3])(0, 0, torch.tensor(2), torch.arange(4))
        tensor([False,  True,  True, False])
        >>> documents([[1, 3], [4]])(1, 0, torch.tensor(2), torch.arange(4))
        tensor([ True,  True,  True, False])
    """
    entries = _plain(lengths)
    if not isinstance(entries, list):
        raise TypeError(
            f"lengths must list the documents' lengths, such as [3, 5], but is {lengths!r}."
        )
    by_row = bool(entries) and all(isinstance(entry, list) for entry in entries)
    rows = tuple(
        tuple(checked_int(length, "The length of a document", 0) for length in row)
        for row in (entries if by_row else [entries])
    )
    for i, row in enumerate(rows):
        if sum(row) != sum(rows[0]):
            raise ValueError(
                f"The document lengths sum to {sum(rows[0])} in batch row 0, but to {sum(row)} in "
                f"row {i}. List the documents of each whole row, with any padding as one more."
            )
    if sum(rows[0]) > MAX_TOKENS:
        raise ValueError(
            f"The document lengths sum to {sum(rows[0]):,} tokens, but a mask covers at most "
            f"{MAX_TOKENS:,}. List lengths, not the positions where documents end."
        )
    return Documents(Partition(rows), by_row, bool(causal))


def documents_of(boundaries: Tensor, causal: bool) -> Documents:
    """The mask in which a document ends after token i wherever ``boundaries[b, i]`` is set."""
    length = boundaries.size(1) + 1
    ends = [[0, *(row.nonzero().flatten() + 1).tolist(), length] for row in boundaries.cpu()]
    rows = [[stop - start for start, stop in pairwise(row)] for row in ends]
    return documents(rows[0] if all(row == rows[0] for row in rows) else rows, causal)


def _plain(values: Any) -> Any:
    if hasattr(values, "tolist"):
        return values.tolist()
    is_nested = isinstance(values, Iterable) and not isinstance(values, str)
    return [_plain(value) for value in values] if is_nested else values
