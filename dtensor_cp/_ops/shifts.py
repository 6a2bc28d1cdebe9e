"""Ops that shift the sequence against itself. Only the tokens at the ends of runs travel."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dtensor_cp._core.calls import ops
from dtensor_cp._core.halos import fetch
from dtensor_cp._core.runs import CPU, Runs, joined
from dtensor_cp._ops.tokens import take_tokens
from dtensor_cp._ops.windows import Footprint, on_each_token, slide
from dtensor_cp._tensor.meta import CONTIGUOUS
from dtensor_cp._tensor.rule_table import OpCall, Route, axis, rule
from dtensor_cp._tensor.sharded import Sharded, shard_of, wrap


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple)) else [] if value is None else [value]


@rule(ops("roll"))
def roll(call: OpCall, input: Sharded, shifts: Any, dims: Any = None) -> Route:
    steps, along = _listed(shifts), [axis(dim, input.ndim) for dim in _listed(dims)]
    if not all(type(step) is int for step in steps) or not input.numel():
        return None
    if not along and len(steps) == 1:
        return lambda: input.flatten().roll(steps[0], 0).view(input.shape)
    if None in along or len(steps) != len(along) or not along:
        return None
    own, layout = input._split
    if own not in along:
        return call.local(input)
    shift = sum(step for step, dim in zip(steps, along, strict=True) if dim == own)
    others = [0 if dim == own else step for step, dim in zip(steps, along, strict=True)]

    def rolled() -> Tensor:
        reads = tuple(_wrapped(runs, -shift, layout.length) for runs in layout.runs)
        shard = shard_of(input)
        moved = fetch(shard, input._split, reads, input._context.ranks)
        if any(others) or moved is shard:
            moved = moved.roll(others, _listed(dims))
        return wrap(moved.contiguous(), input._split, input._context, CONTIGUOUS)

    return rolled


def _wrapped(runs: Runs, shift: int, length: int) -> Runs:
    """The positions ``(p + shift) % length``."""
    result = []
    for start, stop in runs:
        first = (start + shift) % length
        end = first + stop - start
        result += [(first, min(end, length)), (0, end - length)]
    return joined(result)


@rule(ops("diff"))
def diff(
    call: OpCall,
    input: Tensor,
    n: int = 1,
    dim: int = -1,
    prepend: Tensor | None = None,
    append: Tensor | None = None,
) -> Route:
    along = axis(dim, input.ndim)
    if along is None or type(n) is not int or n < 1:
        return None
    parts = [part for part in (prepend, input, append) if part is not None]
    if len({(part.ndim, part.shape[:along], part.shape[along + 1 :]) for part in parts}) > 1:
        return None
    if len(parts) > 1:
        return lambda: torch.cat(parts, along).diff(n, along)
    x = call.sharded[0]
    if along != x._split.dim:
        return call.local(x)
    if n >= x.size(along):
        return lambda: x.narrow(along, 0, 0).clone()
    shape = Footprint(n + 1, 1, 0, x.size(along) - n)
    return partial(slide, x, shape, partial(torch.diff, n=n, dim=along))


@rule(ops("constant_pad_nd", torch))
def constant_pad(call: OpCall, input: Tensor, pad: Sequence[int], value: Any = 0) -> Route:
    is_a_float = isinstance(value, (int, float)) and float(value) == value  # as `F.pad` takes it
    return partial(F.pad, input, pad, value=value) if is_a_float else None


def pad_with_tokens(call: OpCall, x: Sharded, pad: Sequence[int], mode: str) -> Route:
    """`F.pad` in a mode that repeats tokens. The copies stay with the owners of the originals."""
    (dim, layout), padded = x._split, len(pad) // 2
    if len(pad) not in (2, 4, 6) or x.ndim - padded not in (1, 2) or not x.numel():
        return None
    at, length = 2 * (x.ndim - 1 - dim), layout.length
    if at >= len(pad):
        return call.local(x) if x.ndim - padded == 2 and dim == 0 else partial(on_each_token, call)
    most = {"reflect": length - 1, "circular": length, "replicate": max(pad)}.get(mode)
    if most is None or min(pad) < 0 or x.dtype == torch.bool or max(pad[at : at + 2]) > most:
        return None

    def end(start: int, stop: int) -> Tensor:
        positions = torch.arange(start, stop, device=CPU)
        if mode == "reflect":
            positions = length - 1 - (length - 1 - positions.abs()).abs()
        return take_tokens(
            x, positions % length if mode == "circular" else positions.clamp(0, length - 1)
        )

    def with_ends() -> Tensor:
        result: Any = torch.cat([end(-pad[at], 0), x, end(length, length + pad[at + 1])], dim)
        others = [*pad[:at], 0, 0, *pad[at + 2 :]]
        if not any(others):
            return result
        # As a window of one token, since torch cannot pad an empty shard.
        return slide(result, Footprint(1, 1, 0, result.size(dim)), lambda t: F.pad(t, others, mode))

    return with_ends
