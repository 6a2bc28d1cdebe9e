// Vectors, the exponential, and the one matrix product that all kernels use.
#pragma once

#include <immintrin.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#define INLINE inline __attribute__((always_inline))
#define UNROLLED(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); i++)

typedef int64_t Index;
typedef float Floats __attribute__((vector_size(4 * LANES), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), may_alias));
typedef __m256 Eight;

// A product keeps SLIVER x 2 vectors in registers, of which AVX2 has 16.
constexpr Index PANEL = 2 * LANES;
constexpr int SLIVER = 6;

INLINE Index least(Index a, Index b) { return a < b ? a : b; }
INLINE Index most(Index a, Index b) { return a > b ? a : b; }
INLINE Index whole_panels(Index n) { return (n + PANEL - 1) / PANEL * PANEL; }

// Only for scratch memory, which is aligned. Clang takes any reference to a vector to be.
INLINE Floats& vector_at(float* p) { return *(Floats*)p; }
INLINE Floats vector_at(const float* p) { return *(const Floats*)p; }
INLINE Floats all(float x) { return x - Floats{}; }
INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

// Good to fp32's rounding. It keeps a NaN, and gives 0 long before products of it could be
// denormal.
template <class Vector>
INLINE Vector exponential(Vector x) {
    const float rounder = 0x1.8p23f + 127;  // leaves the biased exponent in the lowest bits
    Vector shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    Vector r = x - n * 0.693147182f + n * 1.90465421e-9f;
    // A least-squares fit of exp(r) for |r| <= log(2) / 2.
    Vector series = (r * 0.00137510907f + 0.00836900342f) * r + 0.0416695476f;
    series = ((series * r + 0.166665182f) * r + 0.499999881f) * r + 1.f;
    return x < -70.f ? Vector{} : (series * r + 1.f) * (Vector)((decltype(x < x))shifted << 23);
}

// Height and width are multiples of 8.
inline void transpose(const float* from, Index from_row, Index height, Index width, float* to,
                      Index to_row) {
    for (Index i = 0; i < height; i += 8)
        for (Index j = 0; j < width; j += 4) {
            __m256 x[4];
            UNROLLED (n, 4) {
                const float* row = from + (i + n) * from_row + j;
                x[n] = _mm256_set_m128(_mm_loadu_ps(row + 4 * from_row), _mm_loadu_ps(row));
            }
            __m256 y[4] = {_mm256_unpacklo_ps(x[0], x[1]), _mm256_unpacklo_ps(x[2], x[3]),
                           _mm256_unpackhi_ps(x[0], x[1]), _mm256_unpackhi_ps(x[2], x[3])};
            UNROLLED (pair, 2) {
                int n = 2 * pair;
                _mm256_storeu_ps(to + (j + n) * to_row + i,
                                 _mm256_shuffle_ps(y[n], y[n + 1], 0x44));
                _mm256_storeu_ps(to + (j + n + 1) * to_row + i,
                                 _mm256_shuffle_ps(y[n], y[n + 1], 0xee));
            }
        }
}

// The count is rounded up to a multiple of 8.
INLINE void multiply(float* floats, Index count, float factor) {
    for (Index i = 0; i < count; i += 8)
        _mm256_storeu_ps(floats + i, _mm256_loadu_ps(floats + i) * factor);
}

// Entry (i, k) is at data[i * row + k * step].
struct Left {
    const float* data;
    Index row, step;
};

// Row k is the PANEL floats at data[k * step].
struct Right {
    const float* data;
    Index step;
};

template <int ROWS, class Take>
INLINE void sliver_product(Index first, Index depth, Left a, Right b, Take take) {
    Floats sums[ROWS][2] = {};
    const float *left = a.data + first * a.row, *right = b.data;

#pragma GCC unroll 4
    for (Index k = 0; k < depth; k++, left += a.step, right += b.step) {
        Floats low = vector_at(right), high = vector_at(right + LANES);
        UNROLLED (i, ROWS) {
            sums[i][0] += left[i * a.row] * low;
            sums[i][1] += left[i * a.row] * high;
        }
    }
    UNROLLED (i, ROWS) {
        take(first + i, 0, sums[i][0]);
        take(first + i, 1, sums[i][1]);
    }
}

// Calls take(row, half, vector) with both halves of each of these rows of a @ b.
template <class Take>
__attribute__((noinline)) void product(Index i, Index stop, Index depth, Left a, Right b,
                                       Take take) {
    // Too few sums would wait for one another, so eight rows go as four and four.
    for (; stop - i >= SLIVER && stop - i != 8; i += SLIVER)
        sliver_product<SLIVER>(i, depth, a, b, take);
    for (; stop - i >= 4; i += 4) sliver_product<4>(i, depth, a, b, take);
    for (; stop - i >= 2; i += 2) sliver_product<2>(i, depth, a, b, take);
    if (i < stop) sliver_product<1>(i, depth, a, b, take);
}
