# mypy: allow-untyped-defs, allow-incomplete-defs
"""The kernels that `decode` launches."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["depth", "rows"])
def merge(
    out,
    lse,
    outs,
    lses,
    depth,
    out_stride,
    lse_stride,
    rows,
    head_dim,
    LOG_BASE: tl.constexpr,
    DOUBLE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LEVELS: tl.constexpr,
):
    """``outs`` and ``lses`` are tuples of buffers, each ``depth`` states deep. One pass."""
    dtype: tl.constexpr = tl.float64 if DOUBLE else tl.float32
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    cell = row[:, None] * head_dim + column[None, :]
    is_row = row < rows
    is_cell = is_row[:, None] & (column < head_dim)[None, :]
    log_base = tl.full([ROWS], LOG_BASE, dtype)

    top = tl.full([ROWS], float("-inf"), dtype)
    total = tl.full([ROWS], 0, dtype)
    mixed = tl.full([ROWS, COLUMNS], 0, dtype)
    for buffer in tl.static_range(len(outs)):
        for first in range(0, depth, LEVELS):
            level = (first + tl.arange(0, LEVELS)).to(tl.int64)[:, None]
            own_lse = tl.load(
                lses[buffer] + level * lse_stride + row, (level < depth) & is_row, float("-inf")
            )
            own_lse = own_lse.to(dtype)
            is_filled = (own_lse != float("-inf"))[:, :, None] & is_cell
            own = tl.load(outs[buffer] + level[:, :, None] * out_stride + cell, is_filled, 0)
            new_top = tl.maximum(top, tl.max(own_lse, 0))
            shift = tl.where(new_top == float("-inf"), 0, new_top)
            kept, weights = tl.exp((top - shift) * log_base), tl.exp((own_lse - shift) * log_base)
            mixed = mixed * kept[:, None] + tl.sum(own.to(dtype) * weights[:, :, None], 0)
            total, top = total * kept + tl.sum(weights, 0), new_top

    total = tl.where(total == 0, 1, total)
    tl.store(out + cell, mixed / total[:, None], is_cell)
    if tl.program_id(1) == 0:
        tl.store(lse + row, top + tl.log(total) / log_base, is_row)


@triton.jit(do_not_specialize=["keys", "split_keys"])
def attend(
    out,
    lse,
    q,
    k,
    v,
    bias,
    k_batch,
    k_head,
    k_key,
    k_column,
    v_batch,
    v_head,
    v_key,
    v_column,
    bias_batch,
    bias_head,
    bias_query,
    bias_key,
    batches,
    kv_heads,
    rows,
    queries,
    keys,
    split_keys,
    scale,
    softcap,
    HEAD_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BIASED: tl.constexpr,
    CAPPED: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    KEY_COLUMNS: tl.constexpr,
    VALUE_COLUMNS: tl.constexpr,
):
    """One split of one KV head's keys, against a block of the ``rows`` queries of its group."""
    row_blocks = (rows + ROWS - 1) // ROWS
    pair = (tl.program_id(0) // row_blocks).to(tl.int64)
    batch, head, split = pair // kv_heads, pair % kv_heads, tl.program_id(1).to(tl.int64)
    row = (tl.program_id(0) % row_blocks * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    column, value_column = tl.arange(0, KEY_COLUMNS)[None, :], tl.arange(0, VALUE_COLUMNS)[None, :]
    is_row = (row < rows)[:, None]
    own_q = tl.load(
        q + (pair * rows + row[:, None]) * HEAD_DIM + column, is_row & (column < HEAD_DIM), 0
    )
    k += batch * k_batch + head * k_head
    v += batch * v_batch + head * v_head
    key = tl.arange(0, KEYS)
    bias_row = bias + batch * bias_batch + (head * rows + row) // queries * bias_head
    bias_row += row % queries * bias_query

    top = tl.full([ROWS], float("-inf"), tl.float32)
    total = tl.full([ROWS], 0, tl.float32)
    mixed = tl.full([ROWS, VALUE_COLUMNS], 0, tl.float32)
    first = tl.program_id(1) * split_keys
    for left in range(first, tl.minimum(first + split_keys, keys), KEYS):
        start, is_read = tl.cast(left, tl.int64), left + key < keys
        is_seen = is_row & is_read[None, :]
        if BIASED:
            added = tl.load(bias_row[:, None] + (start + key) * bias_key, is_seen, float("-inf"))
            is_seen = added != float("-inf")
            is_read = tl.max(is_seen.to(tl.int32), 0) > 0
        at = key[:, None] * k_key + column * k_column
        own_k = tl.load(k + start * k_key + at, is_read[:, None] & (column < HEAD_DIM), 0)
        scores = tl.dot(own_q, tl.trans(own_k), input_precision="ieee") * scale
        if CAPPED:  # tanh, from an exponential that cannot overflow
            decay = tl.exp(-2 * tl.abs(scores) / softcap)
            scores = tl.where(scores < 0, -softcap, softcap) * (1 - decay) / (1 + decay)
        if BIASED:
            scores += added.to(tl.float32)
        scores = tl.where(is_seen, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        shift = tl.where(new_top == float("-inf"), 0, new_top)
        kept, weights = tl.exp(top - shift), tl.exp(scores - shift[:, None])
        is_value = is_read[:, None] & (value_column < VALUE_DIM)
        at = key[:, None] * v_key + value_column * v_column
        own_v = tl.load(v + start * v_key + at, is_value, 0)
        mixed *= kept[:, None]
        mixed += tl.dot(weights.to(own_v.dtype), own_v, input_precision="ieee")
        total, top = total * kept + tl.sum(weights, 1), new_top

    total = tl.where(total == 0, 1, total)
    place = (split * batches * kv_heads + pair) * rows + row
    is_cell = is_row & (value_column < VALUE_DIM)
    tl.store(out + place[:, None] * VALUE_DIM + value_column, mixed / total[:, None], is_cell)
    tl.store(lse + place, top + tl.log(total), row < rows)
