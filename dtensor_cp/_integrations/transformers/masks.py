"""Turns the mask functions of Transformers into masks that know their tiles."""

import functools
import inspect
import operator
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dtensor_cp._core.runs import as_index, runs_of
from dtensor_cp._integrations.transformers.lazy import LazyMask
from dtensor_cp._style.integration import ForwardCall
from dtensor_cp._tensor.sharded import replicate
from dtensor_cp.masks._base import Mask
from dtensor_cp.masks._builtin import Builtin
from dtensor_cp.masks._causal import Causal
from dtensor_cp.masks._documents import documents_of
from dtensor_cp.masks._function import FunctionMask
from dtensor_cp.masks._offset import Offset
from dtensor_cp.masks._padding import Padding
from dtensor_cp.masks._recorded import record
from dtensor_cp.masks._window import Window

_FAR = 2**30
_ALL = Window(_FAR, _FAR)
_SAMPLED_ROWS = 8

# The split forward pass in progress, and whether it asks for the attention weights.
current: ContextVar[tuple[ForwardCall, bool] | None] = ContextVar("dtensor_cp_call", default=None)


def lazy_mask_function(original: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Wraps an entry of the mask registry, to give a `LazyMask` in a split forward pass."""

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
    """The mask for one of Transformers' requests, or None to let Transformers build it."""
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
    skips = [(Causal(), "allow_is_causal_skip"), (_ALL, "allow_is_bidirectional_skip")]
    is_skipped = any(request.get(flag) and _as_builtin(function) == mask for mask, flag in skips)
    if wants_weights or (name == "sdpa" and padding is None and not offset and is_skipped):
        return None
    dtype = torch.bool if name == "sdpa" else request.get("dtype", torch.float32)
    build = functools.partial(original, **{**request, **{flag: False for _, flag in skips}})
    mask = _translate(function, padding, shape, offset, device)
    return LazyMask.of(mask, (batch, 1, q_len, k_len), dtype, device, build)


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


def _translate(
    function: Callable[..., Tensor],
    padding: Tensor | None,
    shape: tuple[int, int, int],
    offset: int,
    device: torch.device,
) -> Mask:
    """The mask for ``shape``, (batch, queries, keys). The first query is at key ``offset``."""

    def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        seen = function(b, h, q_idx + offset, kv_idx)
        return seen if padding is None else seen & padding[b, kv_idx]

    general = FunctionMask(record(mask_mod, device, replicate), shape[0], 1, device)
    known = _as_builtin(function)
    if known is None:
        return general
    known = Offset(known, offset) if offset else known
    known = known if padding is None else known & Padding.of(padding)
    # Names say what a function is meant to do; another release may mean something else by them.
    return known if _agree(known, general, shape, device) else general


def _as_builtin(function: Any) -> Builtin | None:
    if not inspect.isfunction(function) or function.__module__ != "transformers.masking_utils":
        return None
    name, closure = (
        function.__qualname__.partition(".")[0],
        inspect.getclosurevars(function).nonlocals,
    )
    if name in ("causal_mask_function", "bidirectional_mask_function"):
        return Causal() if name == "causal_mask_function" else _ALL
    if name in ("and_masks", "or_masks") and closure.get("mask_functions"):
        parts = [_as_builtin(part) for part in closure["mask_functions"]]
        join = operator.and_ if name == "and_masks" else operator.or_
        return None if None in parts else functools.reduce(join, parts)
    if type(size := closure.get("sliding_window")) is int and size > 0:
        sides = {
            "sliding_window_overlay": (size - 1, _FAR),
            "sliding_window_bidirectional_overlay": (size, size),
        }
        return Window(*sides[name]) if name in sides else None
    if name == "packed_sequence_mask_function" and "packed_sequence_mask" in closure:
        numbers = replicate(closure["packed_sequence_mask"])
        ascending = bool((numbers.diff() >= 0).all())
        return documents_of(numbers.diff() != 0, causal=False) if ascending else None
    if name == "blockwise_overlay" and "block_sequence_ids" in closure:
        return _within_blocks(replicate(closure["block_sequence_ids"]).cpu())
    if name == "remap_positions_for_packed_sequence":
        # Within a document, positions and indices differ by a constant, which these masks ignore.
        inner = _as_builtin(closure.get("mask_function"))
        return inner if inner is not None and _is_relative(inner) else None
    return None


def _within_blocks(numbers: Tensor) -> Builtin | None:
    """Tokens with the same number, such as an image's, see each other. Those of -1 see nothing."""
    if numbers.ndim != 2 or not numbers.numel():
        return None
    is_first = F.pad(numbers.diff() != 0, (1, 0), value=True)
    for row, starts in zip(numbers, is_first & (numbers >= 0), strict=True):
        if len(row[starts].unique()) < starts.sum():  # a block lies in several places
            return None
    return documents_of(is_first[:, 1:], causal=False) & Padding.of(numbers >= 0)


def _is_relative(mask: Builtin) -> bool:
    parts = [getattr(mask, name) for name in ("first", "second") if hasattr(mask, name)]
    return all(map(_is_relative, parts)) if parts else isinstance(mask, (Causal, Window))


def _agree(known: Mask, general: Mask, shape: tuple[int, int, int], device: torch.device) -> bool:
    batch, q_len, k_len = shape
    if known.batch_size not in (None, batch):
        return False
    try:
        known.tiles(q_len, k_len)
    except ValueError:
        return False
    sample = as_index(((0, _SAMPLED_ROWS),)) * (q_len - 1) // (_SAMPLED_ROWS - 1)
    a, b = (m.piece(runs_of(sample), ((0, k_len),), device).bias for m in (known, general))
    return bool((a == b).all())
