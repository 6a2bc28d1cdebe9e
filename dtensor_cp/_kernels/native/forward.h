// Carries the running softmax of `out` and `lse` on over the tiles, so nothing is left to merge.
#pragma once

#include "tiles.h"

class Forward : public Walker {
   public:
    explicit Forward(const Attention& call)
        : Walker(call),
          queries(new_lanes(size)),
          sums(new_lanes(value_size)),
          peaks(scratch.floats(call.block_rows())),
          totals(scratch.floats(call.block_rows())),
          weights(scratch.floats(call.block_keys() * PANEL)) {}

    static Index tasks(const Attention& call) {
        return call.q.size[0] * call.q.size[1] * call.blocks();
    }

    void run(Index task) {
        // Late rows see the most keys, so they start first.
        Index head = task / call.blocks(), block = call.blocks() - 1 - task % call.blocks();
        if (!enter(head / call.q.size[1], head % call.q.size[1], block)) return;
        for (Index p = 0; rows_in(p) > 0; p++) load(p);
        for_each_block([&](Span rows, Span keys) {
            for (Index p = rows.start / PANEL; p * PANEL < rows.stop; p++) attend(p, keys);
        });
        for (Index p = 0; rows_in(p) > 0; p++) store(p);
    }

   protected:
    // A row's state is sums / totals, with an lse of peaks + log(totals).
    float *const queries, *const sums, *const peaks, *const totals, *const weights;

    virtual void load_queries(Index p) { read_panel(call.q, p, scale, panel_of(queries, p, size)); }

    virtual void score(Index p, Span seen) {
        score_keys<PANEL>(panel_of(queries, p, size), seen, weights);
    }

    virtual void add_values(Index p, Span seen, const Floats (&decay)[2]) {
        float* sums = panel_of(this->sums, p, value_size);
        product(0, value_size, seen.stop - seen.start, {values + seen.start * v_row, 1, v_row},
                {weights + seen.start * PANEL, PANEL}, [=](Index d, int half, Floats part) {
                    Floats& sum = vector_at(sums + d * PANEL + half * LANES);
                    sum = sum * decay[half] + part;
                });
    }

   private:
    void load(Index p) {
        load_queries(p);
        read_panel(call.out, p, 1, panel_of(sums, p, value_size));
        for (Index row = p * PANEL; row < p * PANEL + rows_in(p); row++) {
            peaks[row] = *call.lse.at(b, h, top + row);
            totals[row] = peaks[row] != -INFINITY;
        }
    }

    void store(Index p) {
        to_tokens(panel_of(sums, p, value_size), value_size);
        for (Index i = 0, row = p * PANEL; i < rows_in(p); i++, row++) {
            if (totals[row] == 0) continue;
            multiply(token(i), value_size, 1 / totals[row]);
            call.out.write<false>(b, h, top + row, token(i));
            *call.lse.at(b, h, top + row) = peaks[row] + logf(totals[row]);
        }
    }

    void attend(Index p, Span block) {
        const Sight& sight = sights[p];
        const auto [first, stop] = within(sight.any, block);
        if (first >= stop) return;
        float* weights = this->weights;
        score(p, {first, stop});

        Floats peak[2], base[2], decay[2], total[2] = {};
        UNROLLED (half, 2) peak[half] = vector_at(peaks + p * PANEL + half * LANES);
        for (Index j = first; j < stop; j++)
            UNROLLED (half, 2) {
                Floats& score = vector_at(weights + j * PANEL + half * LANES);
                score = sight.masked(score, block.start + j, half);
                peak[half] = larger(score, peak[half]);
            }
        UNROLLED (half, 2) {
            Floats& running = vector_at(peaks + p * PANEL + half * LANES);
            base[half] = peak[half] == -INFINITY ? Floats{} : peak[half];
            decay[half] = exponential(running - base[half]);
            running = peak[half];
        }
        for (Index j = first; j < stop; j++)
            UNROLLED (half, 2) {
                Floats& weight = vector_at(weights + j * PANEL + half * LANES);
                total[half] += weight = exponential(weight - base[half]);
            }
        UNROLLED (half, 2) {
            Floats& running = vector_at(totals + p * PANEL + half * LANES);
            running = running * decay[half] + total[half];
        }
        add_values(p, {first, stop}, decay);
    }
};
