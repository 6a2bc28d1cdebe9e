"""Times the real executor with messages of one number, and fits a rank's own costs to it."""

import time
from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from dtensor_cp import masks
from dtensor_cp._attention.dispatch import run_schedule
from dtensor_cp._attention.exchange import over
from dtensor_cp._core.layout import zigzag
from dtensor_cp._kernels.interface import Problem
from dtensor_cp._planning.cost import estimate
from dtensor_cp._planning.outline import Shape
from dtensor_cp._planning.profile import Profile
from dtensor_cp._planning.schedules import schedule_for
from dtensor_cp._planning.ulysses import split_heads
from dtensor_cp.masks._base import Everything, Mask
from dtensor_cp.replay import _world
from dtensor_cp.replay._calibration.fitting import fit_costs

_RANKS = 2  # of the calls that are timed, whatever the job's size
_LONG_S, _LONGEST = 0.03, 2**17
_IN_A_ROW = 3  # timed after one more, as a model's layers repeat a shape
_RATES = ("attention_flops", "memory_bandwidth")
_TIMES = ("score_time", "call_time", "setup_time", "message_time")


class KernelCase(NamedTuple):
    mask: Mask
    length: int
    heads: int
    kv_heads: int
    head_dim: int
    strategy: str = "sparse"

    def predicted(self, profile: Profile, itemsize: int) -> float:
        layout, tiles = zigzag(self.length, _RANKS), self.mask.tiles(self.length, self.length)
        shape = Shape(1, self.heads, self.kv_heads, self.head_dim, self.head_dim, itemsize)
        schedule = schedule_for(self.strategy, _RANKS)
        return estimate(tiles, layout, layout, shape, schedule, profile).seconds


def cases(long: int) -> list[KernelCase]:
    """Calls that tell the six costs apart. Most lengths are ragged: kernels favour round ones."""
    causal = masks.causal()
    return [
        KernelCase(causal, long, 4, 4, 64),
        KernelCase(causal, long // 2 - 29, 8, 2, 128),
        KernelCase(Everything(), long // 2, 8, 8, 32),
        KernelCase(causal, long // 4 + 90, 8, 8, 64, "ulysses"),
        KernelCase(causal, long // 8 + 45, 4, 4, 64),
        KernelCase(causal, 50, 2, 2, 64),
        KernelCase(masks.documents([12] * 4), 48, 2, 2, 64),
        KernelCase(masks.documents([411, 53, 227, 139, 610, 98, 285] * 2), 3646, 8, 4, 64),
        KernelCase(masks.documents([110] * 24), 2640, 1, 1, 32),
        KernelCase(masks.sliding_window(long // 7), long, 4, 2, 64),
    ]


def time_cases(
    device: torch.device, dtype: torch.dtype, rounds: int
) -> list[tuple[KernelCase, float]]:
    """Each case with its seconds, forward plus backward: the slowest rank's median."""
    long = 512
    while long < _LONGEST and timed(cases(long)[:1], device, dtype, 1)[0] < _LONG_S:
        long *= 2
    return list(zip(cases(long), timed(cases(long), device, dtype, rounds), strict=True))


def fit_kernel(times: Sequence[tuple[KernelCase, float]], itemsize: int, base: Profile) -> Profile:
    """``base`` with the kernel costs that fit the times. One that they do not show is kept."""
    rates = dict.fromkeys((*_RATES, "bandwidth", "cross_bandwidth"), 1e60)
    delays = dict.fromkeys((*_TIMES, "latency", "cross_latency", "transport_time"), 1e-60)
    free, names = _with(base, rates | delays), (*_RATES, *_TIMES)
    # The ranks' loads are alike, so a prediction is all but linear in the costs.
    amounts = [
        [case.predicted(_with(free, {name: 1}), itemsize) for name in names] for case, _ in times
    ]
    costs, _ = fit_costs(amounts, [seconds for _, seconds in times])
    shown = {name: cost for name, cost in zip(names, costs, strict=True) if cost}
    fitted = {name: 1 / cost if name in _RATES else cost for name, cost in shown.items()}
    return _with(base, {"score_time": 0.0, "setup_time": 0.0, "message_time": 0.0} | fitted)


def _with(profile: Profile, changes: dict[str, Any]) -> Profile:
    return replace(profile, **changes)


def timed(
    cases: Sequence[KernelCase], device: torch.device, dtype: torch.dtype, rounds: int
) -> list[float]:
    calls = [_TimedAttention(case, device, dtype) for case in cases]
    own: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for times, call in zip(own, calls, strict=True):
            times += [call.seconds() for _ in range(1 + _IN_A_ROW)][1:]
    slowest = torch.tensor(_world.gather(own, device), dtype=torch.float64, device="cpu").amax(0)
    return [median(times) for times in slowest.tolist()]


class _TimedAttention:
    def __init__(self, case: KernelCase, device: torch.device, dtype: torch.dtype) -> None:
        layout, rank = zigzag(case.length, _RANKS), dist.get_rank() % _RANKS
        generator = torch.Generator(device).manual_seed(0)
        options: dict[str, Any] = {"dtype": dtype, "device": device, "generator": generator}
        self._tensors = [
            torch.randn(1, layout.sizes[rank], heads, case.head_dim, **options).transpose(1, 2)
            for heads in (case.heads, case.kv_heads, case.kv_heads, case.heads)
        ]
        heads = split_heads(case.heads, case.kv_heads, 1)[0]
        tiles = case.mask.tiles(case.length, case.length)
        problem = Problem(case.mask, tiles, case.head_dim**-0.5, heads)
        self._call = problem, (layout, layout), rank, schedule_for(case.strategy, _RANKS)
        self._device = device

    @torch.enable_grad()
    def seconds(self) -> float:
        q, k, v = leaves = [tensor.detach().requires_grad_() for tensor in self._tensors[:3]]
        dist.all_reduce(torch.zeros(1, device=self._device))  # all ranks are busy at once
        start = self._now()
        out, _ = run_schedule((q, k, v), *self._call, _stand_in)
        torch.autograd.grad(out, leaves, self._tensors[3])
        return self._now() - start

    def _now(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter()


def _stand_in(received: Tensor, *_: Any) -> Any:
    """An exchange of one number, so that ranks wait and pay for a call, but not for bytes."""
    ranks, rank = range(dist.get_world_size()), dist.get_rank()
    incoming, outgoing = (
        [int(peer == (rank + step) % len(ranks)) for peer in ranks] for step in (-1, 1)
    )
    work = over(None)(received.new_empty(1), received.new_ones(1), incoming, outgoing)
    return SimpleNamespace(wait=lambda: (work.wait(), received.zero_()))
