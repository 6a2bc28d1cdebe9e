"""Definitions, token by token, of the kernels of flash-linear-attention, mamba-ssm and causal-conv1d.

Each has the signature of the real one (fla-core 0.6.2, mamba-ssm 2.3.2, causal-conv1d 1.7.0), and
refuses what that refuses. They compute in the dtype of their inputs, so that tests can use fp64.
"""

import inspect
import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor


def _in_memory(*tensors):
    for tensor in tensors:
        assert tensor is None or (not isinstance(tensor, DTensor) and tensor.data_ptr())
        assert tensor is None or tensor.numel()


def _state_dtype(tensor):
    return torch.promote_types(tensor.dtype, torch.float32)


def causal_conv1d_fn(
    x,
    weight,
    bias=None,
    seq_idx=None,
    initial_states=None,
    return_final_states=False,
    final_states_out=None,
    activation=None,
):
    _in_memory(x, weight, bias, seq_idx)
    (batch, channels, length), width = x.shape, weight.size(1)
    assert weight.shape == (channels, width) and 2 <= width <= 4
    assert activation in (None, "silu", "swish")
    assert initial_states is None and not return_final_states
    is_channel_last = x.stride(1) == 1 and x.stride(2) > 1
    if is_channel_last:
        assert channels % 8 == x.stride(0) % 8 == x.stride(2) % 8 == 0
    if seq_idx is not None:
        assert is_channel_last and seq_idx.dtype == torch.int32 and seq_idx.shape == (batch, length)
    out = 0 if bias is None else bias[:, None]
    for back in range(min(width, length)):
        earlier = F.pad(x, (back, -back))
        if seq_idx is not None:
            earlier = earlier * (F.pad(seq_idx, (back, -back), value=-1) == seq_idx)[:, None]
        out = out + earlier * weight[:, -1 - back, None]
    return F.silu(out) if activation else out


def chunk_gated_delta_rule(
    q,
    k,
    v,
    g,
    beta,
    scale=None,
    initial_state=None,
    output_final_state=False,
    use_qk_l2norm_in_kernel=False,
    cu_seqlens=None,
    cu_seqlens_cpu=None,
):
    """It also stands for ``chunk_kda``, whose ``g`` has an entry for each key channel."""
    _in_memory(q, k, v, g, beta, initial_state, cu_seqlens)
    (batch, length, heads, width), keys, dtype = v.shape, k.size(3), _state_dtype(v)
    assert q.shape == k.shape and heads % k.size(2) == 0 and keys <= 256
    assert beta.shape == g.shape[:3] == v.shape[:3] and g.shape[3:] in [(), (keys,)]
    bounds = [0, length] if cu_seqlens is None else cu_seqlens.tolist()
    assert cu_seqlens is None or (batch == 1 and bounds[0] == 0 and bounds[-1] == length)
    assert cu_seqlens_cpu is None or cu_seqlens_cpu.tolist() == bounds
    if cu_seqlens is not None and q.requires_grad:  # it is saved for backward
        assert not cu_seqlens.is_inference()
    shape = batch * (len(bounds) - 1), heads, keys, width
    starts = v.new_zeros(shape, dtype=dtype) if initial_state is None else initial_state
    assert starts.shape == shape and starts.dtype == dtype
    q, k = (t.to(dtype).repeat_interleave(heads // t.size(2), 2) for t in (q, k))
    if use_qk_l2norm_in_kernel:
        q, k = (t * (t.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for t in (q, k))
    outs, ends, decay = [], [], g.exp().reshape(batch, length, heads, -1, 1)
    for state, document in zip(starts.split(batch), pairwise(bounds), strict=True):
        for t in range(*document):
            state, key = state * decay[:, t], k[:, t, :, :, None]
            error = v[:, t] - (key * state).sum(2)
            state = state + key * (beta[:, t, :, None] * error)[:, :, None]
            outs.append((q[:, t, :, :, None] * state).sum(2) * (scale or keys**-0.5))
        ends.append(state)
    return torch.stack(outs, 1).to(v.dtype), torch.cat(ends) if output_final_state else None


def mamba_chunk_scan_combined(
    x,
    dt,
    A,
    B,
    C,
    chunk_size,
    D=None,
    z=None,
    dt_bias=None,
    initial_states=None,
    seq_idx=None,
    cu_seqlens=None,
    dt_softplus=False,
    dt_limit=(0.0, math.inf),
    return_final_states=False,
):
    _in_memory(x, dt, A, B, C, D, z, dt_bias, initial_states, seq_idx)
    (batch, length, heads, size), (groups, entries) = x.shape, B.shape[2:]
    assert heads % groups == 0 and B.shape == C.shape == (batch, length, groups, entries)
    assert dt.shape == (batch, length, heads) and A.shape == (heads,)
    assert all(t is None or t.shape == (heads,) for t in (D, dt_bias))
    assert seq_idx is None or seq_idx.shape == (batch, length)
    shape = batch, heads, size, entries
    state = x.new_zeros(shape, dtype=_state_dtype(x)) if initial_states is None else initial_states
    assert state.shape == shape
    dt = dt if dt_bias is None else dt + dt_bias
    dt = (F.softplus(dt) if dt_softplus else dt).clamp(*dt_limit)
    decay = (dt * A).exp()
    if seq_idx is not None:
        decay = decay * (seq_idx == F.pad(seq_idx, (1, -1)))[..., None]
    B, C = (t.repeat_interleave(heads // groups, 2)[:, :, :, None] for t in (B, C))
    outs = []
    for t in range(length):
        added = (dt[:, t, :, None] * x[:, t])[..., None] * B[:, t]
        state = state * decay[:, t, :, None, None] + added
        outs.append((state * C[:, t]).sum(-1))
    out = torch.stack(outs, 1) + (0 if D is None else x * D[:, None])
    out = (out if z is None else out * F.silu(z)).to(x.dtype)
    return (out, state) if return_final_states else out


def selective_scan_fn(
    u,
    delta,
    A,
    B,
    C,
    D=None,
    z=None,
    delta_bias=None,
    delta_softplus=False,
    return_last_state=False,
):
    _in_memory(u, delta, A, B, C, D, z, delta_bias)
    batch, channels, length = u.shape
    assert u.dtype == delta.dtype == B.dtype == C.dtype and A.dtype == _state_dtype(u)
    assert delta.shape == u.shape and A.size(0) == channels and A.size(1) <= 256
    assert B.shape == C.shape == (batch, A.size(1), length)
    delta = delta if delta_bias is None else delta + delta_bias[:, None]
    delta = F.softplus(delta) if delta_softplus else delta
    state, outs = 0, []
    for t in range(length):
        step = delta[:, :, t, None]
        state = state * (step * A).exp() + step * u[:, :, t, None] * B[:, None, :, t]
        outs.append((state * C[:, None, :, t]).sum(-1))
    out = torch.stack(outs, 2) + (0 if D is None else u * D[:, None])
    out = (out if z is None else out * F.silu(z)).to(u.dtype)
    return (out, state.detach()) if return_last_state else out  # the state has no gradient


def whole_layer(x, *args, **kwargs):
    """For the kernels that fuse a whole layer, which must not get a shard. On one device, declines."""
    _in_memory(x)


IN_TRANSFORMERS = {
    "causal_conv1d_fn": causal_conv1d_fn,
    "torch_chunk_gated_delta_rule": chunk_gated_delta_rule,
    "chunk_kimi_delta_attention": chunk_gated_delta_rule,
    "mamba2_chunk_scan": mamba_chunk_scan_combined,
    "mamba_selective_scan": selective_scan_fn,
    "mamba2_split_conv1d_scan_combined": whole_layer,
    "mamba_inner_fn": whole_layer,
}


def install(monkeypatch, model):
    """Makes a Transformers model call these, with only the keywords that each takes, as it would."""

    def called(kernel):
        taken = inspect.signature(kernel).parameters
        return lambda *args, **kw: kernel(*args, **{k: v for k, v in kw.items() if k in taken})

    file = inspect.getmodule(type(model))
    for name, kernel in IN_TRANSFORMERS.items():
        if hasattr(file, name):
            monkeypatch.setattr(file, name, called(kernel))
