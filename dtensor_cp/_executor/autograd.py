"""Attention over a plan, as one differentiable op on local tensors."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from dtensor_cp import _compat
from dtensor_cp._executor.exchange import Fetcher, Returner, halves
from dtensor_cp._executor.tiles import (
    BackwardPass,
    ForwardPass,
    Keys,
    Problem,
    zeros_to_accumulate,
)
from dtensor_cp._kernels.interface import Upstream
from dtensor_cp._planning.rank_plan import RankPlan


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    problem: Problem,
    plan: RankPlan,
    group: dist.ProcessGroup | None,
) -> tuple[Tensor, Tensor]:
    """This rank's rows of ``(out, lse)``. Every rank of ``group`` must call it."""
    return _Attention.apply(problem, plan, group, q, k, v, problem.sinks, *problem.learned)


class _Attention(torch.autograd.Function):
    """Backward fetches remote K/V again, so that only local tensors are kept."""

    @staticmethod
    def forward(
        ctx: Any, problem: Problem, plan: RankPlan, group: Any, *tensors: Tensor
    ) -> tuple[Tensor, Tensor]:
        q, k, v = (tensor.detach() for tensor in tensors[:3])
        with torch.autocast(q.device.type, enabled=False), _compat.outside_selective_checkpoint():
            remote = Fetcher(k, v, plan.stages, group)
            work = ForwardPass(q, v.size(-1), plan.rows, problem)
            local = Keys(0, plan.keys, k, v)
            work.run(plan.early_tiles + plan.late_tiles, local)
            for i, (stage, message) in enumerate(remote, start=1):
                work.run(stage.tiles, Keys(i, stage.keys, *halves(message, k.size(-1))))
        out = work.out.to(q.dtype)
        captured = problem.score_mod.captured if problem.score_mod else []
        read = problem.sinks, *problem.mask.tensors, *captured  # so that a change to one raises
        ctx.save_for_backward(*tensors[:3], out, work.lse, *read)
        ctx.call = problem, plan, group, work.trace
        ctx.set_materialize_grads(False)
        return out, work.lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Any, ...]:
        q, k, v, out, lse = (tensor.detach() for tensor in ctx.saved_tensors[:5])
        problem, plan, group, trace = ctx.call
        grad_out = torch.zeros_like(out) if grad_out is None else grad_out
        with torch.autocast(q.device.type, enabled=False):
            remote = Fetcher(k, v, plan.stages, group)
            work = BackwardPass(
                q, plan.rows, problem, trace, Upstream(out, lse, grad_out, grad_lse)
            )
            dk, dv = zeros_to_accumulate(k), zeros_to_accumulate(v)
            returner = Returner(dk, dv, group)
            local = Keys(0, plan.keys, k, v)
            work.run(plan.early_tiles, local, dk, dv)
            for i, (stage, message) in enumerate(remote, start=1):
                gradients = zeros_to_accumulate(message)
                keys = Keys(i, stage.keys, *halves(message, k.size(-1)))
                work.run(stage.tiles, keys, *halves(gradients, k.size(-1)))
                returner.send(stage, gradients)
            work.run(plan.late_tiles, local, dk, dv)
            returner.finish()
        # Autograd rounds each gradient to its input's dtype, once.
        return None, None, None, work.dq, dk, dv, work.sink_gradient(), *work.d_learned
