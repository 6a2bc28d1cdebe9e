// Torch's tensors as the kernels see them, and the threads that share a call.
#pragma once

#include <stdlib.h>

#include "vectors.h"

enum Status { DONE, OUT_OF_MEMORY, MISFIT };
enum Dtype : Index { FLOAT32, BFLOAT16, FLOAT16 };

struct Bfloat16 {
    uint16_t bits;
};
struct Float16 {
    uint16_t bits;
};

INLINE float widened(float x) { return x; }
INLINE float widened(Float16 x) { return _cvtsh_ss(x.bits); }
INLINE float widened(Bfloat16 x) {
    uint32_t bits = uint32_t(x.bits) << 16;
    float wide;
    memcpy(&wide, &bits, sizeof wide);
    return wide;
}

INLINE __m256 eight_at(const float* p) { return _mm256_loadu_ps(p); }
INLINE __m256 eight_at(const Float16* p) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)p));
}
INLINE __m256 eight_at(const Bfloat16* p) {
    __m256i bits = _mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)p));
    return _mm256_castsi256_ps(_mm256_slli_epi32(bits, 16));
}

// [batch, heads, tokens, size], as `operators._call` packs it.
struct Tensor {
    char* data;
    Dtype dtype;
    Index size[4], stride[4];

    template <class Element = float>
    INLINE Element* at(Index b, Index h, Index token) const {
        return (Element*)data + b * stride[0] + h * stride[1] + token * stride[2];
    }

    // Whether it has the shape of `other`, but for a last size of `width`.
    bool is_like(const Tensor& other, Index width) const {
        return !memcmp(size, other.size, 3 * sizeof(Index)) && size[3] == width;
    }
    bool is_total_for(const Tensor& other) const {
        return dtype == FLOAT32 && is_like(other, other.size[3]);
    }

    // One token, in fp32.
    INLINE void read(Index b, Index h, Index token, float* to) const {
        if (dtype == FLOAT32) widen(at<float>(b, h, token), to);
        if (dtype == BFLOAT16) widen(at<Bfloat16>(b, h, token), to);
        if (dtype == FLOAT16) widen(at<Float16>(b, h, token), to);
    }

    // Only for fp32.
    template <bool ADDS>
    INLINE void write(Index b, Index h, Index token, const float* from) const {
        float* to = at(b, h, token);
        Index d = 0, n = size[3];
        if (stride[3] == 1)
            for (; d + LANES <= n; d += LANES) {
                Floats given, held;
                memcpy(&given, from + d, sizeof given);
                if (ADDS) memcpy(&held, to + d, sizeof held), given += held;
                memcpy(to + d, &given, sizeof given);
            }
        for (; d < n; d++) to[d * stride[3]] = ADDS ? to[d * stride[3]] + from[d] : from[d];
    }

    INLINE void add(Index b, Index h, Index token, const float* from) const {
        write<true>(b, h, token, from);
    }

    // Asks for a token that will be read soon. Heads side by side defeat the hardware's guesses.
    INLINE void prefetch(Index b, Index h, Index token) const {
        bool is_wide = dtype == FLOAT32;
        const char* start = is_wide ? (char*)at(b, h, token) : (char*)at<Float16>(b, h, token);
        for (Index byte = 0; byte < size[3] * (is_wide ? 4 : 2); byte += 64)
            __builtin_prefetch(start + byte, 0, 2);
    }

   private:
    template <class Element>
    INLINE void widen(const Element* from, float* to) const {
        Index d = 0, n = size[3];
        if (stride[3] == 1)
            for (; d + 8 <= n; d += 8) _mm256_storeu_ps(to + d, eight_at(from + d));
        for (; d < n; d++) to[d] = widened(from[d * stride[3]]);
    }
};

// Callers have made sure of all that fits. A kernel would touch other memory if they had not.
inline bool fit_together(const Tensor& q, const Tensor& k, const Tensor& v) {
    return v.is_like(k, v.size[3]) && q.size[0] == k.size[0] && q.size[3] == k.size[3] &&
           k.size[1] && q.size[1] % k.size[1] == 0;
}

// A thread's buffers, zeroed at first.
class Scratch {
   public:
    bool failed = false;

    float* floats(Index count) {
        Index bytes = (count / 16 + 1) * 64;
        void* buffer = buffers_[used_++] = aligned_alloc(64, bytes);
        failed |= !buffer;
        return buffer ? (float*)memset(buffer, 0, bytes) : nullptr;
    }

    ~Scratch() {
        while (used_) free(buffers_[--used_]);
    }

   private:
    void* buffers_[32];
    int used_ = 0;
};

// Each thread makes a Worker, and runs tasks on it. No two tasks write to one place, so the result
// does not depend on who ran which.
template <class Worker, class Call>
Status run_tasks(const Call& call, Index tasks, Index threads) {
    bool failed = false;
#pragma omp parallel num_threads(threads) if (threads > 1 && tasks > 1) reduction(| : failed)
    {
        Worker worker(call);
        failed = worker.scratch.failed;
#pragma omp for schedule(dynamic)
        for (Index task = 0; task < tasks; task++)
            if (!failed) worker.run(task);
    }
    return failed ? OUT_OF_MEMORY : DONE;
}
