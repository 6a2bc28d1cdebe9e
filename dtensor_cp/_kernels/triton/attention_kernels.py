# mypy: allow-untyped-defs, allow-incomplete-defs
"""Attention in which each row sees one run of keys. Results go straight into the running sums.

A program owns a block of rows, or of keys, and walks over the other side. Its row of the table says
where: the steps in an inner range need no mask, and those on either side are cut to the spans.
Inputs come as tensor descriptors, whose loads give zeros past the end of a dimension.
"""

import triton
import triton.language as tl

from dtensor_cp._kernels.triton.glue_kernels import (
    count_part,
    merged_lse,
    parts_so_far,
    store_total,
    total_so_far,
)

LOG2_E: tl.constexpr = tl.constexpr(1.4426950408889634)


@triton.jit
def _own_block(table, starts, stops, HEADS: tl.constexpr, TOKENS: tl.constexpr):
    """Its batch row, head and first token; its tokens' spans; and the ranges to walk."""
    own = table + tl.program_id(0) // HEADS * 8
    place = tl.load(own), tl.program_id(0) % HEADS, tl.multiple_of(tl.load(own + 1), TOKENS)
    token = tl.load(own + 2) + place[2] + tl.arange(0, TOKENS)
    walk = tl.load(own + 3), tl.load(own + 4), tl.load(own + 5), tl.load(own + 6)
    return place, tl.load(starts + token), tl.load(stops + token), walk


@triton.jit
def _steps(walk, STEP: tl.constexpr, MASKED: tl.constexpr):
    inner = (walk[2] - walk[1]) // STEP
    return tl.cdiv(walk[3] - walk[0], STEP) - inner if MASKED else inner


@triton.jit
def _first_of_step(step, walk, STEP: tl.constexpr, MASKED: tl.constexpr):
    if MASKED:
        first = walk[0] + step * STEP
        return tl.where(first < walk[1], first, first + walk[2] - walk[1])
    else:
        return walk[1] + step * STEP


@triton.jit
def _where_seen(values, start, stop, first, other):
    token = first + tl.arange(0, values.shape[1])[None, :]
    return tl.where((token >= start[:, None]) & (token < stop[:, None]), values, other)


@triton.jit
def _block(tensor, batch, head, first):
    block = tensor.load([batch, head, first, 0])
    return block.reshape(block.shape[2], block.shape[3])


@triton.jit
def _offset(strides, place):
    batch, head, token = place[0].to(tl.int64), place[1].to(tl.int64), place[2].to(tl.int64)
    return batch * strides[0] + head * strides[1] + token * strides[2]


@triton.jit
def _rows(tensor, strides, place, ROWS: tl.constexpr):
    return tensor + _offset(strides, place) + tl.arange(0, ROWS) * strides[2]


@triton.jit
def _add(total, strides, place, is_row, part, kept, SIZE: tl.constexpr):
    """Sets a running sum to ``kept`` times itself, plus ``part``."""
    token, column = tl.arange(0, part.shape[0]), tl.arange(0, part.shape[1])[None, :]
    at = token[:, None] * strides[0][2] + column * strides[0][3]
    value, wide = total[0] + _offset(strides[0], place), total[1] + _offset(strides[0], place)
    counts, is_cell = total[2] + _offset(strides[1], place), is_row[:, None] & (column < SIZE)
    parts = parts_so_far(counts, token, is_row)
    if tl.max(parts) > 0:
        part += total_so_far(value, wide, at, parts, is_cell) * kept
        store_total(value, wide, at, parts, is_cell, part)
    else:
        tl.store(value + at, part, is_cell)
    count_part(counts, token, parts, is_row)


@triton.jit
def forward(
    table, starts, stops, q, k, v, out, out_strides, lse, lse_strides, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    place, start, stop, walk = _own_block(table, starts, stops, HEADS, ROWS)
    batch, kv_head = place[0], place[1] // GROUP
    own_q = _block(q, batch, place[1], place[2])
    scale *= LOG2_E
    top, total = tl.full([ROWS], -1e38, tl.float32), tl.zeros([ROWS], tl.float32)
    columns: tl.constexpr = v.block_shape[3]
    mixed = tl.zeros([ROWS, columns], tl.float32)
    for MASKED in tl.static_range(2):
        for step in range(_steps(walk, KEYS, MASKED)):
            left = _first_of_step(step, walk, KEYS, MASKED)
            scores = tl.dot(own_q, _block(k, batch, kv_head, left).T)
            if MASKED:
                scores = _where_seen(scores, start, stop, left, float("-inf"))
            new_top = tl.maximum(top, tl.max(scores, 1) * scale)
            weights, kept = tl.exp2(scores * scale - new_top[:, None]), tl.exp2(top - new_top)
            total, top = total * kept + tl.sum(weights, 1), new_top
            mixed = tl.dot(
                weights.to(own_q.dtype), _block(v, batch, kv_head, left), mixed * kept[:, None]
            )

    is_row = total != 0
    total, lse = tl.where(is_row, total, 1), _rows(lse, lse_strides, place, ROWS)
    own_lse = tl.where(is_row, (top + tl.log2(total)) / LOG2_E, 0)
    new_lse, kept, added = merged_lse(tl.load(lse, is_row, 0), own_lse)
    mixed *= (added / total)[:, None]
    _add(out, out_strides, place, is_row, mixed, kept[:, None], VALUE_SIZE)
    tl.store(lse, new_lse, is_row)


@triton.jit
def backward_rows(
    table, starts, stops, q, k, v, out, grad_out, lse, lse_strides, grad_lse, grad_lse_strides,
    terms, terms_strides, dq, dq_strides, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """The gradient of q. In ``terms`` it leaves each row's lse in base 2, and its delta."""
    place, start, stop, walk = _own_block(table, starts, stops, HEADS, ROWS)
    batch, kv_head, is_row = place[0], place[1] // GROUP, stop > 0
    own_q, own_grad = (
        _block(q, batch, place[1], place[2]),
        _block(grad_out, batch, place[1], place[2]),
    )
    own_lse = tl.load(_rows(lse, lse_strides, place, ROWS), is_row, 0) * LOG2_E
    delta = tl.sum(_block(out, batch, place[1], place[2]).to(tl.float32) * own_grad, 1)
    if grad_lse is not None:
        delta -= tl.load(_rows(grad_lse, grad_lse_strides, place, ROWS), is_row, 0)
    terms = _rows(terms, terms_strides, place, ROWS)
    tl.store(terms, own_lse, is_row)
    tl.store(terms + terms_strides[3], delta, is_row)
    total = tl.zeros(own_q.shape, tl.float32)
    for MASKED in tl.static_range(2):
        for step in range(_steps(walk, KEYS, MASKED)):
            left = _first_of_step(step, walk, KEYS, MASKED)
            own_k, own_v = _block(k, batch, kv_head, left), _block(v, batch, kv_head, left)
            scores, d_weights = tl.dot(own_q, own_k.T), tl.dot(own_grad, own_v.T)
            weights = tl.exp2(scores * (scale * LOG2_E) - own_lse[:, None])
            if MASKED:
                weights = _where_seen(weights, start, stop, left, 0)
            total = tl.dot((weights * (d_weights - delta[:, None])).to(own_k.dtype), own_k, total)
    _add(dq, dq_strides, place, is_row, total * scale, 1.0, KEY_SIZE)


@triton.jit(do_not_specialize=["keys"])
def backward_keys(
    table, starts, stops, q, k, v, grad_out, terms, dk, dk_strides, dv, dv_strides, keys, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """The gradients of k and v, over all the query heads of their group: no atomics."""
    place, start, stop, walk = _own_block(table, starts, stops, HEADS // GROUP, KEYS)
    batch, kv_head, first = place
    own_k, own_v = _block(k, batch, kv_head, first), _block(v, batch, kv_head, first)
    total_k, total_v = tl.zeros(own_k.shape, tl.float32), tl.zeros(own_v.shape, tl.float32)
    for MASKED in tl.static_range(2):
        for step in range(_steps(walk, ROWS, MASKED) * GROUP):
            top = _first_of_step(step // GROUP, walk, ROWS, MASKED)
            head = kv_head * GROUP + step % GROUP
            own_q, own_grad = _block(q, batch, head, top), _block(grad_out, batch, head, top)
            scores, d_weights = tl.dot(own_k, own_q.T), tl.dot(own_v, own_grad.T)
            weights = tl.exp2(
                scores * (scale * LOG2_E) - terms.load([batch, head, 0, top]).reshape(1, ROWS)
            )
            d_scores = weights * (d_weights - terms.load([batch, head, 1, top]).reshape(1, ROWS))
            if MASKED:  # a row that sees nothing has no terms
                weights = _where_seen(weights, start, stop, top, 0)
                d_scores = _where_seen(d_scores, start, stop, top, 0)
            total_v = tl.dot(weights.to(own_grad.dtype), own_grad, total_v)
            total_k = tl.dot(d_scores.to(own_q.dtype), own_q, total_k)
    is_key = place[2] + tl.arange(0, KEYS) < keys
    _add(dk, dk_strides, place, is_key, total_k * scale, 1.0, KEY_SIZE)
    _add(dv, dv_strides, place, is_key, total_v, 1.0, VALUE_SIZE)
