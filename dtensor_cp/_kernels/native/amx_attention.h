// Forward and backward for bf16, with their products on AMX. See Note [Pairs].
#pragma once

#include "amx_products.h"
#include "backward.h"
#include "forward.h"

constexpr Index BY_KEY = KEYS + PAD;  // a row of transposed keys or values

INLINE Span in_panels(Span span) { return {span.start / PANEL * PANEL, whole_panels(span.stop)}; }

// Multiplies some of a block's keys or values with a panel of rows. It overwrites whole panels.
inline void meet_rows(const float* tokens, Index token_row, Span seen, const float* lanes,
                      Index depth, float* to, Index to_row) {
    const auto [first, stop] = in_panels(seen);
    amx_product<false>(stop - first, depth, {tokens + first * token_row, token_row, PANEL},
                       {lanes, PANEL, PANEL * PANEL}, to + first * to_row, to_row);
}

// A scaled query would be no bf16, so the scores are scaled in its place.
inline void score_on_amx(const float* keys, Index key_row, Span seen, const float* queries,
                         Index size, float scale, float* scores, Index row) {
    meet_rows(keys, key_row, seen, queries, size, scores, row);
    for (Index j = seen.start; j < seen.stop; j++)
        UNROLLED (half, 2) vector_at(scores + j * row + half * LANES) *= scale;
}

// Adds to a panel's sums the keys or values that it sees, times their weights.
template <int PARTS>
void add_weighted(const float* transposed, Index width, const float* weights, Index row, Span seen,
                  float* parts, float* sums) {
    constexpr Index APART = LANES * PANEL;
    auto weight = [&](Index j, int half) {
        bool is_seen = j >= seen.start && j < seen.stop;
        return is_seen ? vector_at(weights + j * row + half * LANES) : Floats{};
    };
    const auto [first, stop] = in_panels(seen);
    float* to = parts;
    for (Index edge = first; edge < stop; edge += PANEL, to += PARTS * APART)
        for (Index k = 0; k < LANES; k++)
            UNROLLED (half, 2)
                write_pairs<PARTS>(weight(edge + k, half), weight(edge + k + LANES, half),
                                   to + k * PANEL + half * LANES, APART);
    amx_product<true, 1, PARTS>(width, stop - first, {transposed + first, BY_KEY, PANEL},
                                {parts, PANEL, PARTS * APART, APART}, sums, PANEL);
}

class AmxForward : public Forward {
   public:
    explicit AmxForward(const Attention& call)
        : Forward(call),
          transposed_values(scratch.floats(whole_panels(value_size) * BY_KEY)),
          parts(scratch.floats(PARTS * KEYS / 2 * PANEL)) {}

   private:
    static constexpr int PARTS = 3;  // so that the output is rounded only once

    AmxShapes shapes;
    float *const transposed_values, *const parts;

    void load_queries(Index p) override {
        read_panel(call.q, p, 1, panel_of(queries, p, size));
        pair_down(panel_of(queries, p, size), size);
    }

    void prepare_keys(Index count) override {
        pair_across(keys, k_row, count, size);
        pair_transposed(values, v_row, count, value_size, transposed_values, BY_KEY);
    }

    void score(Index p, Span seen) override {
        score_on_amx(keys, k_row, seen, panel_of(queries, p, size), size, scale, weights, PANEL);
    }

    void add_values(Index p, Span seen, const Floats (&decay)[2]) override {
        float* own = panel_of(sums, p, value_size);
        for (Index d = 0; d < value_size; d++)
            UNROLLED (half, 2) vector_at(own + d * PANEL + half * LANES) *= decay[half];
        add_weighted<PARTS>(transposed_values, value_size, weights, PANEL, seen, parts, own);
    }
};

class AmxBackward : public Backward {
   public:
    explicit AmxBackward(const Round& round)
        : Backward(round),
          transposed_keys(scratch.floats(whole_panels(size) * BY_KEY)),
          parts(scratch.floats(PARTS * KEYS / 2 * PANEL)) {}

   private:
    static constexpr int PARTS = 2;  // 16 bits, where the saved output has 8

    AmxShapes shapes;
    float *const transposed_keys, *const parts;

    void load_rows(Index p) override {
        float* grad = panel_of(upstream, p, value_size);
        load_paired(call.q, p, panel_of(queries, p, size), query_rows);
        load_paired(grads.grad_out, p, grad, upstream_rows);
        // A diagonal of the same product as the weights' gradients, so that they cancel exactly.
        Index row = whole_panels(value_size);
        memset(outputs, 0, PANEL * row * sizeof(float));
        for (Index i = 0; i < rows_in(p); i++)
            call.out.read(b, h, top + p * PANEL + i, outputs + i * row);
        pair_across(outputs, row, PANEL, value_size);
        meet_rows(outputs, row, {0, PANEL}, grad, value_size, parts, PANEL);
        for (Index i = 0; i < PANEL; i++) pulls[p * PANEL + i] = parts[i * PANEL + i];
    }

    void load_paired(const Tensor& tensor, Index p, float* lanes, float* rows) {
        read_panel(tensor, p, 1, lanes);
        pair_down(lanes, tensor.size[3]);
        keep_tokens(p, tensor.size[3], rows);
        for (Index d = 0; d < tensor.size[3]; d += PANEL)
            pair_down(rows + d * block_rows + p * PANEL * PANEL, PANEL);
    }

    void prepare_keys(Index count) override {
        pair_transposed(keys, k_row, count, size, transposed_keys, BY_KEY);
        pair_across(keys, k_row, count, size);
        pair_across(values, v_row, count, value_size);
    }

    void score(Index p, Span seen, float* weights) override {
        score_on_amx(keys, k_row, seen, panel_of(queries, p, size), size, scale, weights, ROW);
    }

    void add_to_queries(Index p, Span seen, const float* weights, float* d_scores) override {
        meet_rows(values, v_row, seen, panel_of(upstream, p, value_size), value_size, d_scores,
                  ROW);
        for (Index j = seen.start; j < seen.stop; j++)
            UNROLLED (half, 2) {
                Index at = j * ROW + half * LANES;
                Floats pull = vector_at(pulls + p * PANEL + half * LANES);
                vector_at(d_scores + at) =
                    vector_at(weights + at) * (vector_at(d_scores + at) - pull);
            }
        add_weighted<PARTS>(transposed_keys, size, d_scores, ROW, seen, parts,
                            panel_of(dq, p, size));
    }

    void add_to_keys(Index band, Span rows, Span seen) override {
        add_to(dv, v_row, value_size, weights, 1, upstream_rows, band, rows, seen);
        add_to(dk, k_row, size, d_scores, scale, query_rows, band, rows, seen);
    }

    // Whole panels take part. Rows outside the tile become zeros, since they may hold a NaN.
    void add_to(float* total, Index row, Index width, float* by_key, float factor,
                const float* by_row, Index band, Span rows, Span seen) {
        const auto [first, stop] = in_panels(seen);
        Ints lanes;
        for (int i = 0; i < LANES; i++) lanes[i] = i;
        auto is_inside = [&](Ints at) { return (at >= int(rows.start)) & (at < int(rows.stop)); };
        for (Index j = first; j < stop; j++)
            for (Index edge = band; edge < rows.stop; edge += PANEL) {
                float* at = by_key + j * ROW + edge - band;
                Floats x[2] = {};
                if (j >= seen.start && j < seen.stop)
                    UNROLLED (half, 2)
                        x[half] = is_inside(lanes + int(edge + half * LANES))
                                      ? vector_at(at + half * LANES) * factor
                                      : Floats{};
                write_pairs<PARTS>(x[0], x[1], at, LANES);
            }
        for (Index d = 0; d < width; d += PANEL) {
            const float* right = by_row + d * block_rows + band * PANEL;
            if (rows.start % PANEL || rows.stop % PANEL) right = only(rows, band, right);
            amx_product<true, PARTS>(stop - first, rows.stop - band,
                                     {by_key + first * ROW, ROW, PANEL, LANES},
                                     {right, PANEL, PANEL * PANEL}, total + first * row + d, row);
        }
    }

    const float* only(Span rows, Index band, const float* pairs) {
        auto is_inside = [&](Index row) { return row >= rows.start && row < rows.stop; };
        for (Index edge = band; edge < rows.stop; edge += PANEL)
            for (Index row = edge; row < edge + LANES; row++) {
                uint32_t kept = is_inside(row) * ~UPPER_HALF | is_inside(row + LANES) * UPPER_HALF;
                UNROLLED (half, 2) {
                    Index at = (row - band) * PANEL + half * LANES;
                    vector_at(parts + at) = Floats(Bits(vector_at(pairs + at)) & kept);
                }
            }
        return parts;
    }
};
