"""Runs in place of a Transformers attention function, where that is known to give the same."""

import inspect
import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dtensor_cp import _compat
from dtensor_cp._integrations.transformers.lazy import LazyMask
from dtensor_cp._runs import runs_of
from dtensor_cp._tensor.attention import sharded_attention
from dtensor_cp._tensor.sharded import Sharded, whole_of
from dtensor_cp.masks._base import Kind, Mask, Tile, Tiles
from dtensor_cp.masks._causal import Causal

_UNDERSTOOD = {"dropout", "scaling", "softcap", "s_aux", "sliding_window", "is_causal"}
_verdicts: weakref.WeakKeyDictionary[nn.Module, dict[Any, Any]] = weakref.WeakKeyDictionary()


@torch.compiler.disable
def attend(
    original: Callable[..., Any],
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lazy: LazyMask,
    **options: Any,
) -> Any:
    ours = any(isinstance(tensor, Sharded) for tensor in (q, k, v)) and lazy.dense is None
    heeded = heeded_options(original, module, q, k, v, lazy.dtype, options) if ours else None
    if heeded is None:
        return original(module, q, k, v, lazy.built(), **options)
    options = heeded
    # Only the rows of an additive mask can be swamped, and sinks take those over.
    is_eager = lazy.dtype != torch.bool and options.get("s_aux") is None
    search = is_eager and lazy.blind_rows is None
    out, lse = _attention(q, k, v, lazy.mask, options, return_lse=search)
    if lse is not None:
        lazy.blind_rows = _Rows.of(whole_of(lse.detach()[:, 0].isneginf()))
    if is_eager and lazy.blind_rows is not None and lazy.blind_rows.tiles(0, k.size(2)):
        out = out + _attention(q, k, v, lazy.blind_rows, options, swamped=True)[0]
    return out.transpose(1, 2).contiguous(), None


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask,
    options: dict[str, Any],
    return_lse: bool = False,
    swamped: bool = False,
) -> tuple[Tensor, Tensor | None]:
    cap = options.get("softcap")

    def score_mod(score: Tensor, *indices: Tensor) -> Tensor:
        score = score if cap is None else torch.tanh(score / cap) * cap
        return score - score.detach() if swamped else score

    return sharded_attention(
        q,
        k,
        v,
        mask,
        score_mod if swamped or cap is not None else None,
        options.get("scaling"),
        dropout_p=options.get("dropout") or 0.0,
        return_lse=return_lse,
        sinks=options.get("s_aux"),
    )


@dataclass(frozen=True)
class _Rows(Mask):
    """Some rows see every key.

    Eager attention hides a key by adding the lowest finite number. A padded query that sees no key
    then averages over all of them, and with left padding the loss reads one such row.
    """

    rows: tuple[tuple[int, tuple[int, int]], ...]  # each a batch row and a run

    @classmethod
    def of(cls, flags: Tensor) -> "_Rows":
        by_batch = (runs_of(row.nonzero().flatten()) for row in flags.cpu())
        return cls(tuple((batch, run) for batch, runs in enumerate(by_batch) for run in runs))

    def tiles(self, q_len: int, k_len: int) -> Tiles:
        return Tiles(Tile(run, (0, k_len), Kind.FULL, batch=batch) for batch, run in self.rows)


def heeded_options(
    original: Callable[..., Any],
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask_dtype: torch.dtype,
    options: dict[str, Any],
) -> dict[str, Any] | None:
    """The options with which our attention equals ``original``, or None if there are none.

    Each model has its own eager function, so each layer's is tried once on a few tokens.
    """
    key = original, *(options.get(name) is None for name in sorted(options)), *sorted(options)
    verdicts = _verdicts.setdefault(module, {})
    if key not in verdicts:
        declared = set(inspect.signature(original).parameters) - _UNDERSTOOD
        sizes = [(t.size(1), t.size(3)) for t in (q, k, v)]
        is_known = all(options.get(name) is None for name in declared)
        trial = original, module, sizes, q.device, mask_dtype, options
        verdicts[key] = _overrides_that_agree(*trial) if is_known else None
    return None if verdicts[key] is None else options | verdicts[key]


@_compat.bookkeeping
def _overrides_that_agree(
    original: Callable[..., Any],
    module: nn.Module,
    sizes: list[tuple[int, int]],
    device: torch.device,
    mask_dtype: torch.dtype,
    options: dict[str, Any],
) -> dict[str, None] | None:
    length, generator = 8, torch.Generator().manual_seed(0)
    q, k, v = (
        torch.randn(
            1, heads, length, size, generator=generator, device="cpu", dtype=torch.float32
        ).to(device)
        for heads, size in sizes
    )
    q[:, :, length // 2 :] *= 16  # large enough scores to show a cap
    mask = torch.ones(1, 1, length, length, dtype=torch.bool, device=device).tril()
    mask = mask if mask_dtype == torch.bool else torch.where(mask, 0, torch.finfo(q.dtype).min)
    options = {**options, "dropout": 0.0}
    with (
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        torch.autograd.graph.saved_tensors_hooks(
            Tensor.detach, Tensor.detach
        ),  # not a checkpoint's
    ):
        try:
            expected = original(module, q, k, v, mask, **options)[0]
        except Exception:  # it needs more than we can make up; the real call will say what
            return None

        def error(overrides: dict[str, None]) -> float:
            actual = _attention(q, k, v, Causal(), options | overrides)[0].transpose(1, 2)
            if (actual.shape, actual.requires_grad) != (expected.shape, expected.requires_grad):
                return math.inf
            return float((actual - expected).detach().abs().max())

        # A function may ignore the cap, and a wide one shows too little to fail the tolerance.
        candidates: list[dict[str, None]] = [{}]
        candidates += [] if options.get("softcap") is None else [{"softcap": None}]
        errors = list(map(error, candidates))
    return candidates[errors.index(min(errors))] if min(errors) <= 2e-2 else None
