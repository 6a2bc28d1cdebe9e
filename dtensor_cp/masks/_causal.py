"""The causal mask.

x . . .
x x . .
x x x .
x x x x
"""

from dataclasses import dataclass

from torch import Tensor

from dtensor_cp.masks._base import Kind, Mask, Tile


@dataclass(frozen=True)
class Causal(Mask):
    diagonal: int = 0

    def tiles(self, q_len: int, k_len: int) -> tuple[Tile, ...]:
        return (Tile((0, q_len), (0, k_len), Kind.CAUSAL, self.diagonal),)

    def __call__(self, batch: Tensor, head: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return kv_idx <= q_idx + self.diagonal


def causal() -> Causal:
    """Query i sees keys 0 to i, as with ``is_causal=True``. It is also a flex ``mask_mod``.

    Example:
        >>> import torch
        >>> causal()(0, 0, torch.tensor(1), torch.arange(3))
        tensor([ True,  True, False])
    """
    return Causal()
