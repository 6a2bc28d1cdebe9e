"""Runs the kernels of recurrent layers on a sharded sequence.

Each function takes a kernel and then its arguments, with the names and shapes that
flash-linear-attention, mamba-ssm and causal-conv1d use. The kernel gets plain tensors: the whole
sequence for some heads, or a run of this rank's tokens (Note [Passing the state]).
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from torch.utils.weak import WeakTensorKeyDictionary

from dtensor_cp import _compat
from dtensor_cp._core.collectives import Split
from dtensor_cp._core.halos import fetch, pick
from dtensor_cp._core.layout import chunked
from dtensor_cp._core.runs import Run, as_index, joined
from dtensor_cp._core.states import acc_dtype
from dtensor_cp._core.uploads import sent_to
from dtensor_cp._ops.recurrence import Summary, pass_state, prefers_state
from dtensor_cp._ops.user_functions import on_heads, run_split
from dtensor_cp._tensor.meta import CONTIGUOUS
from dtensor_cp._tensor.sharded import Sharded, replicate, shard_of, wrap
from dtensor_cp._tensor.views import resplit

Kernel = Callable[..., Any]
_PROBE_STEP = 2.0**-40  # so short that a state hardly decays, even at the fastest rates
# By the whole sequence's offsets: their version and values, and those of each run.
_OFFSETS = WeakTensorKeyDictionary()
_FROM_OFFSETS = "cu_seqlens_cpu", "chunk_indices"  # a kernel derives these if they are left out


def split_heads(
    function: Kernel, args: Sequence[Any], in_dims: Sequence[int | None], head_dim: int
) -> tuple[Tensor, Tensor | None]:
    """Runs ``function`` by heads. It returns its output and a state ``[batch, heads, ...]``."""
    run = partial(on_heads, head_dim, None, (head_dim, 1))
    out, state = run_split(run, function.__name__, function, args, {}, in_dims, False)
    return out, state if state is None else replicate(state)


def by_runs(summarize: Kernel, args: Sequence[Any], dims: Sequence[int], **options: Any) -> Any:
    """`pass_state`, for arguments of which the first ones have their tokens along ``dims``."""
    by_id = {id(arg): dim for arg, dim in zip(args, dims, strict=False)}
    return pass_state(summarize.__name__, summarize, args, {}, by_id, **options)


def nbytes_of(*tensors: Tensor) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def causal_conv1d(
    kernel: Kernel,
    x: Sharded,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    seq_idx: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """For ``x`` of ``[batch, channels, tokens]``. One call takes all runs, each behind its halo."""
    if x._split.dim != 2:
        x = resplit(x, Split(2, chunked(x.size(2), x._context.ranks.size)), x._context)
    layout, context = x._split.layout, x._context
    reach, rank = (weight.size(-1) - 1) * options.get("dilation", 1), context.ranks.rank
    # A rank without tokens reads a zero, since kernels take no empty tensor.
    wanted = tuple(tuple((a - reach, b) for a, b in own) or ((-1, 0),) for own in layout.runs)
    tokens: Any = x.transpose(1, 2)
    padded = fetch(shard_of(tokens), tokens._split, wanted, context.ranks).contiguous().mT
    if x.stride(1) != 1:  # the fused kernel has other limits if the channels come last in memory
        padded = padded.contiguous()
    if seq_idx is not None:
        positions = as_index(wanted[rank], x.device).clamp(min=0)
        options["seq_idx"] = replicate(seq_idx).index_select(1, positions)
    weights = [w if w is None else context.all_reduce_grad(w) for w in (weight, bias)]
    kept, offset = [], 0
    for start, stop in layout.runs[rank]:
        kept.append((offset + reach, offset := offset + reach + stop - start))
    out = pick(kernel(padded, *weights, **options).mT, 1, joined(kept)).contiguous()
    return wrap(out, Split(1, layout), context, CONTIGUOUS).transpose(1, 2)


def delta_rule(
    kernel: Kernel,
    q: Sharded,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """The gated delta rule, with a gate for each head or, as in Kimi's, for each key channel."""
    (batch, _, heads, width), keys = v.shape, k.size(-1)
    offsets = cu_seqlens if cu_seqlens is None else replicate(cu_seqlens)

    for_runs = {name: value for name, value in options.items() if name not in _FROM_OFFSETS}

    def delta_rule(q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any) -> Any:
        given = {"output_final_state": output_final_state, "cu_seqlens": offsets, **options}
        return kernel(q, k, v, g=g, beta=beta, initial_state=state, **given)

    def scan(q: Any, k: Any, v: Any, g: Any, beta: Any, **given: Any) -> Any:
        return kernel(q, k, v, g=g, beta=beta, output_final_state=True, **given, **for_runs)

    def from_any_state(q: Any, k: Any, v: Any, g: Any, beta: Any, *, own: Any = None) -> Summary:
        # The state's columns evolve alone. Further ones, which start as the identity and get no
        # values, end as the transition, and their outputs are what each query reads of a state.
        start = v.new_zeros(batch, heads, keys, width + keys, dtype=acc_dtype(v.dtype))
        start[..., width:].diagonal(dim1=-2, dim2=-1).fill_(1)
        out, end = scan(q, k, F.pad(v, (0, keys)), g, beta, initial_state=start, cu_seqlens=own)
        state, transition = end.split([width, keys], -1)
        return Summary(state, transition, partial(_read_state, *out.split([width, keys], -1)))

    def delta_rule_run(run: Run, *tensors: Tensor) -> Summary:
        if offsets is None:
            return from_any_state(*tensors)
        # Only a run's first document can see the state before it. One call of each run gets
        # offsets, so that a kernel that refuses them raises on every rank.
        size, continues, own = _documents_in(offsets, run)
        rest = run[1] - run[0] - size
        if rest:
            firsts, others = zip(*(t.split([size, rest], 1) for t in tensors), strict=True)
            first, (later, ends) = from_any_state(*firsts), scan(*others, cu_seqlens=own)
        else:
            first = from_any_state(*tensors, own=own)

        def output(before: Tensor) -> Tensor:
            out = first.output(before * continues)
            return torch.cat([out, later], 1) if rest else out

        state = ends[-1:] if rest else first.state
        return Summary(state, first.transition * (continues and not rest), output)

    # With packing, the kernel takes and gives a state for each document.
    has_one_state = offsets is None or not (output_final_state or initial_state is not None)
    costs = batch * heads * keys * width, nbytes_of(q, k, v, g, beta, v), 1 + 0.7 * keys / width
    if has_one_state and prefers_state(q, k.size(2) if k.size(2) > 1 else heads, *costs):
        return by_runs(
            *(delta_rule_run, (q, k, v, g, beta), [1] * 5),
            initial_state=initial_state,
            is_matrix=True,
            wants_state=output_final_state,
        )
    return split_heads(delta_rule, (q, k, v, g, beta, initial_state), (2, 2, 2, 2, 2, 1), 2)


def _read_state(out: Tensor, queries: Tensor, state: Tensor) -> Tensor:
    return out + torch.einsum("blhk,bhkv->blhv", queries, state.to(out.dtype)).to(out.dtype)


@_compat.outside_modes
def _documents_in(cu_seqlens: Tensor, run: Run) -> tuple[int, bool, Tensor]:
    """The size of the first document in ``run``, whether it began before, and the others' offsets.

    If there are no others, the offsets are its own. The host reads ``cu_seqlens`` as often as the
    kernel itself would: once for all layers, unless it keeps no count of its changes.
    """
    version = _compat.version(cu_seqlens)
    if _OFFSETS.get(cu_seqlens, (None,))[0] != version or cu_seqlens.is_inference():
        _OFFSETS[cu_seqlens] = version, cu_seqlens.tolist(), {}
    (_, starts, known), (start, stop) = _OFFSETS[cu_seqlens], run
    if run not in known:
        ends = sorted({stop, *(s for s in starts if start < s < stop)})
        own = [end - ends[0] for end in ends] if len(ends) > 1 else [0, stop - start]
        sent = sent_to(cu_seqlens.device, torch.tensor(own, dtype=cu_seqlens.dtype, device="cpu"))
        known[run] = ends[0] - start, start not in starts, sent
    return known[run]


def mamba2_scan(
    kernel: Kernel,
    x: Sharded,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    return_final_states: bool = False,
    **options: Any,
) -> Any:
    """Mamba 2's chunked scan, for ``x`` of ``[batch, tokens, heads, size]``."""
    documents = seq_idx if seq_idx is None else replicate(seq_idx)

    def mamba2_scan(
        *tensors: Any, seq_idx: Any = documents, final: bool = return_final_states
    ) -> Any:
        x, dt, B, C, A, D, dt_bias, z, state = tensors
        named = {"D": D, "z": z, "dt_bias": dt_bias, "initial_states": state, "seq_idx": seq_idx}
        result = kernel(x, dt, A, B, C, **named, return_final_states=final, **options)
        return result if final else (result, None)

    def mamba2_run(run: Run, *tensors: Any) -> Summary:
        _, dt, _, C, A, _, dt_bias = tensors
        own = documents if documents is None else documents[:, slice(*run)].contiguous()
        out, state = mamba2_scan(*tensors, None, None, seq_idx=own, final=True)
        steps = dt.to(acc_dtype(state.dtype)) + (0 if dt_bias is None else dt_bias)
        steps = F.softplus(steps) if options.get("dt_softplus") else steps
        # CUDA scans the last dimension in parallel, and any other one entry at a time.
        decay = (steps.clamp(*options.get("dt_limit", (0, None))) * A).mT.cumsum(2).mT.exp()
        if documents is not None:  # the kernel counts an initial state to document 0
            before = documents[:, run[0] - 1, None] if run[0] else 0
            decay = decay * documents[:, slice(*run)].eq(before).cumprod(1)[..., None]
        return Summary(state, decay[:, -1, :, None, None], partial(_add_decayed, out, C, decay))

    (batch, _, heads, size), groups = x.shape, B.size(2)
    costs = batch * heads * size * B.size(3), nbytes_of(x, dt, B, C, x), 1.3
    tensors = x, dt, B, C, A, D, dt_bias
    if z is None and prefers_state(x, groups if groups > 1 else heads, *costs):
        settings = {"initial_state": initial_states, "wants_state": return_final_states}
        out, state = by_runs(mamba2_run, tensors, [1] * 4, is_matrix=False, **settings)
    else:
        in_dims = 2, 2, 2, 2, 0, 0, 0, 2, 1
        out, state = split_heads(mamba2_scan, (*tensors, z, initial_states), in_dims, 2)
    return (out, state) if return_final_states else out


def _add_decayed(out: Tensor, C: Tensor, decay: Tensor, state: Tensor) -> Tensor:
    def read(C: Tensor, decay: Tensor, state: Tensor) -> Tensor:
        by_group = state.to(C.dtype).unflatten(1, (C.size(2), -1))
        seen = torch.einsum("blgn,bgrpn->blgrp", C, by_group).flatten(2, 3)
        return (seen * decay[..., None]).to(out.dtype)

    # Backward repeats the product, to keep no further tensor of the size of the output.
    return out + checkpoint(read, C, decay, state, use_reentrant=False, preserve_rng_state=False)


def selective_scan(
    kernel: Kernel,
    u: Sharded,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    **options: Any,
) -> Any:
    """Mamba 1's scan, for ``u`` of ``[batch, channels, tokens]``."""

    def selective_scan(*tensors: Any) -> Any:
        *positional, D, z, bias = tensors
        named = {"D": D, "z": z, "delta_bias": bias, "delta_softplus": delta_softplus}
        result = kernel(*positional, **named, return_last_state=return_last_state, **options)
        return result if return_last_state else (result, None)

    def selective_run(_: Run, u: Tensor, delta: Tensor, B: Tensor, C: Tensor, A: Tensor) -> Summary:
        scan = partial(_scan_from, partial(kernel, **options), u, delta, A, B, C)
        transition = (A * delta.sum(-1, keepdim=True)).exp()
        return Summary(scan(torch.zeros_like(transition))[1], transition, lambda s: scan(s)[0])

    costs = len(u) * A.numel(), nbytes_of(u, delta, u, u), 2.0
    if B.ndim == C.ndim == 3 and prefers_state(u, u.size(1), *costs):
        dtype = acc_dtype(u.dtype)  # the state passes through the kernel's inputs and outputs
        steps = delta.to(dtype) + (0 if delta_bias is None else delta_bias[:, None])
        steps = F.softplus(steps) if delta_softplus else steps
        out, state = by_runs(
            *(selective_run, (u.to(dtype), steps, B.to(dtype), C.to(dtype), A), [2] * 4),
            initial_state=None,
            is_matrix=False,
            wants_state=return_last_state,
        )
        out = out if D is None else out + u * D[:, None]
        out = (out if z is None else out * F.silu(z)).to(u.dtype)
    else:
        shared = [{2: 0, 3: None, 4: 1}[t.ndim] for t in (B, C)]  # by channel, for all, by group
        in_dims = 1, 1, 0, *shared, 0, 1, 0
        out, state = split_heads(selective_scan, (u, delta, A, B, C, D, z, delta_bias), in_dims, 1)
    return (out, state) if return_last_state else out


def _scan_from(
    kernel: Kernel, u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """The output and final state of a selective scan that starts from ``state``.

    The kernel takes no state, and gives the last one without a gradient. So made-up tokens in front
    write the state, one for each of its entries, and as many behind read it out.
    """
    size = A.size(1)
    one_each = torch.eye(size, dtype=B.dtype, device=B.device).expand(len(B), -1, -1)
    later_steps = torch.arange(size - 1, -1, -1, device=A.device) * _PROBE_STEP
    written = (state * (-A * later_steps).exp() / _PROBE_STEP).to(u.dtype)
    zeros, unused = torch.zeros_like(written), torch.zeros_like(one_each)
    with torch.autocast(u.device.type, enabled=False):  # it would round the state on its way out
        out = kernel(
            torch.cat([written, u, zeros], 2),
            torch.cat([zeros + _PROBE_STEP, delta, zeros], 2),
            A,
            torch.cat([one_each, B, unused], 2),
            torch.cat([unused, C, one_each], 2),
        )
    return out[..., size:-size], out[..., -size:]
