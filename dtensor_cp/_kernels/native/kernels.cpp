// The entry points. `build.py` compiles this file on first use, with LANES defined.
#include "backward.h"
#include "decode.h"
#include "forward.h"

// Older compilers come with assemblers that know no AMX.
#if LANES == 16 && (__GNUC__ >= 11 || __clang_major__ >= 12)
#include "amx_attention.h"
#else
using AmxForward = Forward;
using AmxBackward = Backward;
inline bool amx_is_usable() { return false; }
#endif

template <class... Tensors>
static bool are_bfloat16(const Tensors&... tensors) {
    return ((tensors.dtype == BFLOAT16) && ...);
}

// Forward and backward must agree, since the lse has to match the scores bit for bit.
static bool runs_on_amx(const Attention& call) {
    if (!are_bfloat16(call.q, call.k, call.v)) return false;
    static const bool is_usable = amx_is_usable();
    return is_usable;
}

extern "C" Status attend(const Attention* call) {
    if (!call->fits() || call->out.dtype != FLOAT32) return MISFIT;
    auto run =
        runs_on_amx(*call) ? run_tasks<AmxForward, Attention> : run_tasks<Forward, Attention>;
    return run(*call, Forward::tasks(*call), call->threads);
}

extern "C" Status attend_backward(const Gradients* grads) {
    if (!grads->fits()) return MISFIT;
    if (!runs_on_amx(grads->attention)) return Backward::run_rounds<Backward>(*grads);
    if (!are_bfloat16(grads->attention.out, grads->grad_out)) return MISFIT;
    return Backward::run_rounds<AmxBackward>(*grads);
}

extern "C" Status decode(const Decoding* call) {
    if (!fit_together(call->q, call->k, call->v)) return MISFIT;
    if (call->k.dtype == BFLOAT16) return decode_as<Bfloat16>(*call);
    if (call->k.dtype == FLOAT16) return decode_as<Float16>(*call);
    return decode_as<float>(*call);
}
