"""The prefix-LM mask, here with a prefix of 3.

x x x . .
x x x . .
x x x . .
x x x x .
x x x x x
"""

from dataclasses import dataclass

from torch import Tensor

from dtensor_cp.masks._bands import Shape, columns, combine
from dtensor_cp.masks._builtin import Builtin, checked_int
from dtensor_cp.masks._causal import Causal


@dataclass(frozen=True)
class PrefixLM(Builtin):
    length: int

    def shape(self, q_len: int, k_len: int, batch: int) -> Shape:
        return combine(Causal().shape(q_len, k_len, batch), columns(q_len, 0, self.length), max)

    def __call__(self, batch: Tensor, head: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return (kv_idx < self.length) | (kv_idx <= q_idx)

    def __repr__(self) -> str:
        return f"prefix_lm({self.length})"


def prefix_lm(length: int) -> PrefixLM:
    """Causal, but every query sees the first ``length`` keys. It is also a flex ``mask_mod``.

    Example:
        >>> import torch
        >>> prefix_lm(2)(0, 0, torch.tensor(0), torch.arange(3))
        tensor([ True,  True, False])
    """
    return PrefixLM(checked_int(length, "The length of a prefix", 0))
