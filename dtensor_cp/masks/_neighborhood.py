"""Windows over a grid of tokens, such as a video's frames, height and width.

What the token ``q`` sees in one frame, with a window of 3 by 3; and with tiles of 2 by 2 and a
window of 2 by 6. At a border the window moves inwards, so it keeps its size.

. x x x . .      . . x x x x x x
. x q x . .      . . x x x x x q
. x x x . .      . . . . . . . .
. . . . . .      . . . . . . . .
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtensor_cp._core.runs import Run
from dtensor_cp.masks._bands import ALL, SOME, Band, Edge, Shape, Span
from dtensor_cp.masks._builtin import MAX_TOKENS, Builtin, checked_int

# Queries share a band until it has this many, or spans this share of the window. Half as many will
# do if they all see the same keys.
_BAND_ROWS, _BANDS_PER_WINDOW = 128, 4


class _Axis(NamedTuple):
    """One dimension of the grid. Its indices are grouped into tiles, which share a window."""

    size: int
    step: int  # the tokens from one index to the next
    tile: int  # in indices
    window: int  # in tiles, and no more than there are

    @property
    def is_open(self) -> bool:
        """Whether every index sees all others."""
        return self.window * self.tile >= self.size

    def index_of(self, position: Any) -> Any:
        return position // self.step % self.size

    def seen(self, index: int) -> Run:
        """The indices in the window of ``index``."""
        last = (self.size - 1) // self.tile + 1 - self.window
        first = min(max(index // self.tile - self.window // 2, 0), last)
        return first * self.tile, min((first + self.window) * self.tile, self.size)

    def seen_by(self, position: Tensor) -> tuple[Tensor, Tensor]:
        """`seen`, for the tokens at these positions."""
        last = (self.size - 1) // self.tile + 1 - self.window
        first = (
            (self.index_of(position) // self.tile - self.window // 2).clamp(min=0).clamp(max=last)
        )
        return first * self.tile, ((first + self.window) * self.tile).clamp(max=self.size)


@dataclass(frozen=True)
class Neighborhood(Builtin):
    """The grid lies in row-major order, between tokens that see all and that all see."""

    axes: tuple[_Axis, ...]
    prefix: int
    suffix: int
    call: str  # that made it

    @property
    def _end(self) -> int:
        return self.prefix + self.axes[0].size * self.axes[0].step

    def shape(self, q_len: int, k_len: int, batch: int) -> Shape:
        length = self._end + self.suffix
        if not length == q_len == k_len:
            actual = f"{q_len} tokens" if q_len == k_len else f"{q_len} queries and {k_len} keys"
            raise ValueError(
                f"{self} is for {length} tokens, but the sequence has {actual}. Give the grid of "
                "the whole sequence, in patches, and count any other tokens in prefix or suffix."
            )
        before, after = _spans((0, self.prefix)), _spans((self._end, length))
        everything = _spans((0, length))
        bands = [
            Band(0, self.prefix, everything),
            *(Band(top, bottom, before + spans + after) for top, bottom, spans in self._bands()),
            Band(self._end, length, everything),
        ]
        return [band for band in bands if band.top < band.bottom]

    def _bands(self) -> Iterator[Band]:
        """Follows the outer axes exactly, cuts one into strips, and takes the inner ones whole."""
        depth = max(i for i in range(len(self.axes)) if not i or self._is_worth_cutting(i))
        outer, axis = self.axes[:depth], self.axes[depth]
        shared = ALL if self._is_open_within(depth) else SOME
        strips = list(pairwise([*range(0, axis.size, self._strip(depth)), axis.size]))
        for indices in product(*(range(one.size) for one in outer)):
            windows = (range(*one.seen(i)) for one, i in zip(outer, indices, strict=True))
            lines = [self._position(outer, other) for other in product(*windows)]
            own = self._position(outer, indices)
            for first, stop in strips:
                (low, early), (late, high) = axis.seen(first), axis.seen(stop - 1)
                runs = [(low, high, SOME)]
                if shared == ALL and late < early:
                    runs = [(low, late, SOME), (late, early, ALL), (early, high, SOME)]
                spans = tuple(
                    Span(Edge(line + start * axis.step), Edge(line + end * axis.step), level)
                    for line in lines
                    for start, end, level in runs
                    if start < end
                )
                yield Band(own + first * axis.step, own + stop * axis.step, spans)

    def _position(self, axes: Sequence[_Axis], indices: Sequence[int]) -> int:
        return self.prefix + sum(i * axis.step for axis, i in zip(axes, indices, strict=True))

    def _is_open_within(self, depth: int) -> bool:
        return all(axis.is_open for axis in self.axes[depth + 1 :])

    def _strip(self, depth: int) -> int:
        """How many indices of an axis share a band."""
        _, step, tile, window = self.axes[depth]
        if self._is_open_within(depth) and 2 * tile * step >= _BAND_ROWS:
            return tile
        return tile * max(-(-_BAND_ROWS // (tile * step)), window // _BANDS_PER_WINDOW)

    def _is_worth_cutting(self, depth: int) -> bool:
        """Whether strips of this axis are wholly visible, or at least skip some keys."""
        axis, strip = self.axes[depth], self._strip(depth)
        return strip + (axis.window - 1) * axis.tile < axis.size

    def __call__(self, batch: Tensor, head: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        near: list[Tensor] = []
        for axis in self.axes:
            (start, stop), key = (
                axis.seen_by(q_idx - self.prefix),
                axis.index_of(kv_idx - self.prefix),
            )
            near += key >= start, key < stop
        seen = near[0]
        for other in near[1:]:
            seen = seen & other
        return seen | self._is_outside(q_idx) | self._is_outside(kv_idx)

    def _is_outside(self, position: Tensor) -> Tensor:
        return (position < self.prefix) | (position >= self._end)

    def count_below(self, rows: Tensor, keys: Tensor) -> Tensor:
        rows, keys = rows - self.prefix, keys - self.prefix
        # From the innermost axis outwards: the window's tokens in all, and those before the key.
        volume, below = torch.ones_like(rows), torch.zeros_like(keys)
        for depth, axis in reversed(list(enumerate(self.axes))):
            start, stop = axis.seen_by(rows)
            index = axis.index_of(keys) if depth else keys // axis.step  # which may be the end
            is_inside = (index >= start) & (index < stop)
            below = (index.clamp(start, stop) - start) * volume + is_inside * below
            volume = volume * (stop - start)
        return below

    def coordinates(self, positions: range) -> list[list[int]]:
        # An axis that a step of the positions would mostly leap over tells nothing.
        axes = [axis for axis in self.axes[1:] if axis.size * axis.step >= 2 * positions.step]
        return [[axis.index_of(position - self.prefix) for position in positions] for axis in axes]

    def __repr__(self) -> str:
        return self.call


def _spans(keys: Run) -> tuple[Span, ...]:
    return (Span(Edge(keys[0]), Edge(keys[1])),) if keys[0] < keys[1] else ()


def neighborhood(
    grid: Sequence[int], window: int | Sequence[int], *, prefix: int = 0, suffix: int = 0
) -> Neighborhood:
    """Each token of a grid sees a window around itself. It is also a flex ``mask_mod``.

    At a border the window moves inwards, so it keeps its size. One of even size reaches one token
    further back than ahead.

    Args:
        grid: The size of each dimension, such as ``(frames, height, width)`` in patches. The
            tokens are in row-major order.
        window: Its size in each dimension, or one size for all. It may exceed the grid's.
        prefix, suffix: How many other tokens, such as a prompt's, come before and after the grid.
            They see all tokens, and all see them.

    Example:
        >>> import torch
        >>> neighborhood((3, 4), (1, 3))(0, 0, torch.tensor(4), torch.arange(12)).view(3, 4).int()
        tensor([[0, 0, 0, 0],
                [1, 1, 1, 0],
                [0, 0, 0, 0]], dtype=torch.int32)
    """
    grid = _sizes(grid, "grid")
    window = _sizes(window, "window", grid)
    call = f"neighborhood({grid}, {window}"
    return _made(grid, (1,) * len(grid), window, prefix, suffix, call)


def sliding_tile(
    grid: Sequence[int],
    window: int | Sequence[int],
    tile: int | Sequence[int],
    *,
    tile_order: bool = False,
    prefix: int = 0,
    suffix: int = 0,
) -> Neighborhood:
    """A `neighborhood` in which all tokens of a tile share one window, made of whole tiles.

    Args:
        grid, prefix, suffix: As for `neighborhood`.
        window: Its size in tokens, in each dimension a multiple of the tile's.
        tile: Its size in each dimension, or one size for all. A grid's last tiles may be smaller.
        tile_order: If True, the sequence holds one tile after another, and the tiles must divide
            the grid. Kernels then compute no hidden pair, given 64 tokens a tile or more.

    Example:
        >>> import torch
        >>> sliding_tile((2, 6), 2, 2)(0, 0, torch.tensor(3), torch.arange(12)).view(2, 6).int()
        tensor([[0, 0, 1, 1, 0, 0],
                [0, 0, 1, 1, 0, 0]], dtype=torch.int32)
    """
    grid = _sizes(grid, "grid")
    window, tile = _sizes(window, "window", grid), _sizes(tile, "tile", grid)
    call = f"sliding_tile({grid}, {window}, {tile}"
    tiles = _in_tiles(window, tile, "window", "Give the window in tokens.")
    if not tile_order:
        return _made(grid, tile, tiles, prefix, suffix, call)
    cells = _in_tiles(grid, tile, "grid", "Pad the grid, or leave the tokens in row-major order.")
    # That is a grid of tiles, with one more dimension for the tokens of each.
    sizes = (*cells, math.prod(tile))
    call += ", tile_order=True"
    return _made(sizes, (1,) * len(sizes), (*tiles, sizes[-1]), prefix, suffix, call)


def _made(
    grid: Sequence[int],
    tile: Sequence[int],
    window: Sequence[int],
    prefix: int,
    suffix: int,
    call: str,
) -> Neighborhood:
    prefix, suffix = checked_int(prefix, "prefix", 0), checked_int(suffix, "suffix", 0)
    if (length := prefix + math.prod(grid) + suffix) > MAX_TOKENS:
        raise ValueError(
            f"The grid has {length:,} tokens, but a mask covers at most {MAX_TOKENS:,}. Give its "
            "size in patches, not in pixels."
        )
    axes = tuple(
        _Axis(size, math.prod(grid[i + 1 :]), min(side, size), min(reach, -(-size // side)))
        for i, (size, side, reach) in enumerate(zip(grid, tile, window, strict=True))
    )
    options = [f", {name}={n}" for name, n in (("prefix", prefix), ("suffix", suffix)) if n]
    return Neighborhood(axes, prefix, suffix, f"{call}{''.join(options)})")


def _sizes(given: Any, name: str, grid: tuple[int, ...] = ()) -> tuple[int, ...]:
    sizes = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(sizes, Sequence):
        sizes = [sizes] * max(len(grid), 1)
    if not sizes or (grid and len(sizes) != len(grid)):
        wanted = f"dimension of the grid {grid}" if grid else "dimension"
        raise ValueError(f"{name} must have a size for each {wanted}, but is {given!r}.")
    return tuple(checked_int(size, f"Each size of the {name}", 1) for size in sizes)


def _in_tiles(sizes: Sequence[int], tile: Sequence[int], name: str, cure: str) -> list[int]:
    if any(size % side for size, side in zip(sizes, tile, strict=True)):
        raise ValueError(f"The {name} {sizes} is not a multiple of the tile {tile}. {cure}")
    return [size // side for size, side in zip(sizes, tile, strict=True)]
