"""The `Integration` for diffusers: its denoisers, attention backends and pipelines."""

import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.modeling_utils import ModelMixin
from torch import Tensor, nn

from dtensor_cp._compat.dynamo import sees_shards
from dtensor_cp._core.trees import map_tensors
from dtensor_cp._ops.attention import sharded_attention
from dtensor_cp._style.integration import ForwardCall, Integration
from dtensor_cp._style.outputs import once_each
from dtensor_cp._tensor.sharded import Sharded, replicate
from dtensor_cp.masks._causal import Causal
from dtensor_cp.masks._window import Window

_PIPELINES = "diffusers.pipelines.", "diffusers.modular_pipelines."
# These call SDPA or flex_attention, which sharded tensors reach by themselves.
_TORCH_KERNELS = "cudnn", "efficient", "flash", "math"
_TORCH_BACKENDS = "native", "flex", *(f"_native_{kernel}" for kernel in _TORCH_KERNELS)
_routing = threading.Lock()


class Diffusers(Integration):
    model_class = ModelMixin

    @staticmethod
    def prepare(module: nn.Module) -> None:
        kinds = (kind for part in module.modules() for kind in type(part).__mro__)
        if any(kind.__module__.startswith("diffusers.") for kind in kinds):
            _route_backends()
        if any(isinstance(part, ModelMixin) for part in module.modules()):
            module.register_forward_hook(_replicate_for_pipelines)

    def main_input(self) -> str | None:
        names = inspect.signature(self.model.forward).parameters
        return next((name for name in ("hidden_states", "vision_tokens") if name in names), None)

    def is_grid(self, name: str, tensor: Tensor) -> bool | None:
        if tensor.ndim > 3 or name == "x":
            return True
        # Latents of sound are [batch, channels, time]; packed ones are [batch, tokens, channels].
        config = getattr(self.model, "config", {})
        channels = config.get("in_channels") or config.get("io_channels")
        has_convolution = any(isinstance(part, nn.Conv1d) for part in self.model.children())
        return True if has_convolution and channels == tensor.size(1) != tensor.size(2) else None

    def per_token_inputs(self) -> Sequence[str]:
        return "timestep", "vision_timesteps", "prior_token_id", "encoder_hidden_states"

    def layer_masks(self) -> list[None]:
        return [None]

    def forward_context(self, call: ForwardCall) -> AbstractContextManager[Any]:
        own = getattr(self.model, "_parallel_config", None)
        if getattr(own, "context_parallel_config", None) is not None:
            raise ValueError(
                f"{type(self.model).__name__} has both ContextParallel and diffusers' own context "
                "parallelism, which would split it twice. Leave out `enable_parallelism`."
            )
        _route_backends()  # the model may have been unpickled
        return nullcontext()


@torch.compiler.disable
def _replicate_for_pipelines(module: nn.Module, args: Any, output: Any) -> Any:
    """A pipeline hands the prediction to a scheduler and a VAE, which expect plain tensors."""
    return map_tensors(once_each(replicate), output) if _is_in_pipeline() else None


def _is_in_pipeline() -> bool:
    """Whether a pipeline makes this call. Nothing runs around one, so only the stack shows it."""
    base = getattr(sys.modules.get("diffusers.pipelines.pipeline_utils"), "DiffusionPipeline", ())
    return any(
        frame.f_globals.get("__name__", "").startswith(_PIPELINES)
        or (frame.f_code.co_name == "__call__" and isinstance(frame.f_locals.get("self"), base))
        for frame, _ in traceback.walk_stack(None)
    )


def _route_backends() -> None:
    """Makes the dispatcher's kernels, which take only plain tensors, send sharded ones to us."""
    from diffusers.models.attention_dispatch import _AttentionBackendRegistry

    backends = _AttentionBackendRegistry._backends
    with _routing:
        for name, backend in backends.items():
            if name.value not in _TORCH_BACKENDS and not hasattr(backend, "_dtensor_cp_routed"):
                backends[name] = _routed(backend)


def _routed(backend: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(backend)
    def route(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            is_ours = sees_shards(query, key, value)
        else:
            is_ours = any(isinstance(tensor, Sharded) for tensor in (query, key, value))
        return (_attend if is_ours else backend)(query, key, value, *args, **kwargs)

    route._dtensor_cp_routed = True  # type: ignore[attr-defined]
    return route


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    deterministic: bool = False,
    return_lse: bool = False,
    return_attn_probs: bool = False,
    _parallel_config: Any = None,
) -> Any:
    """Exact attention on ``[batch, tokens, heads, head_dim]``, in place of any backend."""
    if return_lse or return_attn_probs:
        raise NotImplementedError(
            "Attention backends disagree on the layout of the lse. For sharded tensors, call "
            "dtensor_cp.attention with return_lse=True."
        )
    q, k, v = (tensor.transpose(1, 2) for tensor in (query, key, value))
    has_window = tuple(window_size) != (-1, -1)
    if (is_causal or has_window) and (attn_mask is not None or q.size(2) != k.size(2)):
        raise NotImplementedError(
            "Attention backends disagree on is_causal and window_size beside a mask, or with "
            'unequal lengths. Call model.set_attention_backend("native").'
        )
    if attn_mask is not None and attn_mask.ndim in (2, 3):  # the batch comes first
        attn_mask = attn_mask[:, None, None] if attn_mask.ndim == 2 else attn_mask[:, None]
    if not (has_window or softcap):
        options = {"scale": scale, "enable_gqa": q.size(1) != k.size(1)}
        out = F.scaled_dot_product_attention(q, k, v, attn_mask, dropout_p, is_causal, **options)  # type: ignore[arg-type]
        return out.transpose(1, 2)
    mask: Any = Causal() if is_causal else attn_mask
    if has_window:
        before, after = (k.size(2) if side < 0 else side for side in window_size)
        mask = Window(before, 0 if is_causal else after)
    capped = (lambda score, *_: softcap * torch.tanh(score / softcap)) if softcap else None
    attend = torch.compiler.disable(sharded_attention)
    return attend(q, k, v, mask, capped, scale, dropout_p=dropout_p)[0].transpose(1, 2)
