"""A rank's plan with a backend's launches for each stage. It is made once, for all layers."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._attention.routes import FusedRoute, Route
from dtensor_cp._compat.profiling import in_phase
from dtensor_cp._core.caching import sized_cache
from dtensor_cp._core.runs import Run, count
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
from dtensor_cp._kernels.registry import choose_backend, hardware_for
from dtensor_cp._kernels.request import Request, may_recur
from dtensor_cp._planning.rank_plan import RankPlan
from dtensor_cp._planning.ulysses import Heads
from dtensor_cp.masks._builtin import Builtin

# In backward, a launch on a GPU holds about eight times its queries. One of this size takes so long
# that more launches cost nothing.
_MOST_QUERY_ELEMENTS = 2**29
_log = logging.getLogger("dtensor_cp")


@dataclass(frozen=True)
class Launches:
    """The kernel launches that run between two transfers."""

    launches: Sequence[Launch]

    @in_phase("tiles")
    def forward(self, given: Operands, state: RunningState) -> None:
        for launch in self.launches:
            launch.forward(given, state)

    @in_phase("tiles backward")
    def backward(self, given: Operands, upstream: Upstream, totals: Totals) -> None:
        for launch in self.launches:
            launch.backward(given, upstream, totals)


class _OnSomeHeads(Launch):
    """Runs a launch on a slice of the query heads and of the KV heads."""

    def __init__(self, launch: Launch, query: Run, kv: Run) -> None:
        self._launch, self._query, self._kv = launch, slice(*query), slice(*kv)

    def forward(self, given: Operands, state: RunningState) -> None:
        own = RunningState(state.out.of_heads(self._query), state.lse[:, self._query])
        self._launch.forward(self._sliced(given), own)

    def backward(self, given: Operands, upstream: Upstream, totals: Totals) -> None:
        query, kv = self._query, self._kv
        of_rows = Upstream._make(t if t is None else t[:, query] for t in upstream)
        sums = totals.q.of_heads(query), totals.k.of_heads(kv), totals.v.of_heads(kv)
        self._launch.backward(self._sliced(given), of_rows, Totals(*sums, totals.learned))

    def _sliced(self, given: Operands) -> Operands:
        q, k, v = given.q[:, self._query], given.k[:, self._kv], given.v[:, self._kv]
        return given._replace(first_head=given.first_head + self._query.start, q=q, k=k, v=v)


class RankWork:
    """The launches and routes of one rank's plan.

    Its own tokens run in two parts: ``early`` hides the first fetch and ``late`` the last return.
    """

    def __init__(
        self, plan: RankPlan, request: Request, heads: Heads, device: torch.device
    ) -> None:
        self.moves_queries, self.upload = plan.moves_queries, Upload(device)
        is_fused = request.hardware.triton and request.dtype != torch.float64
        is_fused = is_fused and not plan.moves_queries and bool(heads.parts)
        self.has_lazy_sums = is_fused
        self._request, self._heads = request, heads

        own, *remote = pairs_of(plan, request)
        by_heads = list(self._launches(self._backend(own), own))
        self.early = Launches([launch for part in by_heads for launch in part[:1]])
        self.late = Launches([launch for part in by_heads for launch in part[1:]])
        self.remote: list[tuple[Route, Launches]] = []
        for stage, pairs in zip(plan.stages, remote, strict=True):
            backend = self._backend(pairs)
            keys_are_unsorted = len(stage.arrival) > 1 and not plan.moves_queries
            if backend and keys_are_unsorted and backend.reads_unsorted_keys(request, pairs):
                pairs, stage = replace(pairs, unsorted=stage.arrival), replace(stage, arrival=())
            launches = [launch for part in self._launches(backend, pairs) for launch in part]
            route = FusedRoute(stage, request, self.upload) if is_fused else Route(stage)
            self.remote.append((route, Launches(launches)))
        self.routes = [route for route, _ in self.remote]
        self.upload.send()

    def _backend(self, pairs: Pairs) -> Backend | None:
        if not (self._heads.parts and any(pairs.groups)):
            return None
        verdict = choose_backend(self._request, pairs)
        _log.debug("Stage %d runs on %s", pairs.stage, verdict)
        return verdict.backend

    def _launches(self, backend: Backend | None, pairs: Pairs) -> Iterator[list[Launch]]:
        """A stage's launches, for each run of heads whose query groups are of one size."""
        if backend is None:
            return
        parts = list(self._heads.parts)
        if self._request.hardware.triton:
            size = self._request.batch * len(pairs.rows) * self._request.padded_head_dim
            parts = [few for part in parts for few in _few_heads(*part, max(size, 1))]
        for query, kv in parts:
            request = self._request._replace(heads=count((query,)), kv_heads=count((kv,)))
            launches = backend.prepare(request, pairs, self.upload)
            self.has_lazy_sums &= all(launch.takes_lazy_sums for launch in launches)
            is_sliced = len(parts) > 1
            yield [_OnSomeHeads(one, query, kv) for one in launches] if is_sliced else launches


def _few_heads(query: Run, kv: Run, head_elements: int) -> Iterator[tuple[Run, Run]]:
    """Cuts heads into runs of whole query groups, or of parts of one, that a launch can afford."""
    group, most = count((query,)) // count((kv,)), max(_MOST_QUERY_ELEMENTS // head_elements, 1)
    for first in range(*kv, step := max(most // group, 1)):
        stop = min(first + step, kv[1])
        start, end = (query[0] + (head - kv[0]) * group for head in (first, stop))
        for head in range(start, end, most):
            yield (head, min(head + most, end)), (first, stop)


def pairs_of(plan: RankPlan, request: Request) -> list[Pairs]:
    """The visible pairs of the rank's own tokens, and then those of each stage."""
    own = (plan.early_tiles, plan.late_tiles) if plan.stages else (plan.early_tiles,)
    result = [Pairs(0, own, plan.rows, plan.keys, request.batch, request.closed_form)]
    for i, stage in enumerate(plan.stages, start=1):
        sides = (stage.positions, plan.keys) if plan.moves_queries else (plan.rows, stage.positions)
        result.append(Pairs(i, (stage.tiles,), *sides, request.batch, request.closed_form))
    return result


def work_for(q: Tensor, k: Tensor, v: Tensor, problem: Problem, plan: RankPlan) -> RankWork:
    """The launches for a call, cached by its plan, shapes, dtype and options."""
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


_work = sized_cache(64, lambda work: work.upload.nbytes)(_compat.outside_modes(RankWork))
