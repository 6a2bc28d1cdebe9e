"""Runs in place of a Transformers attention function, where that is known to give the same."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dtensor_cp._core.runs import runs_of
from dtensor_cp._integrations.transformers.lazy import LazyMask
from dtensor_cp._integrations.transformers.recognition import as_plain_attention
from dtensor_cp._integrations.transformers.tracing import PlainAttention
from dtensor_cp._ops.attention import sharded_attention
from dtensor_cp._tensor.sharded import Sharded, replicate
from dtensor_cp.masks._base import Kind, Mask, Tile, Tiles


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
    plain = as_plain_attention(original, module, (q, k, v, lazy), options) if ours else None
    if plain is None:
        return original(module, q, k, v, lazy.built(), **options)
    # Only the rows of an additive mask can be swamped, and sinks take those over.
    is_eager = lazy.dtype != torch.bool and plain.sinks is None
    search = is_eager and lazy.blind_rows is None
    out, lse = _attention(q, k, v, lazy.mask, plain, return_lse=search)
    if lse is not None:
        lazy.blind_rows = _Rows.of(replicate(lse[:, 0].isneginf()))
    if is_eager and lazy.blind_rows is not None and lazy.blind_rows.tiles(0, k.size(2)):
        out = out + _attention(q, k, v, lazy.blind_rows, plain, swamped=True)[0]
    return out.transpose(1, 2).contiguous(), None


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask,
    plain: PlainAttention,
    return_lse: bool = False,
    swamped: bool = False,
) -> tuple[Tensor, Tensor | None]:
    cap = plain.softcap

    def score_mod(score: Tensor, *indices: Tensor) -> Tensor:
        score = score if cap is None else torch.tanh(score / cap) * cap
        return score - score.detach() if swamped else score

    return sharded_attention(
        q,
        k,
        v,
        mask,
        score_mod if swamped or cap is not None else None,
        plain.scale,
        dropout_p=plain.dropout_p,
        return_lse=return_lse,
        sinks=plain.sinks,
        detach_lse=True,  # a checkpoint's recomputation does not ask for it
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
