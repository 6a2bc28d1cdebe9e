"""Causal by blocks, such as a video's frames, here of 2 tokens; and with a window of 2 blocks.

x x . . . .      x x . . . .
x x . . . .      x x . . . .
x x x x . .      x x x x . .
x x x x . .      x x x x . .
x x x x x x      . . x x x x
x x x x x x      . . x x x x
"""

from dataclasses import dataclass
from itertools import pairwise

from torch import Tensor

from dtensor_cp.masks._bands import Band, Edge, Shape, Span
from dtensor_cp.masks._builtin import Builtin, checked_int


@dataclass(frozen=True)
class BlockCausal(Builtin):
    size: int
    window: int | None
    prefix: int

    def shape(self, q_len: int, k_len: int, batch: int) -> Shape:
        bands, ends = [], range(self.prefix + self.size, q_len + self.size, self.size)
        for top, end in pairwise([0, self.prefix, *ends]):
            first = 0 if self.window is None else end - self.window * self.size
            runs = [(0, end)] if first <= self.prefix else [(0, self.prefix), (first, end)]
            spans = tuple(Span(Edge(start), Edge(stop)) for start, stop in runs if start < stop)
            bands.append(Band(top, min(end, q_len), spans))
        return [band for band in bands if band.top < band.bottom]

    def __call__(self, batch: Tensor, head: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        own, other = (q_idx - self.prefix) // self.size, (kv_idx - self.prefix) // self.size
        seen = other <= own
        if self.window is not None:
            seen = seen & (other > own - self.window)
        return seen | (kv_idx < self.prefix)

    def __repr__(self) -> str:
        options = (("window", self.window), ("prefix", self.prefix))
        return f"block_causal({self.size}{''.join(f', {name}={n}' for name, n in options if n)})"


def block_causal(size: int, *, window: int | None = None, prefix: int = 0) -> BlockCausal:
    """Each query sees its own block and the earlier ones. It is also a flex ``mask_mod``.

    Args:
        size: The tokens in a block, such as those of one frame or of a few. The last may be short.
        window: If given, a query sees only so many blocks, its own included.
        prefix: How many tokens, such as a prompt's, come before the first block. All queries see
            them, and they see only each other.

    Example:
        >>> import torch
        >>> block_causal(2)(0, 0, torch.tensor(2), torch.arange(6))
        tensor([ True,  True,  True,  True, False, False])
    """
    return BlockCausal(
        checked_int(size, "The size of a block", 1),
        None if window is None else checked_int(window, "window, which counts blocks,", 1),
        checked_int(prefix, "prefix", 0),
    )
