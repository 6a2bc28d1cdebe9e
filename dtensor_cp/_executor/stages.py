"""The order of a rank's work and transfers. Either K/V travel, or the queries do."""

import math
from collections.abc import Sequence

from torch import Tensor

from dtensor_cp._executor.buffers import one_pass, zeros_to_accumulate
from dtensor_cp._executor.exchange import Fetcher, Returner, Transport
from dtensor_cp._executor.tiles import Operands, TileWork
from dtensor_cp._kernels.interface import Upstream
from dtensor_cp._planning.rank_plan import RankPlan, Stage
from dtensor_cp._runs import Runs, add_at, put_at, select
from dtensor_cp._states import merge_into, wide


@one_pass()
def forward(
    work: TileWork, own: Operands, plan: RankPlan, transport: Transport, out: Tensor, lse: Tensor
) -> None:
    """Merges into ``out`` and ``lse`` the states of all keys that the rank's rows see."""
    stages = work.trace.stages = (
        plan.stages if plan.moves_queries else work.as_taken(own, plan.stages)
    )
    if not plan.moves_queries:
        remote = Fetcher([own.k, own.v], own.q.dtype, stages, transport)
        work.forward(plan.early_tiles, own, out, lse)
        work.forward(plan.late_tiles, own, out, lse)
        for i, stage in enumerate(stages, start=1):
            work.forward(stage.tiles, _with_keys(own, i, stage, remote.take(i)), out, lse)
        return

    remote = Fetcher([own.q], own.q.dtype, stages, transport)
    returner = Returner([out, lse[..., None]], _merge_at, transport, "returning partial outputs")
    work.forward(plan.early_tiles, own, out, lse)
    for i, stage in enumerate(stages, start=1):
        visitors = Operands(i, stage.positions, own.keys, remote.take(i)[0], own.k, own.v)
        states, (their_out, their_lse) = returner.blank(stage)
        work.forward(stage.tiles, visitors, their_out, their_lse[..., 0].fill_(-math.inf))
        returner.send(stage, states)
    work.forward(plan.late_tiles, own, out, lse)
    returner.finish()


@one_pass()
def backward(
    work: TileWork, own: Operands, plan: RankPlan, transport: Transport, upstream: Upstream
) -> list[Tensor]:
    """The gradients of the rank's q, k and v, in fp32 or wider. It fetches the tokens again."""
    stages = work.trace.stages
    if plan.moves_queries:
        of_rows = (t if t.ndim == 4 else t[..., None] for t in upstream if t is not None)
        remote = Fetcher([own.q, *of_rows], wide(own.q.dtype), stages, transport)
    else:
        remote = Fetcher([own.k, own.v], own.q.dtype, stages, transport)
    dq, dk, dv = grads = [zeros_to_accumulate(t) for t in (own.q, own.k, own.v)]
    returner = Returner([dq] if plan.moves_queries else [dk, dv], _add_at, transport)

    work.backward(plan.early_tiles, own, upstream, grads)
    for i, stage in enumerate(stages, start=1):
        received = remote.take(i)
        message, theirs = returner.blank(stage)
        if plan.moves_queries:
            q, their_upstream = _unpacked(received, own.q)
            visitors = Operands(i, stage.positions, own.keys, q, own.k, own.v)
            work.backward(stage.tiles, visitors, their_upstream, [*theirs, dk, dv])
        else:
            visitors = _with_keys(own, i, stage, received)
            work.backward(stage.tiles, visitors, upstream, [dq, *theirs])
        returner.send(stage, message)
    work.backward(plan.late_tiles, own, upstream, grads)
    returner.finish()
    return grads


def _with_keys(own: Operands, i: int, stage: Stage, received: Sequence[Tensor]) -> Operands:
    return Operands(i, own.rows, stage.positions, own.q, received[0], received[1], stage.unsorted)


def _unpacked(received: Sequence[Tensor], like: Tensor) -> tuple[Tensor, Upstream]:
    q, out, lse, grad_out, *grad_lse = received
    q, out, grad_out = (t.to(like.dtype).contiguous() for t in (q, out, grad_out))
    return q, Upstream(out, lse[..., 0].contiguous(), grad_out, *(t[..., 0] for t in grad_lse))


def _add_at(totals: Sequence[Tensor], offsets: Runs, parts: Sequence[Tensor]) -> None:
    for total, part in zip(totals, parts, strict=True):
        add_at(total, 2, offsets, part)


def _merge_at(totals: Sequence[Tensor], offsets: Runs, state: Sequence[Tensor]) -> None:
    out, lse = totals[0], totals[1][..., 0]
    own_out, own_lse = select(out, 2, offsets), select(lse, 2, offsets)
    merge_into(own_out, own_lse, state[0], state[1][..., 0])
    if len(offsets) > 1:  # otherwise those were views
        put_at(out, 2, offsets, own_out)
        put_at(lse, 2, offsets, own_lse)
