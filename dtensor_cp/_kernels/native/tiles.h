// Which keys the rows of a panel see, and what forward and backward share.
//
// Note [Rows in lanes]
// Each lane of a vector belongs to one query, and a *panel* is two vectors. Scores are formed
// transposed, so the softmax needs no sum across lanes, a mask is a comparison, and only the rows'
// tensors are ever transposed: once for a *block* of rows, whatever number of tiles it meets.
#pragma once

#include "tensors.h"

constexpr Index KEYS = 128;  // in a block of keys
constexpr Index PAD = 16;  // between rows, so that a column does not fall into one set of the cache

enum Kind : Index { FULL, CAUSAL, RAGGED };

// A row of `backend._TileTable.tiles`.
struct Tile {
    Index top, bottom, left, right, batch;  // a batch of -1 stands for all
    Kind kind;
    Index first_span;  // if ragged: where its rows start in `spans`
};

struct Span {
    Index start, stop;
};

// Every `count`-th block of keys. See Note [Rounds].
struct Hand {
    Index first = 0, count = 1;
};

struct Attention {
    const Tile* tiles;
    Index tile_count;
    const Span* spans;
    const Index* slots;  // where each key is stored; null if they are in order
    Index slot_count, threads;
    double scale;
    Tensor q, k, v, out, lse;

    Index block_rows() const {
        return least(q.size[3] + v.size[3] > 256 ? 256 : 512, whole_panels(q.size[2]));
    }
    Index block_keys() const { return least(KEYS, whole_panels(k.size[2])); }
    Index blocks() const { return (q.size[2] + block_rows() - 1) / block_rows(); }
    Index slot(Index key) const { return slots ? slots[key] : key; }
    Index group() const { return q.size[1] / k.size[1]; }

    bool fits() const {
        for (const Tile* tile = tiles; tile < tiles + tile_count; tile++)
            if (tile->bottom > q.size[2] || tile->right > k.size[2] || tile->batch >= q.size[0])
                return false;
        return fit_together(q, k, v) && out.is_like(q, v.size[3]) && lse.is_like(q, 1) &&
               lse.dtype == FLOAT32 && (!slots || slot_count == k.size[2]);
    }
};

// The keys that each row of a panel sees in one tile.
struct Sight {
    alignas(64) int32_t start[PANEL], stop[PANEL];
    Span any, every;  // what any row sees, and what every row does

    void set(const Tile& tile, const Span* spans, Index first_row) {
        any = {tile.right, tile.left}, every = {tile.left, tile.right};
        for (Index i = 0; i < PANEL; i++) {
            Index row = first_row + i - tile.top;
            Span seen = {tile.left, tile.kind == CAUSAL ? tile.left + row + 1 : tile.right};
            if (row < 0 || row >= tile.bottom - tile.top)
                seen = {0, 0};
            else if (tile.kind == RAGGED)
                seen = spans[tile.first_span + row];
            start[i] = seen.start, stop[i] = seen.stop;
            every = {most(every.start, seen.start), least(every.stop, seen.stop)};
            if (seen.start < seen.stop)
                any = {least(any.start, seen.start), most(any.stop, seen.stop)};
        }
    }

    // The score, or -inf where the key is hidden.
    INLINE Floats masked(Floats score, Index key, int half) const {
        if (key >= every.start && key < every.stop) return score;
        Ints first = *(const Ints*)(start + half * LANES),
             end = *(const Ints*)(stop + half * LANES);
        return ((int32_t(key) >= first) & (int32_t(key) < end)) ? score : all(-INFINITY);
    }
};

// The part of a span within a block of keys, counted from the block's start.
INLINE Span within(Span span, Span block) {
    return {most(span.start, block.start) - block.start,
            least(span.stop, block.stop) - block.start};
}

// Walks over one block of rows of one head, with a copy of the keys and values at hand.
class Walker {
   public:
    Scratch scratch;

   protected:
    const Attention& call;
    const Index size, value_size, k_row, v_row, token_row;
    const float scale;
    float *const keys, *const values, *const tokens;
    Sight* const sights;
    Index b, h, kv_h, top, bottom;

    explicit Walker(const Attention& call)
        : call(call),
          size(call.q.size[3]),
          value_size(call.v.size[3]),
          k_row(whole_panels(size) + PAD),
          v_row(whole_panels(value_size) + PAD),
          token_row(most(k_row, v_row)),
          scale(call.scale),
          keys(scratch.floats(call.block_keys() * k_row)),
          values(scratch.floats(call.block_keys() * v_row)),
          tokens(scratch.floats(PANEL * token_row)),
          sights((Sight*)scratch.floats(call.block_rows() / PANEL * sizeof(Sight) / 4)) {}

    // Narrows the block to the rows that tiles cover, and tells whether there are any.
    bool enter(Index batch, Index head, Index block) {
        b = batch, h = head, kv_h = head / call.group();
        top = block * call.block_rows(), bottom = top + call.block_rows();
        Span covered = {bottom, top};
        for (const Tile* tile = call.tiles; tile < call.tiles + call.tile_count; tile++)
            if (meets(*tile))
                covered = {least(covered.start, tile->top), most(covered.stop, tile->bottom)};
        top = most(top, covered.start), bottom = least(bottom, covered.stop);
        return top < bottom;
    }

    // Calls visit(rows, block of keys) with `keys`, `values` and `sights` set. Rows count from
    // `top`.
    template <class Visit>
    INLINE void for_each_block(Visit visit, Hand hand = {}) {
        for (const Tile* tile = call.tiles; tile < call.tiles + call.tile_count; tile++) {
            if (!meets(*tile)) continue;
            Span rows = within({tile->top, tile->bottom}, {top, bottom}),
                 seen = {tile->right, tile->left};
            for (Index p = rows.start / PANEL; p * PANEL < rows.stop; p++) {
                sights[p].set(*tile, call.spans, top + p * PANEL);
                seen = {least(seen.start, sights[p].any.start),
                        most(seen.stop, sights[p].any.stop)};
            }
            // Hands must agree on where blocks start, whatever their rows see.
            Index origin = hand.count > 1 ? seen.start / KEYS * KEYS : seen.start;
            for (Index edge = origin; edge < seen.stop; edge += KEYS) {
                Span block = {most(edge, seen.start), least(edge + KEYS, seen.stop)};
                if (block.start >= block.stop || edge / KEYS % hand.count != hand.first) continue;
                for (Index key = block.start; key < block.stop; key++) {
                    if (key + AHEAD < seen.stop) {
                        call.k.prefetch(b, kv_h, call.slot(key + AHEAD));
                        call.v.prefetch(b, kv_h, call.slot(key + AHEAD));
                    }
                    call.k.read(b, kv_h, call.slot(key), keys + (key - block.start) * k_row);
                    call.v.read(b, kv_h, call.slot(key), values + (key - block.start) * v_row);
                }
                prepare_keys(block.stop - block.start);
                visit(rows, block);
            }
        }
    }

    virtual void prepare_keys(Index count) {}

    // For both passes: backward's scores must match the lse bit for bit.
    template <Index ROW>
    void score_keys(const float* queries, Span seen, float* scores) const {
        product(seen.start, seen.stop, size, {keys, k_row, 1}, {queries, PANEL},
                [=](Index j, int half, Floats score) {
                    vector_at(scores + j * ROW + half * LANES) = score;
                });
    }

    // A tensor's rows lie in lanes as [panel][padded width][PANEL].
    float* new_lanes(Index width) {
        return scratch.floats(call.block_rows() * whole_panels(width));
    }
    static INLINE float* panel_of(float* lanes, Index p, Index width) {
        return lanes + p * PANEL * whole_panels(width);
    }
    Index rows_in(Index p) const { return least(PANEL, bottom - top - p * PANEL); }
    float* token(Index i) const { return tokens + i * token_row; }

    // Reads a panel's rows, times a factor, into `tokens` and from there into lanes.
    void read_panel(const Tensor& tensor, Index p, float factor, float* lanes) {
        Index width = whole_panels(tensor.size[3]);
        for (Index i = 0, row = top + p * PANEL; i < rows_in(p); i++, row++) {
            if (row + AHEAD < bottom) tensor.prefetch(b, h, row + AHEAD);
            tensor.read(b, h, row, token(i));
            if (factor != 1) multiply(token(i), width, factor);
        }
        transpose(tokens, token_row, PANEL, width, lanes, PANEL);
    }

    void to_tokens(const float* lanes, Index width) {
        transpose(lanes, PANEL, whole_panels(width), PANEL, tokens, token_row);
    }

    static constexpr Index AHEAD = 8;

   private:
    bool meets(const Tile& tile) const {
        return tile.top < bottom && tile.bottom > top && (tile.batch < 0 || tile.batch == b);
    }
};
