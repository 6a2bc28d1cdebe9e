// Intel's AMX: eight registers, each of 16 x 16 floats or pairs of bf16.
#ifndef AMX_REGISTERS_H  // the tests put an emulation in its place
#define AMX_REGISTERS_H

#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "vectors.h"

// Linux lets a process use the registers once it has asked for them.
inline bool amx_is_usable() {
    constexpr unsigned BF16_AND_TILE = 1 << 22 | 1 << 24;
    constexpr long REQUEST_PERMISSION = 0x1023, TILE_DATA = 18;
    unsigned a, b, c, features;
    return __get_cpuid_count(7, 0, &a, &b, &c, &features) &&
           (features & BF16_AND_TILE) == BF16_AND_TILE &&
           syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}

// Shapes a thread's registers while it lives. oneDNN counts on finding its own shapes again.
class AmxShapes {
   public:
    AmxShapes() {
        Shapes ours = {1};
        for (int i = 0; i < 8; i++) ours.bytes[i] = 64, ours.rows[i] = 16;
        asm volatile("sttilecfg %0" : "=m"(found));
        asm volatile("ldtilecfg %0" ::"m"(ours));
    }
    ~AmxShapes() { asm volatile("ldtilecfg %0" ::"m"(found)); }

   private:
    struct Shapes {
        uint8_t palette, unused[15];
        uint16_t bytes[16];
        uint8_t rows[16];
    } found;
};

// GCC's intrinsics do not tell the optimizer that they read memory.
template <int R>
INLINE void amx_load(const float* from, Index row) {
    asm volatile("tileloadd (%0,%1,4), %%tmm%c2" ::"r"(from), "r"(row), "i"(R) : "memory");
}
template <int R>
INLINE void amx_store(float* to, Index row) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,4)" ::"r"(to), "r"(row), "i"(R) : "memory");
}
template <int R>
INLINE void amx_zero() {
    asm volatile("tilezero %%tmm%c0" ::"i"(R));
}
template <int SUM, int LEFT, int RIGHT>
INLINE void amx_add_product() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(SUM), "i"(LEFT), "i"(RIGHT));
}

#endif
