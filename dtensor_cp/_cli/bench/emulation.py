"""Many ranks on one device: each runs the real executor in turn, and finds its messages ready."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from dtensor_cp import Plan
from dtensor_cp._attention.dispatch import run_schedule
from dtensor_cp._attention.routes import goes_by_head
from dtensor_cp._cli.bench.case import AttentionCase, Probe, Tensors, at, require_right
from dtensor_cp._cli.bench.timing import Method, TimedStep
from dtensor_cp._core.runs import as_index
from dtensor_cp._kernels.interface import Problem
from dtensor_cp._planning.rank_plan import plan_rank
from dtensor_cp._planning.ulysses import members, split_heads


class Emulation:
    def __init__(self, case: AttentionCase, plan: Plan) -> None:
        self._case, self._plan, forecast = case, plan, plan._forecast
        self._layout, self._tiles = forecast.layout, case.tiles
        is_auto = plan.strategy == "auto"
        self._schedule = (
            forecast.choices()[0].schedule if is_auto else forecast.schedule(plan.strategy)
        )
        self._heads = split_heads(case.text.heads, case.text.kv_heads, self._schedule.ulysses_size)

    @property
    def exposed_seconds(self) -> float:
        """What the cost model's links add to the time of compute alone."""
        forecast, instant = self._plan._forecast, {"latency": 1e-12, "bandwidth": 1e30}
        instant |= {f"cross_{name}": value for name, value in instant.items()}
        free = replace(forecast, profile=replace(forecast.profile, **instant))  # type: ignore[arg-type]
        return forecast.cost(self._schedule).seconds - free.cost(self._schedule).seconds

    def sample(self, most: int) -> list[int]:
        """The ranks with the most work, traffic and tokens, and then others."""
        plan, ranks = self._plan, range(self._plan.world_size)
        traffic = [a + b for a, b in zip(plan.keys_sent, plan.keys_received, strict=True)]
        by_size = (
            sorted(ranks, key=sizes.__getitem__)[::-1]
            for sizes in (plan.work, traffic, plan.tokens)
        )
        (first, *second), busiest, longest = by_size
        spread = ranks[:: max(len(ranks) // 4, 1)]
        wanted = first, busiest[0], longest[0], *second[:1], *spread, *ranks
        return sorted(list(dict.fromkeys(wanted))[:most])

    def checked_step(self, rank: int) -> TimedStep:
        """A rank's step, once its results have been checked against the definition."""
        # Other ranks' rows have no gradient in the check, so zeros are their true replies.
        positions = as_index(self._layout.runs[rank])
        heads = slice(*self._heads[rank % len(self._heads)].query)
        probe = Probe(self._case, positions, heads)
        require_right(probe.error(self._step(rank, probe.tensors).results()[0], positions))
        return self._step(rank, self._case.tensors)

    def _step(self, rank: int, full: Tensors) -> TimedStep:
        text, layouts = self._case.text, (self._layout, self._layout)
        heads = split_heads(text.heads, text.kv_heads, 1)[0]
        problem = Problem(self._case.mask, self._tiles, text.head_dim**-0.5, heads)
        transport = _ScriptedTransport(cycle(list(self._messages(rank, full))))
        run = partial(run_schedule, problem=problem, layouts=layouts, rank=rank)

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return run((q, k, v), schedule=self._schedule, transport=transport)[0]

        return TimedStep([Method(attend, as_index(self._layout.runs[rank]))], full)

    def _messages(self, rank: int, full: Tensors) -> Iterator[Tensor | None]:
        """What the rank receives in forward and backward, in order. None stands for zeros."""
        own = self._heads[rank % len(self._heads)]
        heads = own.query, own.kv, own.kv, own.query
        q, k, v, grad_out = (t[:, slice(*run)] for t, run in zip(full, heads, strict=True))
        peers = [self._layout.runs[m] for m in members(rank, len(self._heads)) if m != rank]

        def swapped(*tensors: Tensor) -> Tensor:
            return torch.cat([at(t, as_index(runs)).flatten() for runs in peers for t in tensors])

        fetches = []
        for stage in plan_rank(
            self._tiles, self._layout, self._layout, rank, self._schedule
        ).stages:
            positions = as_index(stage.positions.runs)[as_index(stage.arrival)]
            both = torch.cat([at(k, positions), at(v, positions)], 3)
            fetches.append((both if goes_by_head(stage, k) else both.permute(2, 0, 1, 3)).flatten())
        yield from [swapped(q, k, v), *fetches, None, swapped(grad_out)] if peers else fetches
        # Backward posts each stage's fetch before it returns the gradients of the stage before.
        yield from fetches[:1]
        for i in range(len(fetches)):
            yield from [*fetches[i + 1 : i + 2], None]
        yield from [None] if peers else []


@dataclass
class _ScriptedTransport:
    messages: Iterator[Tensor | None]

    def __call__(self, received: Tensor, *_: Any) -> "_ScriptedTransport":
        message = next(self.messages)
        if message is None:
            received.zero_()
        else:
            received.copy_(message)
        return self

    def wait(self) -> None:
        pass
