"""A sliding window, here of size 3; and a window on both sides, here of 1 key each way.

x . . . .      x x . . .
x x . . .      x x x . .
x x x . .      . x x x .
. x x x .      . . x x x
. . x x x      . . . x x
"""

from dataclasses import dataclass

from torch import Tensor

from dtensor_cp.masks._bands import Edge, Shape, Span, uniform
from dtensor_cp.masks._builtin import Builtin, checked_int


@dataclass(frozen=True)
class Window(Builtin):
    """Query i sees the keys from ``i - before`` to ``i + after``, both included."""

    before: int
    after: int = 0

    def __post_init__(self) -> None:
        checked_int(self.before + self.after + 1, "The size of a window", 1)

    def shape(self, q_len: int, k_len: int, batch: int) -> Shape:
        return uniform(q_len, Span(Edge(-self.before, 1), Edge(self.after + 1, 1)))

    def __call__(self, batch: Tensor, head: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return (kv_idx >= q_idx - self.before) & (kv_idx <= q_idx + self.after)

    def __repr__(self) -> str:
        if self.after:
            return f"Window(before={self.before}, after={self.after})"
        return f"sliding_window({self.before + 1})"


def sliding_window(size: int) -> Window:
    """Each query sees itself and the ``size - 1`` keys before it. It is also a flex ``mask_mod``.

    Example:
        >>> import torch
        >>> sliding_window(2)(0, 0, torch.tensor(2), torch.arange(4))
        tensor([False,  True,  True, False])
    """
    return Window(checked_int(size, "The size of a window, which counts the query itself,", 1) - 1)
