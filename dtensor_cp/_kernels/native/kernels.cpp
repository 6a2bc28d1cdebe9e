// The entry points. `build.py` compiles this file on first use, with LANES defined.
#include "backward.h"
#include "decode.h"
#include "forward.h"

extern "C" Status attend(const Attention* call) {
    if (!call->fits() || call->out.dtype != FLOAT32) return MISFIT;
    return run_tasks<Forward>(*call, Forward::tasks(*call), call->threads);
}

extern "C" Status attend_backward(const Gradients* grads) {
    return grads->fits() ? Backward::run_rounds(*grads) : MISFIT;
}

extern "C" Status decode(const Decoding* call) {
    if (!fit_together(call->q, call->k, call->v)) return MISFIT;
    if (call->k.dtype == BFLOAT16) return decode_as<Bfloat16>(*call);
    if (call->k.dtype == FLOAT16) return decode_as<Float16>(*call);
    return decode_as<float>(*call);
}
