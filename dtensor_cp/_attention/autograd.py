"""Attention over a plan, as one differentiable op on local tensors."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from dtensor_cp import _compat
from dtensor_cp._attention import stages
from dtensor_cp._attention.buffers import new_state, result_of
from dtensor_cp._attention.exchange import Transport
from dtensor_cp._attention.work import work_for
from dtensor_cp._compat.selective import kept_or_computed
from dtensor_cp._kernels.interface import Operands, Problem, Upstream
from dtensor_cp._kernels.triton.glue import new_rows
from dtensor_cp._planning.rank_plan import RankPlan


def attend(
    q: Tensor, k: Tensor, v: Tensor, problem: Problem, plan: RankPlan, transport: Transport
) -> tuple[Tensor, Tensor]:
    """This rank's rows of ``(out, lse)``. Every rank must call it."""
    sinks = problem.sinks
    if sinks is not None:
        sinks = sinks[slice(*problem.heads.query)]
    return _attention(problem, plan, transport, q, k, v, sinks, *problem.learned)


class _PlannedAttention(torch.autograd.Function):
    """Attention that saves only local tensors: backward fetches the remote tokens again."""

    @staticmethod
    def forward(
        ctx: Any, problem: Problem, plan: RankPlan, transport: Transport, *tensors: Tensor
    ) -> tuple[Tensor, Tensor]:
        (q, k, v), sinks = map(Tensor.detach, tensors[:3]), tensors[3]

        def compute() -> tuple[Tensor, Tensor, Any]:
            work, saved = work_for(q, k, v, problem, plan), dict[Any, Any]()
            state = new_state(q, v.size(-1), work.has_lazy_sums)
            if sinks is not None:
                state.lse.copy_(sinks.detach()[:, None])
            own = Operands(problem, saved, problem.heads.query[0], q, k, v)
            stages.forward(work, own, transport, state)
            out = result_of(state.out)
            return out if out.dtype is q.dtype else out.to(q.dtype), state.lse, (work, saved)

        with _without_autocast(q):
            out, lse, chosen = kept_or_computed(compute, q.device)
        captured = problem.score_mod.captured if problem.score_mod else []
        read = *problem.mask.tensors, *captured  # so that a change to one raises
        ctx.save_for_backward(*tensors[:3], out, lse, sinks, *read)
        ctx.call = _reading(problem, ()), transport, *chosen
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            return once_differentiable(_PlannedAttention.backward)(ctx, grad_out, grad_lse)
        saved = ctx.saved_tensors
        (q, k, v, out, lse), sinks = map(Tensor.detach, saved[:5]), saved[5]
        problem, transport, work, kept = ctx.call
        problem = _reading(problem, saved[6:])
        grad_out = torch.zeros_like(out) if grad_out is None else grad_out
        if grad_lse is None and problem.lse_has_gradient and work.moves_queries:
            grad_lse = torch.zeros_like(lse)  # it travels, and another rank may have one
        with _without_autocast(q):
            # exp(-inf - 0) is 0, so an empty row gets no gradient.
            finite = new_rows(lse, lse.dtype) if work.has_lazy_sums else torch.empty_like(lse)
            torch.nan_to_num(lse, math.nan, math.inf, 0.0, out=finite)
            upstream = Upstream(out, finite, grad_out, grad_lse)
            own = Operands(problem, kept, problem.heads.query[0], q, k, v)
            grads, d_learned = stages.backward(work, own, transport, upstream)
            d_sinks = _sink_gradient(sinks, upstream) if ctx.needs_input_grad[6] else None
        # Autograd rounds each gradient to its input's dtype, once.
        return None, None, None, *grads, d_sinks, *d_learned


_attention = _compat.quick_apply(_PlannedAttention)


def _reading(problem: Problem, tensors: Sequence[Tensor]) -> Problem:
    mask = problem.mask.with_tensors(tensors)
    return problem if mask is problem.mask else replace(problem, mask=mask)


def _without_autocast(like: Tensor) -> AbstractContextManager[Any]:
    is_on = _compat.is_any_autocast_enabled()
    return torch.autocast(like.device.type, enabled=False) if is_on else nullcontext()


def _sink_gradient(sinks: Tensor, upstream: Upstream) -> Tensor:
    out, lse, grad_out, grad_lse = upstream
    pull = -(grad_out.to(lse.dtype) * out).sum(-1) + (0 if grad_lse is None else grad_lse)
    return ((sinks[:, None] - lse).exp() * pull).sum((0, 2))
