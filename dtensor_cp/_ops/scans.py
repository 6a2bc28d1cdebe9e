"""Cumulative sums, products and extremes. Along the sequence, only totals travel.

Each rank scans its own tokens in ascending order, as if there were no others. What a run of tokens
then lacks is, from each other rank, the value that its scan had reached before that run.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._core.caching import sized_cache
from dtensor_cp._core.calls import ops
from dtensor_cp._core.collectives import Split, reshard
from dtensor_cp._core.halos import fetch
from dtensor_cp._core.layout import Layout
from dtensor_cp._core.runs import CPU, Runs, as_index, runs_of
from dtensor_cp._core.states import acc_dtype
from dtensor_cp._core.uploads import Uploaded
from dtensor_cp._tensor.meta import CONTIGUOUS
from dtensor_cp._tensor.rule_table import OpCall, Route, axis, rule
from dtensor_cp._tensor.sharded import Sharded, shard_as, wrap

# For each scan: its neutral value, its reduction, and its op on two values.
_ARITHMETIC: dict[str, tuple[float, Callable[..., Tensor], Callable[..., Tensor]]] = {
    "cumsum": (0, torch.sum, torch.add),
    "cumprod": (1, torch.prod, torch.mul),
    "logcumsumexp": (-math.inf, torch.logsumexp, torch.logaddexp),
}


@dataclass(frozen=True)
class _RunTotals:
    reads: tuple[Runs, ...]  # for each rank: the last positions of the runs that it needs
    table: Uploaded  # [own runs * ranks]: 1 + a total's place among those, or 0 for none
    run_of_token: Uploaded


@sized_cache(64, lambda totals: totals.table.nbytes + totals.run_of_token.nbytes)
@_compat.outside_modes
def _totals(layout: Layout, rank: int, device: torch.device) -> _RunTotals:
    bounds = [torch.tensor(own, dtype=torch.int64, device=CPU).view(-1, 2) for own in layout.runs]
    every = torch.cat(bounds)
    owners = torch.cat([torch.full_like(own[:, 0], owner) for owner, own in enumerate(bounds)])
    # before[i, r] is the last position of rank r in front of run i, or -1.
    columns = []
    for own in bounds:
        lasts = torch.cat([own.new_zeros(1), own[:, 1]]) - 1
        columns.append(lasts[torch.searchsorted(lasts, every[:, 0].contiguous()) - 1])
    before = torch.stack(columns, 1).scatter_(1, owners[:, None], -1)
    rows = before.split([len(own) for own in bounds])
    needed = [own[own >= 0].unique() for own in rows]
    table = torch.searchsorted(needed[rank], rows[rank].flatten(), right=True)
    run_of_token = torch.repeat_interleave(bounds[rank][:, 1] - bounds[rank][:, 0])
    reads = tuple(runs_of(positions) for positions in needed)
    return _RunTotals(reads, Uploaded(table, device), Uploaded(run_of_token, device))


class _Scan:
    """The steps that all scans of ``x`` share. They work on shards in ascending order."""

    def __init__(self, x: Sharded) -> None:
        self.x, self.ranks, self.dim = x, x._context.ranks, x._split.dim
        self.split = Split(self.dim, x._split.layout.ascending)
        self.totals = _totals(self.split.layout, self.ranks.rank, x.device)

    def tokens(self) -> Tensor:
        return shard_as(self.x, self.split, self.x._context)

    def earlier(self, scanned: Tensor, neutral: Any) -> Tensor:
        """The other ranks' totals, with ``[own runs, ranks]`` in place of the tokens."""
        fetched = fetch(scanned, self.split, self.totals.reads, self.ranks)
        none = fetched.new_full(self.split.resized(fetched.shape, 1), neutral)
        listed = torch.cat([none, fetched], self.dim).index_select(
            self.dim, self.totals.table.tensor
        )
        runs = len(self.split.layout.runs[self.ranks.rank])
        return listed.unflatten(self.dim, (runs, self.ranks.size))

    def per_token(self, per_run: Tensor) -> Tensor:
        return per_run.index_select(self.dim, self.totals.run_of_token.tensor)

    def result(self, shard: Tensor) -> Sharded:
        shard = reshard(shard, self.split, self.x._split, self.ranks)
        return wrap(shard.contiguous(), self.x._split, self.x._context, CONTIGUOUS)


@rule(ops("cumsum cumsum_ cumprod cumprod_ cummax cummin logcumsumexp"))
def scan(call: OpCall, input: Sharded, dim: int, *, dtype: Any = None) -> Route:
    along, name = axis(dim, input.ndim), call.name.rstrip("_")
    if along is None or not isinstance(input, Sharded):
        return None
    in_place = call.target is input
    if along != input._split.dim or input._context.ranks.size == 1 == len(
        input._split.layout.runs[0]
    ):
        return call.local(input, target=input if in_place else None)
    if not input.numel() or (in_place and dtype not in (None, input.dtype)):
        return None
    if name not in _ARITHMETIC:
        return None if input.is_complex() or dtype else partial(_extremes, name, input)
    if name == "logcumsumexp" and (dtype or not input.is_floating_point()):
        return None
    if (input.dtype if in_place else dtype) == torch.bool:
        return None
    if in_place:
        return lambda: input.copy_(_accumulated(name, input.clone(), input.dtype))
    return partial(_accumulated, name, input, dtype)


def _accumulated(name: str, x: Any, dtype: torch.dtype | None) -> Tensor:
    (neutral, reduce, combine), op, steps = _ARITHMETIC[name], getattr(torch, name), _Scan(x)
    # Integers and autocast widen the result.
    dtype = dtype or op(x._shard.new_empty(0), 0).dtype
    tokens = steps.tokens().to(dtype).to(acc_dtype(dtype))
    if name == "logcumsumexp":
        # The gradient of a rank's leading -inf would be NaN, though other ranks' tokens precede it.
        tokens = tokens.masked_fill(tokens.isneginf(), -math.inf)
    scanned = op(tokens, steps.dim)
    carried = reduce(steps.earlier(scanned, neutral), steps.dim + 1)
    return steps.result(combine(scanned, steps.per_token(carried)).to(dtype))


def _extremes(name: str, x: Sharded) -> Any:
    steps, dim = _Scan(x), x._split.dim
    values, offsets = getattr(torch, name)(steps.tokens(), dim)
    positions = as_index(steps.split.layout.runs[steps.ranks.rank], x.device)[offsets]

    def best(values: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Over ``dim + 1``. As in torch, NaN beats any number, and the latest wins a tie."""
        peak = (torch.amax if name == "cummax" else torch.amin)(values.detach(), dim + 1, True)
        position, which = positions.where((values == peak) | values.isnan(), -1).max(dim + 1, True)
        return values.gather(dim + 1, which).squeeze(dim + 1), position.squeeze(dim + 1)

    worst = _bounds(x.dtype)[name == "cummin"]
    carried = best(steps.earlier(values, worst), steps.earlier(positions, -1))
    pairs = zip((values, positions), carried, strict=True)
    found = best(*(torch.stack([own, steps.per_token(other)], dim + 1) for own, other in pairs))
    return getattr(torch.return_types, name)([steps.result(shard) for shard in found])


def _bounds(dtype: torch.dtype) -> tuple[Any, Any]:
    if dtype.is_floating_point:
        return -math.inf, math.inf
    return (
        (False, True) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    )
