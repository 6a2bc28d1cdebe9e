"""Ways to compute a case on one device. The fastest, divided by the ranks, is the ideal."""

from collections.abc import Callable, Iterator
from functools import partial
from inspect import signature
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

from dtensor_cp import attention
from dtensor_cp._cli.bench.baselines import block_mask, compiled_flex
from dtensor_cp._cli.bench.case import AttentionCase, Probe, Tensors, require_right
from dtensor_cp._cli.bench.timing import Method, TimedStep
from dtensor_cp._kernels.interface import additive
from dtensor_cp.masks._window import Window

OURS_ALONE = "dtensor_cp on one device"
_BACKENDS = SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION
_LARGEST_MASKS = 2**28  # pairs


def candidates(case: AttentionCase) -> Iterator[tuple[str, Callable[[], list[Method]]]]:
    """Each way's name, and what sets up its calls, which together cover the mask."""
    documents, tokens = case.documents, torch.arange(case.text.seq_len)
    if documents is not None and case.device.type == "cuda":
        for backend in _BACKENDS:
            yield f"SDPA, {backend.name.lower()}", partial(_by_document, documents, backend)
        if len(documents) > 1:
            yield "varlen_attn", lambda: [Method(_varlen(case), tokens)]
    elif isinstance(case.mask, Window) and not case.mask.after and case.device.type == "cuda":
        yield "varlen_attn", lambda: [Method(_varlen(case, case.mask.before), tokens)]
    elif documents is not None:
        yield "SDPA", partial(_by_document, documents, None)
    else:
        for height in (256, 1024):
            yield f"SDPA in strips of {height}", partial(_strips, case, height)
    if case.device.type == "cuda":
        flex = partial(compiled_flex(), enable_gqa=True)
        yield "flex", lambda: [Method(partial(flex, block_mask=block_mask(case)), tokens)]
    yield OURS_ALONE, partial(ours_alone, case)


def ours_alone(case: AttentionCase) -> list[Method]:
    return [Method(partial(attention, mask=case.mask), torch.arange(case.text.seq_len))]


def split_by_heads(case: AttentionCase, rank: int, ranks: int) -> TimedStep | None:
    """A control: what the machine gives a perfect split, with all of its ranks busy."""
    if case.text.kv_heads % ranks or ranks == 1:
        return None
    own = Tensors._make(tensor.chunk(ranks, 1)[rank] for tensor in case.tensors)
    return TimedStep(ours_alone(case), own)


def checked_step(pieces: list[Method], case: AttentionCase, probe: Probe) -> TimedStep:
    totals = [torch.zeros_like(case.tensors[i]) for i in (0, 0, 1, 2)]
    for piece, results in zip(pieces, TimedStep(pieces, probe.tensors).results(), strict=True):
        places = piece.positions, piece.positions, piece.key_positions, piece.key_positions
        for total, place, result in zip(totals, places, results, strict=True):
            total[:, :, place] += result.detach()
    require_right(probe.error(totals, torch.arange(case.text.seq_len)))
    return TimedStep(pieces, case.tensors)


def _by_document(lengths: list[int], backend: SDPBackend | None) -> list[Method]:
    def attend(*tensors: Any) -> Tensor:
        with sdpa_kernel(backend or SDPBackend.FLASH_ATTENTION):
            return sdpa(*tensors, is_causal=True, enable_gqa=True)  # type: ignore[misc]

    return [Method(attend, rows) for rows in torch.arange(sum(lengths)).split(lengths)]


def _varlen(case: AttentionCase, keys_before: int = -1) -> Callable[..., Tensor]:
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


def _strips(case: AttentionCase, height: int) -> list[Method]:
    """Each strip of rows takes the range of keys that it sees, under a dense mask."""
    length, pieces, pairs = case.text.seq_len, [], 0
    for rows in torch.arange(length).split(height):
        visible = case.visible(rows, torch.arange(length))
        seen = visible.flatten(0, 2).any(0).nonzero()
        keys = int(seen[0]), int(seen[-1]) + 1
        visible = visible[..., slice(*keys)]
        mask = None if visible.all() else additive(visible, case.dtype).contiguous()
        pairs += 0 if mask is None else mask.numel()
        if pairs > _LARGEST_MASKS:
            raise ValueError("its dense masks would be too large")
        attend = partial(sdpa, attn_mask=mask, enable_gqa=True)
        pieces.append(Method(attend, rows, keys=torch.arange(*keys)))
    return pieces
