// A few queries against many keys. Memory sets the pace, so keys are read where they lie, once for
// all heads of a group. A core fetches several streams faster than one, so the keys of a block lie
// `gap` apart, and the next block is the key after each.
#pragma once

#include "tensors.h"

struct Decoding {
    Index threads;
    double scale;
    Tensor q, k, v;   // head sizes are multiples of 8, and the last strides of k and v are 1
    Tensor bias;      // fp32, [batch, heads, queries, keys]; it may have no data
    Tensor out, lse;  // fp32, with a state for each split of the keys: [splits * batch, ...]

    Index tasks() const { return out.size[0] * k.size[1]; }
};

template <class Element>
class Decoder {
   public:
    Scratch scratch;

    explicit Decoder(const Decoding& call)
        : call(call),
          group(call.q.size[1] / call.k.size[1]),
          rows(group * call.q.size[2]),
          size(call.q.size[3]),
          value_size(call.v.size[3]),
          zeros((Element*)scratch.floats(most(size, value_size))),
          queries(scratch.floats(rows * size)),
          sums(scratch.floats(rows * value_size)),
          peaks(scratch.floats(rows)),
          biases((Eight*)scratch.floats(rows * BLOCK)),
          weights((Eight*)scratch.floats(rows * BLOCK)),
          totals((Eight*)scratch.floats(rows * BLOCK)),
          bias_rows((const float**)scratch.floats(2 * rows)) {}

    void run(Index task) {
        Index state = task / call.k.size[1], batches = call.q.size[0],
              splits = call.out.size[0] / batches;
        Index split = state / batches, length = call.k.size[2];
        b = state % batches, kv_h = task % call.k.size[1], stop = length * (split + 1) / splits;
        memset(sums, 0, rows * value_size * sizeof(float));
        for (Index row = 0; row < rows; row++) {
            call.q.read(b, head_of(row), query_of(row), queries + row * size);
            multiply(queries + row * size, size, call.scale);
            peaks[row] = -INFINITY, totals[row] = Eight{};
            bias_rows[row] =
                call.bias.data ? call.bias.at(b, head_of(row), query_of(row)) : nullptr;
        }
        for (Index start = length * split / splits; start < stop; start += gap * BLOCK) {
            // An odd gap spreads a block over the sets of the cache.
            gap = most(least((stop - start) / BLOCK - 1, WIDEST_GAP), 1) | 1;
            for (first = start; first < start + gap; first++) attend();
        }
        for (Index row = 0; row < rows; row++) {
            float total = 0;
            for (int j = 0; j < BLOCK; j++) total += totals[row][j];
            if (total != 0) multiply(sums + row * value_size, value_size, 1 / total);
            call.out.write<false>(state, head_of(row), query_of(row), sums + row * value_size);
            *call.lse.at(state, head_of(row), query_of(row)) = peaks[row] + logf(total);
        }
    }

   private:
    static constexpr Index BLOCK = 8, WIDEST_GAP = 255, LINE = 64 / sizeof(Element);

    const Decoding& call;
    const Index group, rows, size, value_size;
    const Element* const zeros;
    float *const queries, *const sums, *const peaks;
    Eight *const biases, *const weights, *const totals;
    const float** const bias_rows;
    Index b, kv_h, first, gap, stop;

    Index key_of(Index j) const { return first + j * gap; }
    Index head_of(Index row) const { return kv_h * group + row / call.q.size[2]; }
    Index query_of(Index row) const { return row % call.q.size[2]; }

    void attend() {
        bool has_bias = call.bias.data || key_of(BLOCK - 1) >= stop;
        int seen = has_bias ? read_biases() : ~0;
        if (!seen) return;
        // A key that no row sees may hold anything, so zeros stand in for it.
        const Element *keys[BLOCK], *values[BLOCK];
        UNROLLED (j, BLOCK) {
            keys[j] = seen >> j & 1 ? call.k.at<Element>(b, kv_h, key_of(j)) : zeros;
            values[j] = seen >> j & 1 ? call.v.at<Element>(b, kv_h, key_of(j)) : zeros;
        }
        for (Index row = 0; row < rows; row++) weights[row] = scores_of(row, keys);
        for (Index row = 0; row < rows; row++) {
            Eight scores = weights[row];
            if (has_bias) scores = biases[row] == -INFINITY ? biases[row] : scores + biases[row];
            if (lanes_where(scores > peaks[row])) raise_peak(row, scores);
            totals[row] += weights[row] =
                exponential(scores - (peaks[row] == -INFINITY ? 0 : peaks[row]));
        }
        add_values(values);
    }

    template <class Flags>
    static INLINE int lanes_where(Flags flags) {
        return _mm256_movemask_ps((__m256)flags);
    }

    // A bit for each key that some row sees.
    int read_biases() {
        int seen = 0;
        for (Index row = 0; row < rows; row++) {
            const float* given = bias_rows[row];
            if (row && given == bias_rows[row - 1]) {
                biases[row] = biases[row - 1];
                continue;
            }
            Eight own = {};
            UNROLLED (j, BLOCK)
                own[j] = key_of(j) >= stop ? -INFINITY : given ? given[key_of(j)] : 0;
            biases[row] = own;
            seen |= lanes_where(own != -INFINITY);
        }
        return seen;
    }

    INLINE Eight scores_of(Index row, const Element* const* keys) const {
        const float* query = queries + row * size;
        const Index next = call.k.stride[2], size = this->size, turn = rows * LINE;
        Eight dots[BLOCK] = {};
        // The rows take turns at asking for the next keys, so that memory is never idle.
        for (Index d = 0, due = row * LINE; d < size; d += 8) {
            if (d == due) {
                UNROLLED (j, BLOCK) __builtin_prefetch(keys[j] + next + d, 0, 2);
                due += turn;
            }
            UNROLLED (j, BLOCK) dots[j] += eight_at(query + d) * eight_at(keys[j] + d);
        }
        __m256 low =
            _mm256_hadd_ps(_mm256_hadd_ps(dots[0], dots[1]), _mm256_hadd_ps(dots[2], dots[3]));
        __m256 high =
            _mm256_hadd_ps(_mm256_hadd_ps(dots[4], dots[5]), _mm256_hadd_ps(dots[6], dots[7]));
        return _mm256_permute2f128_ps(low, high, 0x21) + _mm256_blend_ps(low, high, 0xf0);
    }

    void raise_peak(Index row, Eight scores) {
        float peak = peaks[row];
        for (int j = 0; j < BLOCK; j++) peak = scores[j] > peak ? scores[j] : peak;
        float decay = expf(peaks[row] - peak);
        multiply(sums + row * value_size, value_size, decay);
        totals[row] *= decay, peaks[row] = peak;
    }

    INLINE void add_values(const Element* const* values) {
        const Index next = call.v.stride[2], rows = this->rows, width = value_size;
        for (Index d = 0; d < width; d += 8) {
            if (d % LINE == 0)
                UNROLLED (j, BLOCK) __builtin_prefetch(values[j] + next + d, 0, 2);
            Eight own[BLOCK];
            UNROLLED (j, BLOCK) own[j] = eight_at(values[j] + d);
            const float* weight = (float*)weights;
            for (float *sum = sums + d, *end = sum + rows * width; sum < end;
                 sum += width, weight += BLOCK) {
                Eight part = weight[0] * own[0];
                UNROLLED (j, BLOCK - 1) part += weight[j + 1] * own[j + 1];
                _mm256_storeu_ps(sum, eight_at(sum) + part);
            }
        }
    }
};
