"""Built-in masks, each beside a dense ``[batch, queries, keys]`` tensor made without them."""

import math
import random
from functools import reduce

import torch
from hypothesis import strategies as st

from dtensor_cp import masks
from dtensor_cp.masks._offset import Offset
from dtensor_cp.masks._padding import Padding
from dtensor_cp.masks._window import Window


class Case:
    def __init__(self, mask, dense):
        self.mask, self.dense = mask, dense if dense.ndim == 3 else dense[None]

    def __and__(self, other):
        return Case(self.mask & other.mask, self.dense & other.dense)

    def __or__(self, other):
        return Case(self.mask | other.mask, self.dense | other.dense)

    def __repr__(self):
        return f"{self.mask} at {tuple(self.dense.shape)}"


def _ones(n):
    return torch.ones(n, n, dtype=torch.bool)


def causal(n):
    return Case(masks.causal(), _ones(n).tril())


def window(n, size):
    return Case(masks.sliding_window(size), _ones(n).tril().triu(1 - size))


def two_sided(n, before, after):
    return Case(Window(before, after), _ones(n).tril(after).triu(-before))


def prefix(n, length):
    dense = _ones(n).tril()
    dense[:, :length] = True
    return Case(masks.prefix_lm(length), dense)


def documents(lengths, causal=True):
    rows = lengths if isinstance(lengths[0], list) else [lengths]
    dense = torch.stack([torch.block_diag(*map(_ones, row)) for row in rows])
    return Case(masks.documents(lengths, causal), dense.tril() if causal else dense)


def block_causal(n, size, window=None, prefix=0):
    dense = torch.zeros(n, n, dtype=torch.bool)
    dense[:, :prefix] = True
    for start in range(prefix, n, size):
        first = prefix if window is None else max(start - (window - 1) * size, prefix)
        dense[start : start + size, first : start + size] = True
    return Case(masks.block_causal(size, window=window, prefix=prefix), dense)


def _along_an_axis(size, window, tile):
    """Each tile's window: of all that fit among the tiles, the one most nearly centred on it."""
    tiles, dense = -(-size // tile), torch.zeros(size, size, dtype=torch.bool)
    width = min(window // tile, tiles)
    for own in range(tiles):
        first = min(range(tiles - width + 1), key=lambda first: abs(first + width // 2 - own))
        dense[own * tile : (own + 1) * tile, first * tile : (first + width) * tile] = True
    return dense


def neighborhood(grid, window, tile=None, tile_order=False, prefix=0, suffix=0):
    others = {"prefix": prefix, "suffix": suffix}
    if tile is None:
        mask, tile = masks.neighborhood(grid, window, **others), [1] * len(grid)
    else:
        mask = masks.sliding_tile(grid, window, tile, tile_order=tile_order, **others)
    inside = reduce(torch.kron, map(_along_an_axis, grid, window, tile))
    if tile_order:
        sizes = [n for size, side in zip(grid, tile, strict=True) for n in (size // side, side)]
        dims = range(len(sizes))
        order = torch.arange(len(inside)).view(sizes).permute(*dims[::2], *dims[1::2]).flatten()
        inside = inside[order][:, order]
    return Case(mask, torch.nn.functional.pad(inside, (prefix, suffix) * 2, value=True))


def padding(flags):
    return Case(Padding.of(flags), flags.bool()[:, None].expand(-1, flags.size(1), -1))


def offset(case, rows):
    return Case(Offset(case.mask, rows), case.dense[:, rows:])


def holes(n, share, seed=0):
    """An attention mask of 2 batch rows, with about ``share`` of its keys hidden at random."""
    return (torch.rand(2, n, generator=torch.Generator().manual_seed(seed)) >= share).long()


@st.composite
def combinations(draw, offsets=True):
    n = draw(st.one_of(st.integers(1, 12), st.integers(120, 400)))
    sizes = st.integers(0, n + 2)
    packings = st.lists(st.integers(0, n), max_size=5).map(
        lambda cuts: torch.tensor([0, *sorted(cuts), n]).diff().tolist()
    )
    shares = st.sampled_from([0, 0.01, 0.1, 0.5, 1])
    leaves = st.one_of(
        st.just(causal(n)),
        sizes.map(lambda size: window(n, size + 1)),
        sizes.map(lambda length: prefix(n, length)),
        st.builds(
            lambda low, size: two_sided(n, low - n // 2, n // 2 - low + size // 4),
            sizes,
            sizes,
        ),
        st.builds(documents, packings, st.booleans()),
        st.builds(documents, st.lists(packings, min_size=2, max_size=2), st.booleans()),
        st.builds(lambda share, seed: padding(holes(n, share, seed)), shares, sizes),
    )
    case = draw(leaves)
    for other in draw(st.lists(leaves, max_size=4)):
        case = draw(st.sampled_from([case & other, other & case, case | other, other | case]))
    return offset(case, draw(st.integers(0, n))) if offsets and draw(st.booleans()) else case


MIXES = {"short": (1500, 1.0), "long-tailed": (4000, 1.6)}


def document_mix(name, total, seed):
    """Log-normal lengths; the last is cut so that they sum to ``total``."""
    (median, sigma), generator, lengths = MIXES[name], random.Random(seed), []
    while total:
        lengths.append(min(total, math.ceil(generator.lognormvariate(math.log(median), sigma))))
        total -= lengths[-1]
    return lengths
