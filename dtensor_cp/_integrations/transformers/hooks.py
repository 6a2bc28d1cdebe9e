"""Our way into Transformers: its mask registry, and the lookup of attention functions.

Neither changes a model's config, and both do as before outside a context-parallel forward pass.
"""

import functools
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import masking_utils, modeling_utils

from dtensor_cp._integrations.transformers import experts
from dtensor_cp._integrations.transformers.attention import attend
from dtensor_cp._integrations.transformers.decoding import CachedTensor, decode
from dtensor_cp._integrations.transformers.lazy import LazyMask
from dtensor_cp._integrations.transformers.translation import is_plain, translate
from dtensor_cp._style.integration import ForwardCall
from dtensor_cp._tensor.sharded import replicate

# The split forward pass in progress, and whether it asks for the attention weights.
current: ContextVar[tuple[ForwardCall, bool] | None] = ContextVar("dtensor_cp_call", default=None)


@functools.cache
def install() -> None:
    experts.install()
    lookup = modeling_utils.ALL_ATTENTION_FUNCTIONS.get_interface

    # A registered function could not replace "eager": that name stands for each model's own.
    def get_interface(*args: Any, **kwargs: Any) -> Callable[..., Any]:
        found = lookup(*args, **kwargs)
        # Threads may both have installed this, and wrapped twice, no function is recognised.
        is_ours = isinstance(found, functools.partial) and found.func is _attention_function
        return found if is_ours else functools.partial(_attention_function, found)

    modeling_utils.ALL_ATTENTION_FUNCTIONS.get_interface = get_interface
    for name in ("sdpa", "eager"):
        original = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS[name]
        masking_utils.AttentionMaskInterface.register(name, _mask_function(original, name))


def _attention_function(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if len(args) == 5 - ("attention_mask" in kwargs) and isinstance(args[2], CachedTensor):
        return decode(original, *args, **kwargs)
    if len(args) == 5 and isinstance(args[4], LazyMask):
        return attend(original, *args, **kwargs)
    if len(args) == 4 and isinstance(kwargs.get("attention_mask"), LazyMask):
        lazy = kwargs.pop("attention_mask")
        return attend(original, *args, lazy, **kwargs)
    return original(*args, **kwargs)


def _mask_function(original: Callable[..., Any], name: str) -> Callable[..., Any]:
    @functools.wraps(original)
    def make_mask(*args: Any, **request: Any) -> Any:
        forward = None if args or torch.compiler.is_compiling() else current.get()
        lazy = None if forward is None else _lazy_mask(original, name, request, *forward)
        return original(*args, **request) if lazy is None else lazy

    return make_mask


def _lazy_mask(
    original: Callable[..., Any],
    name: str,
    request: dict[str, Any],
    call: ForwardCall,
    wants_weights: bool,
) -> LazyMask | None:
    """None leaves the mask to Transformers."""
    if not {"batch_size", "q_length", "kv_length", "mask_function", "device"} <= set(request):
        return None
    batch, q_len, k_len = shape = request["batch_size"], request["q_length"], request["kv_length"]
    function, device = request["mask_function"], torch.device(request["device"])
    offset, padding = request.get("q_offset", 0), request.get("attention_mask")
    if type(offset) is not int or request.get("kv_offset", 0) or 0 in shape:
        return None
    if padding is not None:
        if padding.ndim != 2:
            return None
        padding = F.pad(replicate(padding), (0, k_len - padding.size(1))).bool()
        padding = None if padding.all() else padding
    if call.document_start is not None and (q_len, offset) == (call.seq_len, 0):
        _warn_if_documents_meet(function, *call.document_start, device)

    # For these, Transformers builds no mask, and SDPA comes to us by itself.
    skips = [(True, "allow_is_causal_skip"), (False, "allow_is_bidirectional_skip")]
    is_skipped = any(request.get(flag) and is_plain(function, causal) for causal, flag in skips)
    if wants_weights or (name == "sdpa" and padding is None and not offset and is_skipped):
        return None
    dtype = torch.bool if name == "sdpa" else request.get("dtype", torch.float32)
    build = functools.partial(original, **{**request, **{flag: False for _, flag in skips}})
    like = torch.empty(0, dtype=dtype, device=device)
    mask = translate(function, padding, shape, offset, device)
    return LazyMask(mask, like, (batch, 1, q_len, k_len), build)


def _warn_if_documents_meet(
    function: Callable[..., Tensor], batch: int, start: int, device: torch.device
) -> None:
    if function(*torch.tensor([batch, 0, start, start - 1], device=device)):
        warnings.warn(
            f"position_ids restart at token {start}, as for packed documents, but this model lets "
            "them see each other, as it does on one device. Transformers keeps documents apart "
            "only with use_cache=False and no attention_mask, and only in some models.",
            stacklevel=2,
        )
