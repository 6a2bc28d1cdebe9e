"""A rank's plan with a backend's launches for each stage. It is made once, for all layers."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._attention.routes import FusedRoute, Route
from dtensor_cp._compat.profiling import in_phase
from dtensor_cp._core.caching import sized_cache
from dtensor_cp._core.runs import count
from dtensor_cp._core.uploads import Upload
from dtensor_cp._kernels.interface import (
    Backend,
    Launch,
    Operands,
    Pairs,
    Problem,
    RunningState,
    Totals,
    Upstream,
)
from dtensor_cp._kernels.registry import choose_backend
from dtensor_cp._kernels.request import Request, hardware_for, may_recur
from dtensor_cp._planning.rank_plan import RankPlan
from dtensor_cp._planning.ulysses import Heads
from dtensor_cp.masks._builtin import Builtin

_log = logging.getLogger("dtensor_cp")


class _Step(NamedTuple):
    """A launch, and its heads unless it takes all."""

    launch: Launch
    heads: tuple[slice, slice] | None  # of q, and of k and v


@dataclass(frozen=True)
class Steps:
    """The work between two transfers."""

    steps: Sequence[_Step]

    @in_phase("tiles")
    def forward(self, given: Operands, state: RunningState, saved: dict[Any, Any]) -> None:
        for launch, heads in self.steps:
            if heads is None:
                launch.forward(given, state, saved)
            else:
                own = RunningState(state.out.of_heads(heads[0]), state.lse[:, heads[0]])
                launch.forward(_of_heads(given, *heads), own, saved)

    @in_phase("tiles backward")
    def backward(
        self, given: Operands, upstream: Upstream, totals: Totals, saved: dict[Any, Any]
    ) -> None:
        for launch, heads in self.steps:
            if heads is None:
                launch.backward(given, upstream, totals, saved)
                continue
            query, kv = heads
            of_rows = Upstream._make(t if t is None else t[:, query] for t in upstream)
            sums = totals.q.of_heads(query), totals.k.of_heads(kv), totals.v.of_heads(kv)
            launch.backward(_of_heads(given, *heads), of_rows, Totals(*sums, totals.learned), saved)


def _of_heads(given: Operands, query: slice, kv: slice) -> Operands:
    problem, first_head, q, k, v = given
    return Operands(problem, first_head + query.start, q[:, query], k[:, kv], v[:, kv])


class RankWork:
    """In backward, ``early`` hides the first fetch and ``late`` the last return."""

    def __init__(
        self, plan: RankPlan, request: Request, heads: Heads, device: torch.device
    ) -> None:
        self.moves_queries, self.upload = plan.moves_queries, Upload(device)
        is_fused = request.hardware.triton and request.dtype != torch.float64
        is_fused = is_fused and not plan.moves_queries and bool(heads.parts)
        self.has_lazy_sums = is_fused
        self._request, self._heads = request, heads

        own, *remote = pairs_of(plan, request)
        by_heads = self._steps(self._backend(own), own)
        self.early = Steps([step for steps in by_heads for step in steps[:1]])
        self.late = Steps([step for steps in by_heads for step in steps[1:]])
        self.remote: list[Steps] = []
        self.routes: list[Route] = []
        for stage, pairs in zip(plan.stages, remote, strict=True):
            backend, keys_are_unsorted = (
                self._backend(pairs),
                len(stage.arrival) > 1 and not plan.moves_queries,
            )
            if backend and keys_are_unsorted and backend.reads_unsorted_keys(request, pairs):
                pairs, stage = replace(pairs, unsorted=stage.arrival), replace(stage, arrival=())
            self.remote.append(
                Steps([step for steps in self._steps(backend, pairs) for step in steps])
            )
            self.routes.append(
                FusedRoute(stage, request, self.upload) if is_fused else Route(stage)
            )
        self.upload.send()

    def _backend(self, pairs: Pairs) -> Backend | None:
        if not (self._heads.parts and any(pairs.groups)):
            return None
        verdict = choose_backend(self._request, pairs)
        _log.debug("Stage %d runs on %s", pairs.stage, verdict)
        self.has_lazy_sums &= verdict.backend.takes_lazy_sums
        return verdict.backend

    def _steps(self, backend: Backend | None, pairs: Pairs) -> list[list[_Step]]:
        """For each run of heads whose groups are of one size."""
        if backend is None:
            return []
        parts, by_heads = self._heads.parts, []
        for query, kv in parts:
            request = self._request._replace(heads=count((query,)), kv_heads=count((kv,)))
            heads = None if len(parts) == 1 else (slice(*query), slice(*kv))
            launches = backend.prepare(request, pairs, self.upload)
            by_heads.append([_Step(launch, heads) for launch in launches])
        return by_heads


def pairs_of(plan: RankPlan, request: Request) -> list[Pairs]:
    """Of the rank's own tokens, and then of each stage."""
    own = (plan.early_tiles, plan.late_tiles) if plan.stages else (plan.early_tiles,)
    result = [Pairs(0, own, plan.rows, plan.keys, request.batch, request.closed_form)]
    for i, stage in enumerate(plan.stages, start=1):
        sides = (stage.positions, plan.keys) if plan.moves_queries else (plan.rows, stage.positions)
        result.append(Pairs(i, (stage.tiles,), *sides, request.batch, request.closed_form))
    return result


def work_for(q: Tensor, k: Tensor, v: Tensor, problem: Problem, plan: RankPlan) -> RankWork:
    batch, heads, _, head_dim = q.shape
    hardware = hardware_for(q, k, v, problem.dropout_p)
    request = Request(
        *(hardware, q.dtype, batch, heads, k.size(1), head_dim, v.size(3)),
        builtin=problem.mask if isinstance(problem.mask, Builtin) else None,
        closed_form=getattr(problem.tiles, "closed_form", None),
        recurs=may_recur(problem.tiles),
        score_mod=problem.score_mod is not None,
        dropout=problem.dropout_p > 0,
        learns=bool(problem.learned),
        lse_has_gradient=problem.lse_has_gradient,
        positive_scale=problem.scale > 0,
    )
    return _work(plan, request, problem.heads, q.device)


@sized_cache(64, lambda work: work.upload.nbytes)
@_compat.outside_modes
def _work(plan: RankPlan, request: Request, heads: Heads, device: torch.device) -> RankWork:
    return RankWork(plan, request, heads, device)
