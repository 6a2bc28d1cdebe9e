"""Splits the recurrent and convolutional layers of Transformers' hybrid models.

Each model's file has its own copy of a few functions, which call a fused kernel where one is
installed. `ROUTES` says where their sharded calls go.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dtensor_cp._core.runs import Run
from dtensor_cp._core.states import acc_dtype
from dtensor_cp._integrations.transformers.routing import Routes
from dtensor_cp._ops import recurrent_kernels as kernels
from dtensor_cp._ops.recurrence import Summary, prefers_state
from dtensor_cp._tensor.sharded import Sharded, replicate
from dtensor_cp.extension import head_wise


def _unfused(*args: Any, **kwargs: Any) -> None:
    """Declines a kernel that fuses a whole layer. The model then calls its parts one by one."""


def _lightning(
    forward: Callable[..., Any],
    layer: Any,
    hidden_states: Sharded,
    position_embeddings: Any,
    attention_mask: Tensor | None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """MiniMax's lightning attention, whose scan lies in the middle of the layer's ``forward``."""
    cache = kwargs.get("cache", kwargs.get("past_key_values"))
    initial = None if cache is None else cache.get_linear_cache(layer.layer_idx)
    qkv = layer.act_fn(layer.qkv_proj(hidden_states))
    if attention_mask is not None:
        qkv = (qkv * attention_mask[:, :, None]).to(qkv.dtype)
    heads, size = layer.num_attention_heads, layer.head_dim
    qkv = qkv.unflatten(2, (heads, 3 * size))
    decays = [getattr(layer, name) for name in _DECAYS]

    def lightning_attention(qkv: Tensor, *decays: Tensor) -> tuple[Tensor, Tensor]:
        out, state = forward(_scan_alone(layer, decays), qkv.flatten(2), None, None)
        return out.unflatten(2, (-1, size)), state

    def lightning_run(_: Run, qkv: Tensor, rate: Tensor, *decays: Tensor) -> Summary:
        out, state = lightning_attention(qkv, rate, *decays)
        steps = torch.arange(1, qkv.size(1) + 1, device=qkv.device)
        decay = (-rate.flatten().to(acc_dtype(rate.dtype)) * steps[:, None]).exp()[..., None]

        def output(before: Tensor) -> Tensor:
            read = torch.einsum("blhk,bhkv->blhv", qkv[..., :size], before.to(qkv.dtype))
            return out + (read * decay).to(out.dtype)

        return Summary(state, decay[-1, ..., None].expand(len(qkv), -1, -1, -1), output)

    costs = len(qkv) * heads * size**2, kernels.nbytes_of(qkv) * 4 // 3, 1.3
    # The layer's own code takes a state only one token at a time.
    if initial is not None or prefers_state(qkv, heads, *costs):
        settings = {"initial_state": initial, "is_matrix": False, "wants_state": True}
        out, state = kernels.by_runs(lightning_run, (qkv, *decays), [1], **settings)
    else:
        out, state = kernels.split_heads(lightning_attention, (qkv, *decays), (2, 0, 0, 0, 1), 2)
    if cache is not None:
        cache.set_linear_cache(layer.layer_idx, state)
    gate = layer.output_gate(hidden_states).sigmoid()
    return layer.out_proj(gate * layer.norm(out.flatten(2))), state


_DECAYS = "slope_rate", "query_decay", "key_decay", "diagonal_decay"


def _scan_alone(layer: nn.Module, decays: tuple[Tensor, ...]) -> nn.Module:
    """A copy of a lightning attention layer that only scans, for the heads of these buffers."""
    bare = copy.copy(layer)
    skipped = dict.fromkeys(("qkv_proj", "act_fn", "norm", "out_proj"), lambda x: x)
    vars(bare).update(
        skipped | dict(zip(_DECAYS, decays, strict=True)),
        num_attention_heads=len(decays[0]),
        output_gate=lambda x: x.new_full((), torch.inf),  # its sigmoid is 1
    )
    return bare


def _rg_lru(
    scan: Callable[..., Any],
    layer: nn.Module,
    hidden_states: Sharded,
    recurrent_gate: Tensor,
    reset: Tensor,
    recurrent_states: Tensor | None,
    **options: Any,
) -> Any:
    """RecurrentGemma's scan, for ``[batch, tokens, channels]``."""

    def rg_lru(x: Tensor, gate: Tensor, reset: Tensor, state: Tensor | None = None) -> Any:
        return scan(layer, x, gate, reset, state, **options)

    def rg_lru_run(_: Run, x: Tensor, gate: Tensor, reset: Tensor) -> Summary:
        out, state = rg_lru(x, gate, reset)
        # `cumprod` would make the host look for zeros in backward.
        logs = gate.to(state.dtype).clamp(min=torch.finfo(state.dtype).tiny).log()
        decay = logs.cumsum(1).exp() * (reset.cumsum(1) == 0)
        return Summary(state, decay[:, -1], lambda s: out + (decay * s[:, None]).to(out.dtype))

    x, tensors = hidden_states, (hidden_states, recurrent_gate, reset)
    if prefers_state(x, x.size(2), len(x) * x.size(2), kernels.nbytes_of(x) * 3, 1.3):
        settings = {"initial_state": recurrent_states, "is_matrix": False, "wants_state": True}
        return kernels.by_runs(rg_lru_run, tensors, [1] * 3, **settings)
    return kernels.split_heads(rg_lru, (*tensors, recurrent_states), (2, 2, None, 1), 2)


def _recurrent_block(forward: Callable[..., Any], block: Any, *args: Any, **kwargs: Any) -> Any:
    """RecurrentGemma keeps its last few inputs for decoding, where every rank needs them."""
    result = forward(block, *args, **kwargs)
    block.conv1d_state = replicate(block.conv1d_state)
    return result


def _by_heads(head_dim: int, in_dims: Any, scan: Any, *args: Any, **kwargs: Any) -> Any:
    """For a recurrence that rescales its state as it goes, and so is not linear."""
    split = head_wise(scan, head_dim=head_dim, in_dims=in_dims, out_dims=head_dim)
    return split(*args, **kwargs)


ROUTES: Routes = {
    "causal_conv1d_fn": kernels.causal_conv1d,
    "torch_chunk_gated_delta_rule": kernels.delta_rule,
    "chunk_kimi_delta_attention": kernels.delta_rule,
    "mamba2_chunk_scan": kernels.mamba2_scan,
    "mamba_selective_scan": kernels.selective_scan,
    "mamba2_split_conv1d_scan_combined": _unfused,
    "mamba_inner_fn": _unfused,
    "MiniMaxLightningAttention.forward": _lightning,
    "RecurrentGemmaRglru._rnn_scan": _rg_lru,
    "RecurrentGemmaRecurrentBlock.forward": _recurrent_block,
    "rwkv_linear_attention": functools.partial(
        _by_heads, -1, dict.fromkeys(("time_decay", "time_first", "state"), -1)
    ),
    "xLSTMBackend.forward": functools.partial(
        _by_heads, 1, dict.fromkeys(("c_initial", "n_initial", "m_initial"), 1)
    ),
}
