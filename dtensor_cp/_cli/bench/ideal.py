"""Ways to compute a case on one device. The fastest, divided by the ranks, is the ideal."""

from collections.abc import Callable, Iterator
from functools import partial
from inspect import signature
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

from dtensor_cp import attention
from dtensor_cp._cli.bench.case import Case, Probe, Tensors, at, require_right
from dtensor_cp._cli.bench.rivals import block_mask, compiled_flex
from dtensor_cp._cli.bench.timing import Step
from dtensor_cp._core.runs import Run
from dtensor_cp._kernels.interface import additive
from dtensor_cp.masks._window import Window

OURS_ALONE = "dtensor_cp on one device"
_BACKENDS = SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION
_LARGEST_MASKS = 2**28  # pairs


class Piece(NamedTuple):
    rows: Run
    keys: Run
    attend: Callable[..., Tensor]


def candidates(case: Case) -> Iterator[tuple[str, Callable[[], list[Piece]]]]:
    documents, whole = case.documents, (0, case.text.seq_len)
    if documents is not None and case.device.type == "cuda":
        for backend in _BACKENDS:
            yield f"SDPA, {backend.name.lower()}", partial(_by_document, documents, backend)
        if len(documents) > 1:
            yield "varlen_attn", lambda: [Piece(whole, whole, _varlen(case))]
    elif isinstance(case.mask, Window) and not case.mask.after and case.device.type == "cuda":
        yield "varlen_attn", lambda: [Piece(whole, whole, _varlen(case, case.mask.before))]
    elif documents is not None:
        yield "SDPA", partial(_by_document, documents, None)
    else:
        for height in (256, 1024):
            yield f"SDPA in strips of {height}", partial(_strips, case, height)
    if case.device.type == "cuda":
        flex = partial(compiled_flex(), enable_gqa=True)
        yield "flex", lambda: [Piece(whole, whole, partial(flex, block_mask=block_mask(case)))]
    yield OURS_ALONE, partial(ours_alone, case)


def ours_alone(case: Case) -> list[Piece]:
    whole = 0, case.text.seq_len
    return [Piece(whole, whole, partial(attention, mask=case.mask))]


def split_by_heads(case: Case, rank: int, ranks: int) -> Step | None:
    """A control: what the machine gives a perfect split, with all of its ranks busy."""
    if case.text.kv_heads % ranks or ranks == 1:
        return None
    own = Tensors._make(tensor.chunk(ranks, 1)[rank] for tensor in case.tensors)
    return step_of(ours_alone(case), own)


def checked_step(pieces: list[Piece], case: Case, probe: Probe) -> Step:
    totals = [torch.zeros_like(case.tensors[i]) for i in (0, 0, 1, 2)]
    for piece, results in zip(pieces, step_of(pieces, probe.tensors).results(), strict=True):
        places = piece.rows, piece.rows, piece.keys, piece.keys
        for total, place, result in zip(totals, places, results, strict=True):
            total[:, :, slice(*place)] += result.detach()
    require_right(probe.error(totals, torch.arange(case.text.seq_len)))
    return step_of(pieces, case.tensors)


def step_of(pieces: list[Piece], whole: Tensors) -> Step:
    def cut(piece: Piece) -> list[Tensor]:
        places = piece.rows, piece.keys, piece.keys, piece.rows
        return [at(t, torch.arange(*place)) for t, place in zip(whole, places, strict=True)]

    return Step([(piece.attend, cut(piece)) for piece in pieces], whole.q.device)


def _by_document(lengths: list[int], backend: SDPBackend | None) -> list[Piece]:
    def attend(*tensors: Any) -> Tensor:
        with sdpa_kernel(backend or SDPBackend.FLASH_ATTENTION):
            return sdpa(*tensors, is_causal=True, enable_gqa=True)  # type: ignore[misc]

    return [Piece(run, run, attend) for run in pairwise(accumulate(lengths, initial=0))]


def _varlen(case: Case, keys_before: int = -1) -> Callable[..., Tensor]:
    from torch.nn.attention.varlen import varlen_attn

    lengths = (case.documents or [case.text.seq_len]) * case.text.batch
    bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=case.device)
    # torch 2.11 takes grouped heads without being told.
    options: Any = {"enable_gqa": True} if "enable_gqa" in signature(varlen_attn).parameters else {}

    def attend(*tensors: Tensor) -> Tensor:
        q, k, v = (t.transpose(1, 2).flatten(0, 1) for t in tensors)
        sizes = bounds, bounds, max(lengths), max(lengths)
        out: Any = varlen_attn(q, k, v, *sizes, window_size=(keys_before, 0), **options)
        return out.unflatten(0, (case.text.batch, -1)).transpose(1, 2)

    return attend


def _strips(case: Case, height: int) -> list[Piece]:
    """Each strip of rows takes the range of keys that it sees, under a dense mask."""
    length, pieces, pairs = case.text.seq_len, [], 0
    for rows in pairwise([*range(0, length, height), length]):
        visible = case.visible(torch.arange(*rows), torch.arange(length))
        seen = visible.flatten(0, 2).any(0).nonzero()
        keys = int(seen[0]), int(seen[-1]) + 1
        visible = visible[..., slice(*keys)]
        mask = None if visible.all() else additive(visible, case.dtype).contiguous()
        pairs += 0 if mask is None else mask.numel()
        if pairs > _LARGEST_MASKS:
            raise ValueError("its dense masks would be too large")
        pieces.append(Piece(rows, keys, partial(sdpa, attn_mask=mask, enable_gqa=True)))
    return pieces
