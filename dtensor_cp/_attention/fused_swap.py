"""Ulysses' swap on a GPU: one launch to pack all tensors, and one to unpack them."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._core.runs import Run, Runs, count
from dtensor_cp._core.uploads import Upload
from dtensor_cp._kernels.interface import Sum
from dtensor_cp._kernels.triton.glue import Add, Box, Copy, Place

# Of one tensor: each member's heads, and where each member's tokens lie among the pooled ones.
Division = tuple[tuple[Run, ...], tuple[Runs, ...]]


class Pieces:
    """A flat buffer with a piece of each tensor for each member. The member's own come first."""

    def __init__(self, batch: int, sizes: Sequence[int]) -> None:
        self._batch, self._sizes = batch, sizes
        self.boxes: list[Box] = []
        self.entries: list[int] = []  # for each member

    def add_member(self, pieces: Sequence[tuple[Run, Runs]]) -> None:
        offset = first = sum(self.entries)
        for field, (size, (heads, runs)) in enumerate(zip(self._sizes, pieces, strict=True)):
            place = Place(offset, count(runs) * size, size)
            for batch in range(self._batch):
                own = place.moved(batch * count((heads,)), 0)
                for run in runs:
                    self.boxes.append(Box(field, batch, heads, run, own))
                    own = own.moved(0, run[1] - run[0])
            offset += self._batch * count((heads,)) * place.head_stride
        self.entries.append(offset - first)


class FusedSwap:
    """``by_tokens`` is for tensors of the member's tokens, and ``by_heads`` of its heads."""

    def __init__(
        self,
        divisions: Sequence[Division],
        member: int,
        batch: int,
        sizes: Sequence[int],
        device: torch.device,
    ) -> None:
        self.upload = Upload(device)
        self.by_tokens, self.by_heads = Pieces(batch, sizes), Pieces(batch, sizes)
        for other in sorted(range(len(divisions[0][0])), key=lambda other: other != member):
            self.by_tokens.add_member(
                [(heads[other], ((0, count(slots[member])),)) for heads, slots in divisions]
            )
            self.by_heads.add_member(
                [((0, count((heads[member],))), slots[other]) for heads, slots in divisions]
            )
        self.copy_tokens, self.copy_heads = (
            Copy(pieces.boxes, sizes, self.upload) for pieces in (self.by_tokens, self.by_heads)
        )
        overlap = any(count(heads) > max(stop for _, stop in heads) for heads, _ in divisions)
        self._add = Add(self.by_tokens.boxes, sizes, self.upload) if overlap else None
        self.upload.send()

    def unpack_tokens(self, results: Sequence[Tensor], received: Tensor) -> None:
        """The parts of a head that several members have are added up."""
        if self._add is None:
            self.copy_tokens.unpack(results, [received] * len(results))
        else:
            self._add([Sum(result.zero_()) for result in results], [received] * len(results))


fused_swap = lru_cache(maxsize=64)(_compat.outside_modes(FusedSwap))
