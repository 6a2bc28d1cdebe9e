// A few queries against many keys. Memory sets the pace, so keys are read where they lie, once for
// all heads of a group. A core fetches several streams faster than one, so the keys of a block lie
// `gap` apart, and the next block is the key after each. It loses track of too many streams, so
// `gap` blocks are scored before their values are read.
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

// A token is read WIDTH entries at a time.
struct ByEight {
    typedef Eight Vector;
    static constexpr Index WIDTH = 8;

    template <class Element>
    static INLINE Vector at(const Element* p) {
        return eight_at(p);
    }
    static INLINE Eight folded(Vector x) { return x; }
};

#ifdef __AVX512F__
struct BySixteen {
    typedef __m512 Vector;
    static constexpr Index WIDTH = 16;

    static INLINE Vector at(const float* p) { return _mm512_loadu_ps(p); }
    static INLINE Vector at(const Float16* p) { return _mm512_cvtph_ps(bits_at(p)); }
    static INLINE Vector at(const Bfloat16* p) {
        return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(bits_at(p)), 16));
    }
    static INLINE Eight folded(Vector x) {
        return _mm512_castps512_ps256(x) + _mm512_extractf32x8_ps(x, 1);
    }

   private:
    static INLINE __m256i bits_at(const void* p) { return _mm256_loadu_si256((const __m256i*)p); }
};
#endif

template <class Element, class By>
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
          scores((Eight*)scratch.floats(widest_gap(call.k.size[2]) * rows * BLOCK)),
          highest((Eight*)scratch.floats(rows * BLOCK)),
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
            peaks[row] = -INFINITY, totals[row] = Eight{}, highest[row] = Eight{} - INFINITY;
            bias_rows[row] =
                call.bias.data ? call.bias.at(b, head_of(row), query_of(row)) : nullptr;
        }
        for (Index start = length * split / splits; start < stop; start += gap * BLOCK) {
            gap = widest_gap(stop - start);
            for (first = start; first < start + gap; first++) score(first - start);
            for (Index row = 0; row < rows; row++) raise_peak(row);
            for (first = start; first < start + gap; first++) weigh(first - start);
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
    typedef typename By::Vector Vector;
    static constexpr Index BLOCK = 8, WIDEST_GAP = 255, LINE = 64 / sizeof(Element);
    static constexpr Index AHEAD = 16 / sizeof(Element);  // keys of a stream that are on their way

    const Decoding& call;
    const Index group, rows, size, value_size;
    const Element* const zeros;
    float *const queries, *const sums, *const peaks;
    Eight *const biases, *const scores, *const highest, *const weights, *const totals;
    const float** const bias_rows;
    Index b, kv_h, first, gap, stop;
    uint8_t seen_in[WIDEST_GAP];  // for each block, as `read_biases` gives it

    // An odd gap spreads a block over the sets of the cache.
    static Index widest_gap(Index keys) { return most(least(keys / BLOCK - 1, WIDEST_GAP), 1) | 1; }
    Index key_of(Index j) const { return first + j * gap; }
    Index head_of(Index row) const { return kv_h * group + row / call.q.size[2]; }
    Index query_of(Index row) const { return row % call.q.size[2]; }

    // A key that no row sees may hold anything, so zeros stand in for it.
    INLINE void find_tokens(const Tensor& tensor, int seen, const Element** tokens) const {
        const Element* token = tensor.at<Element>(b, kv_h, first);
        UNROLLED (j, BLOCK) tokens[j] = seen >> j & 1 ? token + j * gap * tensor.stride[2] : zeros;
    }

    void score(Index block) {
        bool has_bias = call.bias.data || key_of(BLOCK - 1) >= stop;
        if (!(seen_in[block] = has_bias ? read_biases() : ~0)) return;
        const Element* keys[BLOCK];
        find_tokens(call.k, seen_in[block], keys);
        for (Index row = 0; row < rows; row++) {
            Eight own = scores_of(row, keys);
            if (has_bias) own = biases[row] == -INFINITY ? biases[row] : own + biases[row];
            scores[block * rows + row] = own;
            highest[row] = own > highest[row] ? own : highest[row];
        }
    }

    void weigh(Index block) {
        if (!seen_in[block]) return;
        const Element* values[BLOCK];
        find_tokens(call.v, seen_in[block], values);
        for (Index row = 0; row < rows; row++)
            totals[row] += weights[row] = exponential(scores[block * rows + row] -
                                                      (peaks[row] == -INFINITY ? 0 : peaks[row]));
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
        const Index next = AHEAD * call.k.stride[2], size = this->size, turn = rows * LINE;
        Vector terms[BLOCK] = {};
        // The rows take turns at asking for the next keys, so that memory is never idle.
        for (Index d = 0, due = row * LINE; d < size; d += By::WIDTH) {
            if (d == due) {
                UNROLLED (j, BLOCK) __builtin_prefetch(keys[j] + next + d, 0, 2);
                due += turn;
            }
            UNROLLED (j, BLOCK) terms[j] += By::at(query + d) * By::at(keys[j] + d);
        }
        Eight dots[BLOCK];
        UNROLLED (j, BLOCK) dots[j] = By::folded(terms[j]);
        __m256 low =
            _mm256_hadd_ps(_mm256_hadd_ps(dots[0], dots[1]), _mm256_hadd_ps(dots[2], dots[3]));
        __m256 high =
            _mm256_hadd_ps(_mm256_hadd_ps(dots[4], dots[5]), _mm256_hadd_ps(dots[6], dots[7]));
        return _mm256_permute2f128_ps(low, high, 0x21) + _mm256_blend_ps(low, high, 0xf0);
    }

    void raise_peak(Index row) {
        float peak = peaks[row];
        for (int j = 0; j < BLOCK; j++) peak = highest[row][j] > peak ? highest[row][j] : peak;
        if (peak == peaks[row]) return;
        float decay = expf(peaks[row] - peak);
        multiply(sums + row * value_size, value_size, decay);
        totals[row] *= decay, peaks[row] = peak;
    }

    INLINE void add_values(const Element* const* values) {
        const Index next = AHEAD * call.v.stride[2], rows = this->rows, width = value_size;
        for (Index d = 0; d < width; d += By::WIDTH) {
            if (d % LINE == 0)
                UNROLLED (j, BLOCK) __builtin_prefetch(values[j] + next + d, 0, 2);
            Vector own[BLOCK];
            UNROLLED (j, BLOCK) own[j] = By::at(values[j] + d);
            const float* weight = (float*)weights;
            for (float *sum = sums + d, *end = sum + rows * width; sum < end;
                 sum += width, weight += BLOCK) {
                Vector part = weight[0] * own[0];
                UNROLLED (j, BLOCK - 1) part += weight[j + 1] * own[j + 1];
                part += By::at(sum);
                memcpy(sum, &part, sizeof part);
            }
        }
    }
};

template <class Element>
Status decode_as(const Decoding& call) {
#ifdef __AVX512F__
    if (call.k.size[3] % 16 == 0 && call.v.size[3] % 16 == 0)
        return run_tasks<Decoder<Element, BySixteen>>(call, call.tasks(), call.threads);
#endif
    return run_tasks<Decoder<Element, ByEight>>(call, call.tasks(), call.threads);
}
