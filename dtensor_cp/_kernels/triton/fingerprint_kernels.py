# mypy: allow-untyped-defs, allow-incomplete-defs
"""The kernels of Note [Fingerprints]. `_decode/fingerprints.py` has each in plain ops too."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["checksum", "rows", "heads", "queries"])
def take(
    prints,
    q,
    directions,
    tags,
    q_batch,
    q_head,
    q_query,
    q_column,
    tags_batch,
    tags_head,
    checksum,
    rows,
    heads,
    queries,
    HEAD_DIM: tl.constexpr,
    TAGGED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.arange(0, COLUMNS)[None, :]
    is_row, is_column = row < rows, column < HEAD_DIM
    batch, head = row // queries // heads, row // queries % heads
    word = tl.full([ROWS], 0, tl.int64) + checksum
    if TAGGED:
        word += tl.load(tags + batch * tags_batch + head * tags_head, is_row, 0).to(tl.int64)
    word = (word ^ word >> 31 ^ word >> 62) << 1 | 1
    tl.store(prints + 4 * row, word.to(tl.int32), is_row)

    start = batch * q_batch + head * q_head + row % queries * q_query
    own = tl.load(q + start[:, None] + column * q_column, is_row[:, None] & is_column, 0)
    own = own.to(tl.float32)
    norm = tl.sqrt(tl.sum(own * own, 1))
    tl.store(prints + 4 * row + 1, norm.to(tl.int32, bitcast=True), is_row)
    for i in tl.static_range(2):
        along = tl.sum(own * tl.load(directions + i * HEAD_DIM + column, is_column, 0), 1)
        tl.store(prints + 4 * row + 2 + i, along.to(tl.int32, bitcast=True), is_row)


@triton.jit(do_not_specialize=["count", "rows"])
def compare(
    result,
    lse,
    fault,
    prints,
    stride,
    count,
    rows,
    tolerance,
    WORDS: tl.constexpr,
    OTHER_QUERIES: tl.constexpr,
    OTHER_SETTINGS: tl.constexpr,
    ROWS: tl.constexpr,
    LEVELS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    level = tl.minimum(tl.arange(0, LEVELS), count - 1).to(tl.int64)  # spare ones repeat the last
    is_row, own = row < rows, prints + WORDS * row
    everyone = own[None, :] + level[:, None] * stride
    first, words = tl.load(own, is_row, 0), tl.load(everyone, is_row[None, :], 0)
    is_far = (words == OTHER_QUERIES).to(tl.int32)
    is_unlike = (words != first[None, :]) & (tl.max(is_far, 0) == 0)[None, :]
    faults = (is_unlike | (words == OTHER_SETTINGS)).to(tl.int32) * OTHER_SETTINGS
    for i in tl.static_range(1, WORDS):
        kept = tl.load(own + i, is_row, 0)
        tl.store(result + WORDS * row + i, kept, is_row)
        floats = tl.load(everyone + i, is_row[None, :], 0).to(tl.float32, bitcast=True)
        if i == 1:
            allowed = tolerance * tl.max(floats, 0)
        distance = tl.abs(floats - kept.to(tl.float32, bitcast=True)[None, :])
        is_far |= (distance > allowed[None, :]).to(tl.int32)
    worst = tl.max(tl.maximum(faults, is_far * OTHER_QUERIES), 0)
    tl.store(result + WORDS * row, tl.where(worst > 0, worst, first), is_row)
    tl.store(lse + row, tl.full([ROWS], float("nan"), tl.float32), worst > 0)
    if tl.max(worst, 0) > 0:
        tl.atomic_max(fault, tl.max(worst, 0))
