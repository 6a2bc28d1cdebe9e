"""The causal mask.

x . . .
x x . .
x x x .
x x x x
"""

from dataclasses import dataclass

from torch import Tensor

from dtensor_cp.masks._bands import Edge, Shape, Span, uniform
from dtensor_cp.masks._builtin import Builtin


@dataclass(frozen=True)
class Causal(Builtin):
    diagonal: int = 0

    def shape(self, q_len: int, k_len: int, batch: int) -> Shape:
        return uniform(q_len, Span(Edge(min(self.diagonal, 0)), Edge(self.diagonal + 1, 1)))

    def __call__(self, batch: Tensor, head: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return kv_idx <= q_idx + self.diagonal

    def __repr__(self) -> str:
        return f"Causal(diagonal={self.diagonal})" if self.diagonal else "causal()"


def causal() -> Causal:
    """Query i sees keys 0 to i, as with ``is_causal=True``. It is also a flex ``mask_mod``.

    Example:
        >>> import torch
        >>> causal()(0, 0, torch.tensor(1), torch.arange(3))
        tensor([ True,  True, False])
    """
    return Causal()
