"""Which collectives merge a state over ranks, and how large they are. Needs no process group."""

from collections.abc import Sequence
from enum import Enum
from functools import lru_cache
from typing import NamedTuple

import torch

from dtensor_cp._core.states import acc_dtype

# Up to this many bytes sent by each rank, a second collective costs more than it saves.
_SMALL_BYTES = 2**19
_ALIGNMENT = 16
QUERY_WORDS = 4  # of a fingerprint in decoding


class Move(Enum):
    EXCHANGE = "exchange"  # each peer gets all rows, and merges them
    SCATTER = "scatter"  # each peer gets its share of the rows, and merges that
    GATHER = "gather"  # each peer gets the merged share


class Packing(NamedTuple):
    """One state in one block of bytes: the fingerprints, the lse, then the output."""

    rows: int
    head_dim: int
    out_dtype: torch.dtype
    lse_dtype: torch.dtype
    words: int = 1  # of 4 bytes, in each row's fingerprint

    @property
    def lse_start(self) -> int:
        return _aligned(self.rows * self.words * 4)

    @property
    def out_start(self) -> int:
        return self.lse_start + _aligned(self.rows * self.lse_dtype.itemsize)

    @property
    def nbytes(self) -> int:
        return self.out_start + _aligned(self.rows * self.head_dim * self.out_dtype.itemsize)


class Collective(NamedTuple):
    """One ``all_to_all_single`` on the mesh's group: a block to and from each of ``peers``."""

    move: Move
    level: int  # 0 inside a node, 1 between nodes
    peers: int  # the rank itself is one of them
    block: Packing

    @property
    def buffer_bytes(self) -> int:
        """The size of the collective's input, and of its output."""
        return self.peers * self.block.nbytes

    @property
    def sent_bytes(self) -> int:
        """What leaves each rank."""
        return (self.peers - 1) * self.block.nbytes


@lru_cache(maxsize=256)
def collectives(state: Packing, ranks_in_node: int, nodes: int = 1) -> tuple[Collective, ...]:
    """What `all_reduce_state` runs, in order. It is the same on every rank."""
    levels = [(level, size) for level, size in enumerate((ranks_in_node, nodes)) if size > 1]
    if len(levels) > 1:  # a state that is merged twice is rounded only once
        state = state._replace(out_dtype=acc_dtype(state.out_dtype))
    return _over(levels, state) if state.rows else ()


def decoding_collectives(
    batch: int,
    heads: int,
    queries: int,
    value_dim: int,
    dtype: torch.dtype,
    ranks_in_node: int,
    nodes: int = 1,
) -> tuple[Collective, ...]:
    """What one layer runs in a decoding step. The number of keys plays no part."""
    dtype = acc_dtype(dtype)
    state = Packing(batch * heads * queries, value_dim, dtype, dtype, QUERY_WORDS)
    return collectives(state, ranks_in_node, nodes)


def _over(levels: Sequence[tuple[int, int]], state: Packing) -> tuple[Collective, ...]:
    if not levels:
        return ()
    (level, peers), *outer = levels
    exchange = Collective(Move.EXCHANGE, level, peers, state)
    share = state._replace(rows=-(-state.rows // peers))
    scatter, gather = (Collective(m, level, peers, share) for m in (Move.SCATTER, Move.GATHER))
    at_once, by_shares = (exchange, *_over(outer, state)), (scatter, *_over(outer, share), gather)
    sent_at_once, sent_by_shares = (sum(c.sent_bytes for c in way) for way in (at_once, by_shares))
    return at_once if sent_at_once <= max(_SMALL_BYTES, sent_by_shares) else by_shares


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % _ALIGNMENT
