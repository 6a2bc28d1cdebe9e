"""Which rank holds which positions of one dimension. Every placement reduces to a `Layout`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._core.caching import RUN_BYTES, sized_cache
from dtensor_cp._core.runs import CPU, Run, Runs, count, joined, runs_of


class Layout:
    """``runs[r]`` lists the positions of rank r in local order. Each position has one owner."""

    def __init__(self, runs: Iterable[Iterable[Run]]) -> None:
        self.runs: tuple[Runs, ...] = tuple(joined(own) for own in runs)
        self.sizes = tuple(count(own) for own in self.runs)
        self.length = sum(self.sizes)
        self._hash = hash(self.runs)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Layout) and self.runs == other.runs)

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return f"Layout({self.runs})"

    @property
    def world_size(self) -> int:
        return len(self.runs)

    @property
    def is_consecutive(self) -> bool:
        return self == consecutive(self.sizes)

    @cached_property
    def ascending(self) -> Layout:
        """The same owners, with each rank's positions in ascending order."""
        return Layout(sorted(own) for own in self.runs)

    @cached_property
    @_compat.outside_modes
    def _directory(self) -> Tensor:
        rows = []
        for rank, own in enumerate(self.runs):
            offset = 0
            for start, stop in own:
                rows.append((start, rank, offset - start))
                offset += stop - start
        return torch.tensor(sorted(rows), dtype=torch.int64, device=CPU).view(-1, 3).T.contiguous()

    def locate(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The owner of each position, and its offset there."""
        starts, owners, shifts = self._directory
        run = torch.searchsorted(starts, positions.contiguous(), right=True) - 1
        return owners[run], positions + shifts[run]


def consecutive(sizes: Sequence[int]) -> Layout:
    """Rank r holds the next ``sizes[r]`` positions."""
    return Layout([run] for run in pairwise(accumulate(sizes, initial=0)))


def even_layout(length: int, world_size: int) -> Layout:
    """Equal consecutive runs. The longer ones come last, since a class token joins the first."""
    size, longer = divmod(length, world_size)
    return consecutive([size + (rank >= world_size - longer) for rank in range(world_size)])


@lru_cache(maxsize=256)
def chunked(length: int, world_size: int) -> Layout:
    """The layout of torch's ``Shard``."""
    size = -(-length // world_size)
    return Layout([(rank * size, min((rank + 1) * size, length))] for rank in range(world_size))


@lru_cache(maxsize=256)
def zigzag(length: int, world_size: int) -> Layout:
    """The layout in which rank r holds chunks r and 2W - 1 - r of 2W."""
    size, longer = divmod(length, 2 * world_size)
    chunks = list(pairwise(i * size + min(i, longer) for i in range(2 * world_size + 1)))
    return Layout([chunks[rank], chunks[-1 - rank]] for rank in range(world_size))


def _nbytes(layout: Layout | None) -> int:
    return 0 if layout is None else RUN_BYTES * sum(map(len, layout.runs))


@sized_cache(256, _nbytes)
def tiled(layout: Layout, outer: int, inner: int) -> Layout:
    """The layout of ``[outer, length, inner]``, flattened."""
    if outer == inner == 1:
        return layout
    bases = [i * layout.length for i in range(outer)]
    return Layout(
        (((base + start) * inner, (base + stop) * inner) for base in bases for start, stop in own)
        for own in layout.runs
    )


@sized_cache(256, _nbytes)
def untiled(layout: Layout, outer: int, inner: int) -> Layout | None:
    """The inverse of `tiled`, or None if the owners don't follow the middle dimension alone."""
    if layout.length % (outer * inner):
        return None
    first_period = []
    for own, size in zip(layout.runs, layout.sizes, strict=True):
        # Each period gives such a rank a run. The check below would list them, maybe millions.
        if len(own) < outer and 0 < size < layout.length:
            return None
        runs, left = [], size // outer
        for start, stop in own:
            if not left:
                break
            taken = min(stop - start, left)
            runs.append((start // inner, (start + taken) // inner))
            left -= taken
        first_period.append(runs)
    candidate = Layout(first_period)
    return candidate if tiled(candidate, outer, inner) == layout else None


@sized_cache(256, lambda result: 2 * _nbytes(result[0]))
def window(layout: Layout, start: int, stop: int) -> tuple[Layout, tuple[Runs, ...]]:
    """The layout of ``[start:stop]``, and the local offsets that each rank keeps."""
    positions: list[list[Run]] = [[] for _ in layout.runs]
    offsets: list[list[Run]] = [[] for _ in layout.runs]
    for rank, own in enumerate(layout.runs):
        offset = 0
        for first, end in own:
            low, high = max(first, start), min(end, stop)
            positions[rank].append((low - start, high - start))
            offsets[rank].append((offset + low - first, offset + high - first))
            offset += end - first
    return Layout(positions), tuple(joined(own) for own in offsets)


def taken(layout: Layout, positions: Tensor, rank: int) -> tuple[Layout, Tensor]:
    """The layout of ``[positions]`` if nothing moves, and the local offsets that ``rank`` reads."""
    owners, offsets = layout.locate(positions)
    runs = (runs_of((owners == owner).nonzero().flatten()) for owner in range(layout.world_size))
    return Layout(runs), offsets[owners == rank]


def concatenated(layouts: Sequence[Layout]) -> Layout:
    """The layout of a concatenation in which each rank concatenates its own parts."""
    bases = list(accumulate((layout.length for layout in layouts), initial=0))
    return Layout(
        [
            (base + start, base + stop)
            for base, layout in zip(bases, layouts, strict=False)
            for start, stop in layout.runs[rank]
        ]
        for rank in range(layouts[0].world_size)
    )
