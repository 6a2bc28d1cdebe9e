"""A few words for each row of a state, which show whether all ranks computed it for one call.

Note [Fingerprints]
They travel in the state's own message, and are merged with it. The first word is an odd checksum of
what must be exactly the same. In decoding three floats follow: the norm of the row's query, and two
random projections of it. Unlike a checksum, they tell rounding from another query.

Where ranks differ, the row's lse becomes NaN, and its first word an even fault, which later merges
pass on. So every rank learns of it, whichever rank merged that row.
"""

import math
from functools import lru_cache

import torch
from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._core.uploads import Uploaded
from dtensor_cp._decode.schedule import QUERY_WORDS
from dtensor_cp._kernels.triton import launching

OTHER_QUERIES, OTHER_SETTINGS = 2, 4
_TILE = 2048  # elements that a program loads at once


def of_settings(checksum: int, rows: int, device: torch.device) -> Tensor:
    return torch.full((1, 1), 2 * checksum + 1, dtype=torch.int32, device=device).expand(rows, 1)


def of_queries(checksum: int, q: Tensor, tags: Tensor | None) -> Tensor:
    """Each query's fingerprint. ``tags`` broadcast to ``[batch, heads]``, and join the checksum."""
    batch, heads, queries, head_dim = q.shape
    rows, directions = batch * heads * queries, _directions(head_dim, q.device).tensor
    prints = q.new_empty((rows, QUERY_WORDS), dtype=torch.int32)
    if launching.runs_on(q):
        columns = launching.power_of_two(head_dim)
        block_rows = max(_TILE // columns, 1)
        spread = prints if tags is None else tags.expand(batch, heads)
        launching.launch(
            "fingerprint.take",
            (-(-rows // block_rows),),
            *(prints, q, directions, spread, *q.stride(), *spread.stride()),
            *(checksum, rows, heads, queries),
            HEAD_DIM=head_dim,
            TAGGED=tags is not None,
            ROWS=block_rows,
            COLUMNS=columns,
        )
        return prints
    if tags is None:
        prints[:, 0] = 2 * checksum + 1
    else:
        own = tags.long()[..., None] + checksum
        prints.view(batch, heads, queries, -1)[..., 0] = (own ^ own >> 31 ^ own >> 62) << 1 | 1
    flat, floats = q.reshape(rows, 1, head_dim).float(), prints.view(torch.float32)
    floats[:, 1:2] = torch.linalg.vector_norm(flat, dim=2)
    floats[:, 2:] = (flat * directions).sum(2)  # autocast and TF32 would round a matrix product
    return prints


def compared(prints: Tensor, lse: Tensor, tolerance: float, fault: Tensor) -> Tensor:
    """One fingerprint for each row of ``[ranks, rows, words]``. It writes to ``lse`` and ``fault``.

    ``lse`` is the first rank's, and ``fault`` keeps the largest that it has been given.
    """
    count, rows, words = prints.shape
    if launching.runs_on(prints):
        result, levels = prints.new_empty(rows, words), launching.power_of_two(count)
        block_rows = max(_TILE // (QUERY_WORDS * max(levels, 4)), 1)
        launching.launch(
            "fingerprint.compare",
            (-(-rows // block_rows),),
            *(result, lse, fault, prints, prints.stride(0), count, rows, tolerance),
            WORDS=words,
            OTHER_QUERIES=OTHER_QUERIES,
            OTHER_SETTINGS=OTHER_SETTINGS,
            ROWS=block_rows,
            LEVELS=levels,
        )
        return result
    first = prints[..., 0]
    if prints.is_cpu and torch.equal(prints[1:], prints[:-1]) and (first & 1).all():
        return prints[0]
    was_far = (first == OTHER_QUERIES).any(0)
    is_unlike = (first == OTHER_SETTINGS).any(0) | (first != first[0]).any(0) & ~was_far
    floats = prints.view(torch.float32)[..., 1:]
    allowed = tolerance * floats[..., :1].amax(0)
    is_far = was_far | ((floats - floats[0]).abs() > allowed).any(2).any(0)
    faults = (is_far * OTHER_QUERIES).masked_fill(is_unlike, OTHER_SETTINGS)
    result, is_faulty = prints[0].clone(), faults > 0
    result[:, 0] = faults.where(is_faulty, first[0])
    lse.masked_fill_(is_faulty, math.nan)
    fault.clamp_(min=faults.amax())
    return result


@lru_cache(maxsize=16)
@_compat.outside_modes
def _directions(head_dim: int, device: torch.device) -> Uploaded:
    """Of variance 1, so that a difference projects to about its own norm."""
    directions = torch.empty(2, head_dim, dtype=torch.float32, device="cpu")
    directions.uniform_(-(3**0.5), 3**0.5, generator=torch.Generator("cpu").manual_seed(0))
    return Uploaded(directions, device)
