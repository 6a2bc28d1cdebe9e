// Adds the tiles' gradients to running totals.
//
// Note [Rounds]
// All rows of a group of heads add to the same keys, so they are one task. If that leaves threads
// idle, its blocks of rows and of keys are each dealt into n hands. In round r of n, the rows of
// hand i meet the keys of hand i + r. So no two tasks write to one place, and none needs a copy.
#pragma once

#include "tiles.h"

struct Gradients {
    Attention attention;  // its lse is finite
    Tensor grad_out, grad_lse, dq, dk, dv;

    bool fits() const {
        const Attention& call = attention;
        return call.fits() && grad_out.is_like(call.q, call.v.size[3]) &&
               (!grad_lse.data || grad_lse.is_total_for(call.lse)) && dq.is_total_for(call.q) &&
               dk.is_total_for(call.k) && dv.is_total_for(call.v);
    }
};

struct Round {
    const Gradients& grads;
    Index number, hands;
};

class Backward : public Walker {
   public:
    explicit Backward(const Round& round)
        : Walker(round.grads.attention),
          round(round),
          grads(round.grads),
          block_rows(call.block_rows()),
          queries(new_lanes(size)),
          upstream(new_lanes(value_size)),
          dq(new_lanes(size)),
          query_rows(new_lanes(size)),
          upstream_rows(new_lanes(value_size)),
          outputs(scratch.floats(PANEL * whole_panels(value_size))),
          lses(scratch.floats(block_rows)),
          pulls(scratch.floats(block_rows)),
          weights(scratch.floats(call.block_keys() * ROW)),
          d_scores(scratch.floats(call.block_keys() * ROW)),
          dk(scratch.floats(call.block_keys() * k_row)),
          dv(scratch.floats(call.block_keys() * v_row)) {}

    template <class Worker>
    static Status run_rounds(const Gradients& grads) {
        const Attention& call = grads.attention;
        Index groups = call.k.size[0] * call.k.size[1], hands = 1;
        if (groups && call.q.size[2]) {
            Index blocks = least(call.blocks() * call.group(), call.k.size[2] / KEYS);
            hands = most(1, least(call.threads / groups, blocks));
        }
        Status status = DONE;
        for (Index number = 0; number < hands && status == DONE; number++)
            status = run_tasks<Worker>(Round{grads, number, hands}, groups * hands, call.threads);
        return status;
    }

    void run(Index task) {
        Index hand = task % round.hands, group = task / round.hands;
        Index batch = group / call.k.size[1], first_head = group % call.k.size[1] * call.group();
        Hand of_keys = {(hand + round.number) % round.hands, round.hands};
        for (Index i = hand; i < call.blocks() * call.group(); i += round.hands) {
            if (!enter(batch, first_head + i % call.group(), i / call.group())) continue;
            for (Index p = 0; rows_in(p) > 0; p++) load(p);
            for_each_block([&](Span rows, Span keys) { add_block(rows, keys); }, of_keys);
            for (Index p = 0; rows_in(p) > 0; p++) store(p);
        }
    }

   protected:
    // The keys' gradients are summed over a band of several panels at once.
    static constexpr Index BAND = 64, ROW = BAND + PAD;

    const Round& round;
    const Gradients& grads;
    const Index block_rows;
    float *const queries, *const upstream, *const dq;  // in lanes
    float *const query_rows, *const upstream_rows;     // as [size / PANEL][row][PANEL]
    float *const outputs, *const lses, *const pulls;
    float *const weights, *const d_scores, *const dk, *const dv;

    // Also sets the rows' `pulls`: the output times its gradient.
    virtual void load_rows(Index p) {
        read_panel(call.q, p, scale, panel_of(queries, p, size));
        keep_tokens(p, size, query_rows);
        float* grad = panel_of(upstream, p, value_size);
        read_panel(grads.grad_out, p, 1, grad);
        keep_tokens(p, value_size, upstream_rows);
        read_panel(call.out, p, 1, outputs);
        // Summed as `product` does, so that the score of a row's only key gets no gradient at all.
        Floats pull[2] = {};
        for (Index at = 0; at < value_size * PANEL; at += PANEL)
            UNROLLED (half, 2)
                pull[half] +=
                    vector_at(outputs + at + half * LANES) * vector_at(grad + at + half * LANES);
        memcpy(pulls + p * PANEL, pull, sizeof pull);
    }

    virtual void score(Index p, Span seen, float* weights) {
        score_keys<ROW>(panel_of(queries, p, size), seen, weights);
    }

    // Also sets `d_scores`.
    virtual void add_to_queries(Index p, Span seen, const float* weights, float* d_scores) {
        const auto [first, stop] = seen;
        const float* pull = pulls + p * PANEL;
        product(first, stop, value_size, {values, v_row, 1},
                {panel_of(upstream, p, value_size), PANEL},
                [=](Index j, int half, Floats d_weight) {
                    Index at = j * ROW + half * LANES;
                    vector_at(d_scores + at) =
                        vector_at(weights + at) * (d_weight - vector_at(pull + half * LANES));
                });
        float* dq = panel_of(this->dq, p, size);
        product(0, size, stop - first, {keys + first * k_row, 1, k_row},
                {d_scores + first * ROW, ROW}, [=](Index d, int half, Floats part) {
                    vector_at(dq + d * PANEL + half * LANES) += part;
                });
    }

    virtual void add_to_keys(Index band, Span rows, Span seen) {
        add_to(dv, v_row, value_size, weights + rows.start - band, upstream_rows, rows, seen);
        add_to(dk, k_row, size, d_scores + rows.start - band, query_rows, rows, seen);
    }

    void keep_tokens(Index p, Index width, float* rows) {
        for (Index d = 0; d < width; d += PANEL)
            for (Index i = 0; i < PANEL; i++)
                memcpy(rows + d * block_rows + (p * PANEL + i) * PANEL, token(i) + d,
                       PANEL * sizeof(float));
    }

   private:
    void load(Index p) {
        memset(panel_of(dq, p, size), 0, PANEL * whole_panels(size) * sizeof(float));
        load_rows(p);
        for (Index row = p * PANEL; row < p * PANEL + rows_in(p); row++) {
            if (grads.grad_lse.data) pulls[row] -= *grads.grad_lse.at(b, h, top + row);
            lses[row] = *call.lse.at(b, h, top + row);
        }
    }

    void store(Index p) {
        to_tokens(panel_of(dq, p, size), size);
        for (Index i = 0, row = top + p * PANEL; i < rows_in(p); i++, row++) {
            if (row + AHEAD < bottom) grads.dq.prefetch(b, h, row + AHEAD);
            multiply(token(i), size, scale);
            grads.dq.add(b, h, row, token(i));
        }
    }

    void add_block(Span rows, Span block) {
        for (Index band = rows.start / PANEL * PANEL; band < rows.stop; band += BAND)
            add_band(band, {most(band, rows.start), least(band + BAND, rows.stop)}, block);
        for (Index key = block.start, j = 0; key < block.stop; key++, j++) {
            if (key + AHEAD < block.stop) {
                grads.dk.prefetch(b, kv_h, call.slot(key + AHEAD));
                grads.dv.prefetch(b, kv_h, call.slot(key + AHEAD));
            }
            grads.dk.add(b, kv_h, call.slot(key), dk + j * k_row);
            grads.dv.add(b, kv_h, call.slot(key), dv + j * v_row);
        }
        memset(dk, 0, whole_panels(block.stop - block.start) * k_row * sizeof(float));
        memset(dv, 0, whole_panels(block.stop - block.start) * v_row * sizeof(float));
    }

    void add_band(Index band, Span rows, Span block) {
        Span seen = {block.stop, block.start};
        for (Index p = band / PANEL; p * PANEL < rows.stop; p++)
            seen = {least(seen.start, sights[p].any.start), most(seen.stop, sights[p].any.stop)};
        seen = within(seen, block);
        if (seen.start >= seen.stop) return;
        for (Index p = band / PANEL; p * PANEL < rows.stop; p++)
            add_panel(p, p * PANEL - band, seen, block);
        add_to_keys(band, rows, seen);
    }

    // Adds to dq, and fills the panel's columns of `weights` and `d_scores` for the keys `of_band`.
    void add_panel(Index p, Index column, Span of_band, Span block) {
        const Sight& sight = sights[p];
        const auto [first, stop] = within(sight.any, block);
        float *weights = this->weights + column, *d_scores = this->d_scores + column;
        if (first < stop) {
            score(p, {first, stop}, weights);
            const Floats lse[2] = {vector_at(lses + p * PANEL),
                                   vector_at(lses + p * PANEL + LANES)};
            for (Index j = first; j < stop; j++)
                UNROLLED (half, 2) {
                    Floats& weight = vector_at(weights + j * ROW + half * LANES);
                    weight = exponential(sight.masked(weight - lse[half], block.start + j, half));
                }
            add_to_queries(p, {first, stop}, weights, d_scores);
        }
        // Last, since AMX overwrites whole panels of keys.
        if (first > of_band.start || stop < of_band.stop)
            for (Index j = of_band.start; j < of_band.stop; j++)
                if (j < first || j >= stop) {
                    memset(weights + j * ROW, 0, PANEL * sizeof(float));
                    memset(d_scores + j * ROW, 0, PANEL * sizeof(float));
                }
    }

    void add_to(float* total, Index row, Index width, const float* by_key, const float* by_row,
                Span rows, Span seen) {
        for (Index d = 0; d < width; d += PANEL)
            product(seen.start, seen.stop, rows.stop - rows.start, {by_key, ROW, 1},
                    {by_row + d * block_rows + rows.start * PANEL, PANEL},
                    [=](Index j, int half, Floats part) {
                        vector_at(total + j * row + d + half * LANES) += part;
                    });
    }
};
