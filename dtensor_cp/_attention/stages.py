"""A rank's forward and backward loops, which overlap each stage with the next one's transfer."""

import math
from collections.abc import Sequence

from torch import Tensor

from dtensor_cp._attention.buffers import new_gradients, one_pass, result_of, zeros_to_accumulate
from dtensor_cp._attention.exchange import Fetcher, Returner, Transport
from dtensor_cp._attention.work import RankWork
from dtensor_cp._core.states import acc_dtype
from dtensor_cp._kernels.interface import Operands, RunningState, Sum, Totals, Upstream


@one_pass()
def forward(work: RankWork, own: Operands, transport: Transport, state: RunningState) -> None:
    """Merges into ``state`` the states of all keys that the rank's rows see."""
    work.upload.use()
    if not work.moves_queries:
        remote = Fetcher([own.k, own.v], own.q.dtype, work.routes, transport)
        work.early.forward(own, state)
        work.late.forward(own, state)
        for i, (_, launches) in enumerate(work.remote):
            launches.forward(Operands(*own[:4], *remote.take(i)), state)
        return

    remote = Fetcher([own.q], own.q.dtype, work.routes, transport)
    returner = Returner([state.out, Sum(state.lse[..., None])], transport, are_states=True)
    work.early.forward(own, state)
    for i, (route, launches) in enumerate(work.remote):
        remote_queries = own._replace(q=remote.take(i)[0])
        states, (out, lse) = returner.blank(route)
        launches.forward(remote_queries, RunningState(out, lse.value[..., 0].fill_(-math.inf)))
        returner.send(route, states)
    work.late.forward(own, state)
    returner.finish()


@one_pass()
def backward(
    work: RankWork, own: Operands, transport: Transport, upstream: Upstream
) -> tuple[list[Tensor], list[Tensor]]:
    """The gradients of q, k and v, and those of `Problem.learned`. It fetches the tokens again."""
    work.upload.use()
    if work.moves_queries:
        of_rows = (t if t.ndim == 4 else t[..., None] for t in upstream if t is not None)
        remote = Fetcher([own.q, *of_rows], acc_dtype(own.q.dtype), work.routes, transport)
    else:
        remote = Fetcher([own.k, own.v], own.q.dtype, work.routes, transport)
    dq, dk, dv = new_gradients([own.q, own.k, own.v], work.has_lazy_sums)
    learned = [zeros_to_accumulate(tensor) for tensor in own.problem.learned]
    totals = Totals(dq, dk, dv, learned)
    returner = Returner([dq] if work.moves_queries else [dk, dv], transport)

    work.early.backward(own, upstream, totals)
    for i, (route, launches) in enumerate(work.remote):
        received = remote.take(i)
        message, theirs = returner.blank(route)
        if work.moves_queries:
            q, their_upstream = _unpacked(received, own.q)
            launches.backward(own._replace(q=q), their_upstream, totals._replace(q=theirs[0]))
        else:
            remote_keys = Operands(*own[:4], *received)
            launches.backward(remote_keys, upstream, Totals(dq, theirs[0], theirs[1], learned))
        returner.send(route, message)
    work.late.backward(own, upstream, totals)
    returner.finish()
    return [result_of(total) for total in (dq, dk, dv)], learned


def _unpacked(received: Sequence[Tensor], like: Tensor) -> tuple[Tensor, Upstream]:
    q, out, lse, grad_out, *grad_lse = received
    q, out, grad_out = (t.to(like.dtype).contiguous() for t in (q, out, grad_out))
    return q, Upstream(out, lse[..., 0].contiguous(), grad_out, *(t[..., 0] for t in grad_lse))
