"""Attention over a plan, as one differentiable op on local tensors."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from dtensor_cp import _compat
from dtensor_cp._compat.selective import kept_or_computed
from dtensor_cp._executor import stages
from dtensor_cp._executor.exchange import Transport
from dtensor_cp._executor.tiles import Operands, Problem, TileWork, Trace
from dtensor_cp._kernels.interface import Upstream
from dtensor_cp._planning.rank_plan import RankPlan
from dtensor_cp._states import empty_state


def attend(
    q: Tensor, k: Tensor, v: Tensor, problem: Problem, plan: RankPlan, transport: Transport
) -> tuple[Tensor, Tensor]:
    """This rank's rows of ``(out, lse)``. Every rank must call it."""
    sinks = problem.sinks
    if sinks is not None:
        sinks = sinks[slice(*problem.heads.query)]
    return _attention(problem, plan, transport, q, k, v, sinks, *problem.learned)


class _Attention(torch.autograd.Function):
    """Backward fetches remote tokens again, so that only local tensors are kept."""

    @staticmethod
    def forward(
        ctx: Any, problem: Problem, plan: RankPlan, transport: Transport, *tensors: Tensor
    ) -> tuple[Tensor, Tensor]:
        (q, k, v), sinks = map(Tensor.detach, tensors[:3]), tensors[3]

        def compute() -> tuple[Tensor, Tensor, Trace]:
            work = TileWork(problem, Trace())
            out, lse = empty_state(q, v.size(-1))
            if sinks is not None:
                lse.copy_(sinks.detach()[:, None])
            stages.forward(
                work, Operands(0, plan.rows, plan.keys, q, k, v), plan, transport, out, lse
            )
            return out if out.dtype is q.dtype else out.to(q.dtype), lse, work.trace

        with _without_autocast(q):
            out, lse, trace = kept_or_computed(compute, q.device)
        captured = problem.score_mod.captured if problem.score_mod else []
        read = *problem.mask.tensors, *captured  # so that a change to one raises
        ctx.save_for_backward(*tensors[:3], out, lse, sinks, *read)
        ctx.call = problem, plan, transport, trace
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            return once_differentiable(_Attention.backward)(ctx, grad_out, grad_lse)
        *saved, sinks = ctx.saved_tensors[:6]
        q, k, v, out, lse = map(Tensor.detach, saved)
        problem, plan, transport, trace = ctx.call
        grad_out = torch.zeros_like(out) if grad_out is None else grad_out
        if grad_lse is None and problem.returns_lse and plan.moves_queries:
            grad_lse = torch.zeros_like(lse)  # it travels, and another rank may have one
        with _without_autocast(q):
            # exp(-inf - 0) is 0, so an empty row gets no gradient.
            upstream = Upstream(out, lse.nan_to_num(math.nan, math.inf, 0.0), grad_out, grad_lse)
            work = TileWork(problem, trace, with_gradients=True)
            own = Operands(0, plan.rows, plan.keys, q, k, v)
            grads = stages.backward(work, own, plan, transport, upstream)
            d_sinks = _sink_gradient(sinks, upstream) if ctx.needs_input_grad[6] else None
        # Autograd rounds each gradient to its input's dtype, once.
        return None, None, None, *grads, d_sinks, *work.d_learned


_attention = _compat.quick_apply(_Attention)


def _without_autocast(like: Tensor) -> AbstractContextManager[Any]:
    is_on = _compat.is_any_autocast_enabled()
    return torch.autocast(like.device.type, enabled=False) if is_on else nullcontext()


def _sink_gradient(sinks: Tensor, upstream: Upstream) -> Tensor:
    out, lse, grad_out, grad_lse = upstream
    pull = -(grad_out.to(lse.dtype) * out).sum(-1) + (0 if grad_lse is None else grad_lse)
    return ((sinks[:, None] - lse).exp() * pull).sum((0, 2))
