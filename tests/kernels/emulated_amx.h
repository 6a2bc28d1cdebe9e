// Takes the place of amx_registers.h, so that any machine checks the logic of the AMX kernels.
#define AMX_REGISTERS_H

#include "vectors.h"

extern "C" {
long emulated_uses = 0;
}

inline bool amx_is_usable() { return true; }

struct AmxShapes {
    AmxShapes() { __atomic_add_fetch(&emulated_uses, 1, __ATOMIC_RELAXED); }
};

static thread_local float registers[8][16][16];

template <int R>
void amx_load(const float* from, Index row) {
    for (int i = 0; i < 16; i++) memcpy(registers[R][i], from + i * row, 64);
}

template <int R>
void amx_store(float* to, Index row) {
    for (int i = 0; i < 16; i++) memcpy(to + i * row, registers[R][i], 64);
}

template <int R>
void amx_zero() {
    memset(registers[R], 0, sizeof registers[R]);
}

template <int SUM, int LEFT, int RIGHT>
void amx_add_product() {
    auto lower = [](__m256 pairs) { return __m256(_mm256_slli_epi32(__m256i(pairs), 16)); };
    auto upper = [](__m256 pairs) {
        return __m256(__m256i(pairs) & _mm256_set1_epi32(0xffff0000));
    };
    for (int k = 0; k < 16; k++)
        for (int i = 0; i < 16; i++)
            for (int j = 0; j < 16; j += 8) {
                __m256 a = _mm256_broadcast_ss(&registers[LEFT][i][k]);
                __m256 b = _mm256_loadu_ps(&registers[RIGHT][k][j]);
                float* sum = &registers[SUM][i][j];
                _mm256_storeu_ps(sum,
                                 _mm256_loadu_ps(sum) + lower(a) * lower(b) + upper(a) * upper(b));
            }
}
