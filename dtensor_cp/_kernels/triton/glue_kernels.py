# mypy: allow-untyped-defs, allow-incomplete-defs
"""The kernels that `glue` launches. A program takes ``ROWS`` (token, head) pairs of one box."""

import triton
import triton.language as tl

BOX: tl.constexpr = tl.constexpr(13)  # numbers in a row of a table of boxes


@triton.jit
def _own_box(boxes, count):
    """The last box whose first program is not after this one."""
    low, high = tl.full([], 0, tl.int32), count
    while high - low > 1:
        middle = (low + high) // 2
        is_before = tl.load(boxes + middle * BOX) <= tl.program_id(0)
        low, high = tl.where(is_before, middle, low), tl.where(is_before, high, middle)
    return boxes + low * BOX


@triton.jit
def _pairs(box, ROWS: tl.constexpr):
    """The program's heads and tokens within the box, and which of them exist."""
    heads, tokens = tl.load(box + 4).to(tl.int32), tl.load(box + 6).to(tl.int32)
    number = (tl.program_id(0) - tl.load(box).to(tl.int32)) * ROWS + tl.arange(0, ROWS)
    return number % heads, number // heads, number // heads < tokens


@triton.jit
def _in_tensor(box, head, token, strides):
    batch, head, token = tl.load(box + 2), tl.load(box + 3) + head, tl.load(box + 5) + token
    return batch * strides[0] + head * strides[1] + token * strides[2]


@triton.jit
def _in_flat(place, head, token, UNIT: tl.constexpr):
    """A place counts in units, so that the compiler knows its alignment."""
    return (tl.load(place) + head * tl.load(place + 1) + token * tl.load(place + 2)) * UNIT


@triton.jit
def _parts_so_far(counts, counted_at, is_row):
    """See Note [Lazy sums]. A plain sum has its total in ``value``, and passes that for all."""
    if counts.dtype.element_ty != tl.int8:
        return is_row.to(tl.int8)
    else:
        return tl.load(counts + counted_at, is_row, 0)


@triton.jit
def _total_so_far(value, wide, at, parts, is_cell):
    total = tl.load(value + at, is_cell & (parts == 1)[:, None], 0).to(tl.float32)
    return total + tl.load(wide + at, is_cell & (parts == 2)[:, None], 0).to(tl.float32)


@triton.jit
def _store_total(value, wide, at, parts, is_cell, total):
    tl.store(value + at, total, is_cell)
    if wide.dtype != value.dtype:
        tl.store(wide + at, total, is_cell & (parts > 0)[:, None])


@triton.jit
def _count_part(counts, counted_at, parts, is_row):
    tl.debug_barrier()  # several threads read each count and each lse, and one writes it
    if counts.dtype.element_ty == tl.int8:
        tl.store(counts + counted_at, tl.minimum(parts + 1, 2), is_row)


@triton.jit
def _merged_lse(first, second):
    """With the share of each. ``second`` is not -inf."""
    top = tl.maximum(first, second)
    kept, added = tl.exp(first - top), tl.exp(second - top)
    return top + tl.log(kept + added), kept / (kept + added), added / (kept + added)


@triton.jit(do_not_specialize=["count"])
def copy(
    boxes,
    count,
    tensors,
    strides,
    flats,
    SIZES: tl.constexpr,
    UNITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTHS: tl.constexpr,
    PACK: tl.constexpr,
):
    box = _own_box(boxes, count)
    head, token, is_row = _pairs(box, ROWS)
    is_real = tl.load(box + 5) + token >= 0
    for i in tl.static_range(len(tensors)):
        if tl.load(box + 1) == i:
            column = tl.arange(0, COLUMNS[i])[None, :]
            there = _in_tensor(box, head, token, strides[i])[:, None] + column * strides[i][3]
            here = _in_flat(box + 7, head, token, UNITS[i])[:, None] + column
            is_cell = (is_row & is_real)[:, None] & (column < SIZES[i])
            if PACK:
                values = tl.load(tensors[i] + there, is_cell, 0)
                tl.store(flats[i] + here, values, is_row[:, None] & (column < WIDTHS[i]))
            else:
                tl.store(tensors[i] + there, tl.load(flats[i] + here, is_cell), is_cell)


@triton.jit(do_not_specialize=["count"])
def add(
    boxes,
    count,
    places,
    sums,
    strides,
    flats,
    SIZES: tl.constexpr,
    UNITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Boxes are disjoint, and each lists the places of its parts: no atomics, and a fixed order."""
    box = _own_box(boxes, count)
    head, token, is_row = _pairs(box, ROWS)
    for i in tl.static_range(len(sums)):
        if tl.load(box + 1) == i:
            column = tl.arange(0, COLUMNS[i])[None, :]
            at = _in_tensor(box, head, token, strides[i][0])[:, None] + column * strides[i][0][3]
            counted_at = _in_tensor(box, head, token, strides[i][1])
            is_cell = is_row[:, None] & (column < SIZES[i])
            parts = _parts_so_far(sums[i][2], counted_at, is_row)
            total = _total_so_far(sums[i][0], sums[i][1], at, parts, is_cell)
            place = tl.load(box + 7)
            while place < tl.load(box + 8):
                here = _in_flat(places + 3 * place, head, token, UNITS[i])[:, None] + column
                total += tl.load(flats[i] + here, is_cell, 0).to(tl.float32)
                place += 1
            _store_total(sums[i][0], sums[i][1], at, parts, is_cell, total)
            _count_part(sums[i][2], counted_at, parts, is_row)


@triton.jit(do_not_specialize=["count"])
def merge(
    boxes,
    count,
    out,
    strides,
    lse,
    lse_strides,
    part,
    part_lse,
    LOG_BASE: tl.constexpr,
    SIZES: tl.constexpr,
    UNITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
):
    box = _own_box(boxes, count)
    head, token, is_row = _pairs(box, ROWS)
    column = tl.arange(0, COLUMNS[0])[None, :]
    own_lse = tl.load(part_lse + _in_flat(box + 10, head, token, 1), is_row, float("-inf"))
    is_row = own_lse != float("-inf")
    is_cell = is_row[:, None] & (column < SIZES[0])
    own = tl.load(part + _in_flat(box + 7, head, token, UNITS[0])[:, None] + column, is_cell, 0)
    at = _in_tensor(box, head, token, strides[0])[:, None] + column * strides[0][3]
    counted_at = _in_tensor(box, head, token, strides[1])
    lse += _in_tensor(box, head, token, lse_strides)
    parts = _parts_so_far(out[2], counted_at, is_row)
    own_lse = tl.where(is_row, own_lse * LOG_BASE, 0)
    new_lse, kept, added = _merged_lse(tl.load(lse, is_row, 0), own_lse)
    total = _total_so_far(out[0], out[1], at, parts, is_cell) * kept[:, None]
    _store_total(out[0], out[1], at, parts, is_cell, total + own.to(tl.float32) * added[:, None])
    _count_part(out[2], counted_at, parts, is_row)
    tl.store(lse, new_lse, is_row)


@triton.jit(do_not_specialize=["heads", "tokens"])
def zero_the_rest(
    value,
    counts,
    strides,
    heads,
    tokens,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
):
    """The rows of a lazy sum that got no part. They are rare, so it looks at many at once."""
    blocks = tl.cdiv(tokens, ROWS)
    pair, first = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * ROWS
    value += pair // heads * strides[0][0] + pair % heads * strides[0][1]
    counts += pair // heads * strides[1][0] + pair % heads * strides[1][1]
    token, column = first + tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
    if tl.min(tl.load(counts + token, token < tokens, 1)) == 0:
        for start in range(0, ROWS, STEP):
            own = first + start + tl.arange(0, STEP)
            is_empty = tl.load(counts + own, own < tokens, 1) == 0
            at = own.to(tl.int64)[:, None] * strides[0][2] + column * strides[0][3]
            tl.store(value + at, 0, is_empty[:, None] & (column < SIZE))
