"""From the mask function that Transformers hands over to a mask that knows its tiles."""

import inspect
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from dtensor_cp._core.runs import as_index, runs_of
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


def translate(
    function: Callable[..., Tensor],
    padding: Tensor | None,
    shape: tuple[int, int, int],
    offset: int,
    device: torch.device,
) -> Mask:
    """``shape`` is batch, queries and keys. The first query is at key position ``offset``."""

    def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        seen = function(b, h, q_idx + offset, kv_idx)
        return seen if padding is None else seen & padding[b, kv_idx]

    general = FunctionMask(record(mask_mod, device, replicate), shape[0], 1, device)
    known = _recognised(function)
    if known is None:
        return general
    known = Offset(known, offset) if offset else known
    known = known if padding is None else known & Padding.of(padding)
    # Names say what a function is meant to do; another release may mean something else by them.
    return known if _agree(known, general, shape, device) else general


def is_plain(function: Callable[..., Tensor], causal: bool) -> bool:
    return _recognised(function) == (Causal() if causal else _ALL)


def _recognised(function: Any) -> Builtin | None:
    if not inspect.isfunction(function) or function.__module__ != "transformers.masking_utils":
        return None
    name, closure = (
        function.__qualname__.partition(".")[0],
        inspect.getclosurevars(function).nonlocals,
    )
    if name in ("causal_mask_function", "bidirectional_mask_function"):
        return Causal() if name == "causal_mask_function" else _ALL
    if name in ("and_masks", "or_masks") and closure.get("mask_functions"):
        parts = [_recognised(part) for part in closure["mask_functions"]]
        join = operator.and_ if name == "and_masks" else operator.or_
        return None if None in parts else reduce(join, parts)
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
    if name == "remap_positions_for_packed_sequence":
        # Within a document, positions and indices differ by a constant, which these masks ignore.
        inner = _recognised(closure.get("mask_function"))
        return inner if inner is not None and _is_relative(inner) else None
    return None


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
