"""DTensor placements that hold a sequence out of order.

They derive from ``Placement`` and not from ``Shard``, so stock torch code that meets one raises
instead of reading the tokens in the wrong order.
"""

from __future__ import annotations

import copy
import operator
import sys
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from torch import Tensor
from torch.distributed.tensor import Placement, Shard

from dtensor_cp._core.drawing import draw_placement
from dtensor_cp._core.layout import Layout, chunked, zigzag
from dtensor_cp._core.runs import Runs, as_index

__all__ = ["LoadBalancedShard", "ZigZagShard"]


class _OrderedShard(Placement):
    """An immutable value, defined by its type and the arguments of its constructor."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self._dim = operator.index(dim)

    @property
    def dim(self) -> int:
        """The tensor dimension that is split."""
        return self._dim

    def indices(self, seq_len: int, world_size: int, rank: int) -> Tensor:
        """The global positions that ``rank`` holds, in local order, as a 1-D int64 tensor."""
        if seq_len < 0 or not 0 <= rank < world_size:
            raise ValueError(
                "indices() needs seq_len >= 0 and 0 <= rank < world_size, but got "
                f"seq_len={seq_len}, world_size={world_size}, rank={rank}."
            )
        return as_index(self._layout(seq_len, world_size).runs[rank]).clone()

    def is_replicate(self) -> bool:
        # Stock `redistribute` asks this of its target. Told no by every such question, it would
        # move nothing and still label the result with our placement.
        if sys._getframe(1).f_globals.get("__name__", "").startswith("torch.distributed.tensor"):
            raise TypeError(
                f"torch's own DTensor code cannot handle {self!r}. Make the tensor with "
                "dtensor_cp.distribute_tensor or dtensor_cp.from_local, whose `redistribute` can."
            )
        return False

    def _layout(self, length: int, world_size: int) -> Layout:
        raise NotImplementedError

    def _arguments(self) -> tuple[Any, ...]:
        return (self.dim,)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._arguments() == other._arguments()

    def __hash__(self) -> int:
        return hash(self._arguments())

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments()


class ZigZagShard(_OrderedShard):
    """Splits ``dim`` into 2W nearly equal chunks; rank r of W holds chunks r and 2W-1-r.

    Each rank gets early and late tokens, so causal attention costs every rank the same.

    Example:
        >>> ZigZagShard(1).indices(seq_len=8, world_size=2, rank=0)
        tensor([0, 1, 6, 7])
    """

    def _layout(self, length: int, world_size: int) -> Layout:
        return zigzag(length, world_size)

    def _repr_svg_(self) -> str:
        return draw_placement(f"{self!r}, for example on 4 ranks", zigzag(8, 4), "chunks")

    def __repr__(self) -> str:
        return f"ZigZagShard(dim={self.dim})"


class LoadBalancedShard(_OrderedShard):
    """Splits ``dim`` into blocks, and gives each rank the blocks that a table lists for it.

    Args:
        dim: The tensor dimension to split.
        assignment: ``assignment[r]`` lists the blocks of rank r in local order, as lists (of any
            lengths) or a 2-D tensor. Each block appears exactly once.
        block_size: Tokens in a block. The sequence's last block may be shorter.

    Example:
        >>> LoadBalancedShard(1, [[2, 0], [1]], block_size=2).indices(5, world_size=2, rank=0)
        tensor([4, 0, 1])
    """

    def __init__(
        self, dim: int, assignment: Sequence[Sequence[int]] | Tensor, block_size: int = 128
    ) -> None:
        super().__init__(dim)
        self._block_size = operator.index(block_size)
        if self._block_size < 1:
            raise ValueError(f"block_size must be at least 1, but is {block_size}.")
        self._assignment = _checked_assignment(assignment)

    @classmethod
    def for_mask(cls, dim: int, mask: Any, seq_len: int, world_size: int) -> LoadBalancedShard:
        """The planner's table for a mask: equal work, few remote keys, and few long runs.

        No rank gets more than 1.1 times the mean number of tokens, once that mean is 10 or more.
        The table is the same in every process, so ranks agree on it without talking.

        Args:
            dim: The tensor dimension to split.
            mask: As for `plan`: one mask, None, or a list with the mask of each layer.
            seq_len: The length of the whole sequence. A short one gets smaller blocks.
            world_size: The number of ranks. Both have the limits of `plan`.

        Example:
            >>> from dtensor_cp import masks
            >>> LoadBalancedShard.for_mask(1, masks.documents([3, 3]), seq_len=6, world_size=2)
            LoadBalancedShard(dim=1, assignment=[[0, 1, 2], [3, 4, 5]], block_size=1)
        """
        # The planner is a layer above this one.
        from dtensor_cp._planning.balance import balanced_table

        return cls(dim, *balanced_table(mask, seq_len, world_size))

    @property
    def assignment(self) -> tuple[tuple[int, ...], ...]:
        """The blocks of each rank, in local order."""
        return self._assignment

    @property
    def block_size(self) -> int:
        """Tokens in each block but the last."""
        return self._block_size

    def _layout(self, length: int, world_size: int) -> Layout:
        return _block_layout(self.assignment, self.block_size, length, world_size)

    def _arguments(self) -> tuple[Any, ...]:
        return self.dim, self.assignment, self.block_size

    def _repr_svg_(self) -> str:
        title = f"LoadBalancedShard(dim={self.dim}, block_size={self.block_size})"
        blocks = Layout([(block, block + 1) for block in row] for row in self.assignment)
        return draw_placement(title, blocks, "blocks")

    def __repr__(self) -> str:
        table = [list(row) for row in self.assignment]
        return (
            f"LoadBalancedShard(dim={self.dim}, assignment={table}, block_size={self.block_size})"
        )


class _ListedShard(_OrderedShard):
    """A placement that lists each rank's positions, as a slice or a flatten may leave them."""

    def __init__(self, dim: int, runs: tuple[Runs, ...]) -> None:
        super().__init__(dim)
        self._listed = Layout(runs)

    def _layout(self, length: int, world_size: int) -> Layout:
        if (length, world_size) != (self._listed.length, self._listed.world_size):
            raise ValueError(
                f"This placement lists {self._listed.length} positions on "
                f"{self._listed.world_size} ranks, so it cannot place {length} on {world_size}. "
                "Use ZigZagShard, which fits any length."
            )
        return self._listed

    def _arguments(self) -> tuple[Any, ...]:
        return self.dim, self._listed.runs

    def __repr__(self) -> str:
        return f"ListedShard(dim={self.dim}, runs={self._listed.runs})"


_Split = Shard | _OrderedShard


def _is_split(placement: object) -> bool:
    # An exact type: subclasses of Shard, such as the strided one, order their rows otherwise.
    return type(placement) is Shard or isinstance(placement, _OrderedShard)


def _layout_of(placement: _Split, length: int, world_size: int) -> Layout:
    if isinstance(placement, _OrderedShard):
        return placement._layout(length, world_size)
    return chunked(length, world_size)


def _placement_of(layout: Layout, dim: int, preferred: _Split) -> Placement:
    """A placement that means ``layout``: of the kind of ``preferred``, if that one does."""
    for candidate in (preferred, ZigZagShard(dim), Shard(dim)):
        try:
            if _layout_of(candidate, layout.length, layout.world_size) != layout:
                continue
        except ValueError:  # a table for another length
            continue
        return _along(candidate, dim)
    return _ListedShard(dim, layout.runs)


def _along(placement: _Split, dim: int) -> _Split:
    """The same split, of another dimension."""
    if not isinstance(placement, _OrderedShard):
        return Shard(dim)
    moved = copy.copy(placement)
    moved._dim = dim
    return moved


def _checked_assignment(table: Sequence[Sequence[int]] | Tensor) -> tuple[tuple[int, ...], ...]:
    try:
        rows = table.tolist() if isinstance(table, Tensor) else table
        assignment = tuple(tuple(operator.index(block) for block in row) for row in rows)
    except TypeError:
        raise TypeError(
            "assignment must hold one list of integer block numbers for each rank, "
            "such as [[0, 3], [1, 2]], or be a 2-D integer tensor."
        ) from None
    if not assignment:
        raise ValueError("assignment lists no ranks. Give one list of blocks for each rank.")
    uses = Counter(block for row in assignment for block in row)
    cure = "List each block from 0 to the last exactly once."
    if min(uses, default=0) < 0:
        raise ValueError(f"assignment holds the negative block {min(uses)}. {cure}")
    if repeated := [block for block, times in uses.items() if times > 1]:
        raise ValueError(f"assignment repeats block {min(repeated)}. {cure}")
    if omitted := [block for block in range(len(uses)) if block not in uses]:
        raise ValueError(f"assignment omits block {omitted[0]}. {cure}")
    return assignment


def _check_ranks(assignment: tuple[tuple[int, ...], ...], world_size: int) -> None:
    if len(assignment) != world_size:
        raise ValueError(
            f"assignment lists blocks for {len(assignment)} ranks, but there are {world_size}. "
            "Give one list for each rank; a list may be empty."
        )


@lru_cache(maxsize=64)
def _block_layout(
    assignment: tuple[tuple[int, ...], ...], block_size: int, length: int, world_size: int
) -> Layout:
    _check_ranks(assignment, world_size)
    listed, needed = sum(map(len, assignment)), -(-length // block_size)
    if listed != needed:
        fault = f"omits block {listed}" if listed < needed else f"lists {listed} blocks"
        raise ValueError(
            f"assignment {fault}: {length} tokens make {needed} blocks of {block_size}. "
            "List each of them once, or use ZigZagShard, which fits any length."
        )
    return Layout(
        [(block * block_size, min((block + 1) * block_size, length)) for block in row]
        for row in assignment
    )
