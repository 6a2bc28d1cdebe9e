// The matrix product on AMX, and the form of its factors.
//
// Note [Pairs]
// AMX multiplies bf16 exactly, and sums in fp32. It wants two entries along the depth in the room
// of one float: we pair entry k of each 32 with entry k + 16, which takes no shuffle. Inputs are
// bf16 already. Weights are not, so they are cut into several *parts* that add up to them.
#pragma once

#include "amx_registers.h"

typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
constexpr uint32_t UPPER_HALF = 0xffff0000;

// Three parts hold all the bits of a float.
template <int PARTS>
INLINE void write_pairs(Floats x, Floats y, float* to, Index apart = 0) {
    UNROLLED (part, PARTS) {
        vector_at(to + part * apart) = Floats(Bits(x) >> 16 | (Bits(y) & UPPER_HALF));
        x -= Floats(Bits(x) & UPPER_HALF), y -= Floats(Bits(y) & UPPER_HALF);
    }
}

// Makes a left factor of bf16 values, in place.
inline void pair_across(float* data, Index row, Index height, Index depth) {
    for (Index i = 0; i < height; i++, data += row)
        for (Index k = 0; k < depth; k += PANEL)
            write_pairs<1>(vector_at(data + k), vector_at(data + k + LANES), data + k);
}

// Makes a right factor of bf16 values, in place. Its depth is filled up with zeros.
inline void pair_down(float* data, Index depth) {
    memset(data + depth * PANEL, 0, (whole_panels(depth) - depth) * PANEL * sizeof(float));
    for (Index k = 0; k < depth; k += PANEL, data += PANEL * PANEL)
        for (float* at = data; at < data + LANES * PANEL; at += LANES)
            write_pairs<1>(vector_at(at), vector_at(at + LANES * PANEL), at);
}

// Makes a left factor of the transpose of bf16 values. Its depth is filled up with zeros.
inline void pair_transposed(const float* from, Index from_row, Index depth, Index width, float* to,
                            Index to_row) {
    auto entries = [&](Index k, Index i) {
        return k < depth ? vector_at(from + k * from_row + i) : Floats{};
    };
    alignas(64) float pairs[LANES * LANES];
    for (Index first = 0; first < depth; first += PANEL)
        for (Index i = 0; i < width; i += LANES) {
            for (Index k = 0; k < LANES; k++)
                write_pairs<1>(entries(first + k, i), entries(first + k + LANES, i),
                               pairs + k * LANES);
            transpose(pairs, LANES, LANES, LANES, to + i * to_row + first, to_row);
        }
}

// Rows are `row` floats apart, each 32 of the depth `step`, and parts `apart`.
struct Factor {
    const float* data;
    Index row, step, apart = 0;
};

// Sets or adds to `height` rows of PANEL floats. The height and the depth are rounded up to panels.
template <bool ADDS, int LEFT_PARTS = 1, int RIGHT_PARTS = 1>
void amx_product(Index height, Index depth, Factor a, Factor b, float* sums, Index row) {
    for (Index i = 0; i < height; i += PANEL, sums += PANEL * row) {
        float* below = sums + LANES * row;
        if (ADDS) {
            amx_load<0>(sums, row), amx_load<1>(sums + LANES, row);
            amx_load<2>(below, row), amx_load<3>(below + LANES, row);
        } else {
            amx_zero<0>(), amx_zero<1>(), amx_zero<2>(), amx_zero<3>();
        }
        const float *left = a.data + i * a.row, *right = b.data;
        for (Index k = 0; k < depth; k += PANEL, left += a.step, right += b.step)
            UNROLLED (part, LEFT_PARTS * RIGHT_PARTS) {
                if (part < LEFT_PARTS) amx_load<4>(left + part * a.apart, a.row);
                if (part < RIGHT_PARTS) amx_load<6>(right + part * b.apart, b.row);
                amx_add_product<0, 4, 6>();
                if (part < RIGHT_PARTS) amx_load<7>(right + part * b.apart + LANES, b.row);
                amx_add_product<1, 4, 7>();
                if (part < LEFT_PARTS) amx_load<5>(left + part * a.apart + LANES * a.row, a.row);
                amx_add_product<2, 5, 6>();
                amx_add_product<3, 5, 7>();
            }
        amx_store<0>(sums, row), amx_store<1>(sums + LANES, row);
        amx_store<2>(below, row), amx_store<3>(below + LANES, row);
    }
}
