"""A step that can be timed, and the figures of its repeats."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import comb
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtensor_cp._cli.bench.case import Tensors, at
from dtensor_cp._cli.bench.rivals import Rival
from dtensor_cp._compat.experimental import TensorMemory

_SHORT_STEP_MS, _IN_A_ROW = 50, 4


class Times(NamedTuple):
    forward: float
    total: float


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def _event() -> Any:
    return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))


def seconds(work: Callable[[], Any], device: torch.device) -> float:
    start = now(device)
    work()
    return now(device) - start


@dataclass
class Step:
    """Forward and backward of one or more calls. Cutting their inputs out is not timed."""

    calls: Sequence[tuple[Callable[..., Tensor], Sequence[Tensor]]]
    device: torch.device
    has_backward: bool = True
    wrap: Callable[[Tensor], Tensor] | None = None

    @classmethod
    def of(cls, rival: Rival, whole: Tensors) -> "Step":
        tensors = [rival.lay_out(at(tensor, rival.positions)) for tensor in whole]
        return cls([(rival.attend, tensors)], whole.q.device, rival.has_backward, rival.wrap)

    def results(self) -> list[list[Tensor]]:
        """For each call, the local output and the gradients of q, k and v."""
        return self._run(lambda: None)[0]

    def times(self) -> Times:
        if self.device.type == "cuda":
            return self._times_on_gpu()
        start, middle, end = self._run(time.perf_counter)[1]
        return Times(middle - start, end - start)

    def _times_on_gpu(self) -> Times:
        """Short steps run back to back, as a model's layers do, so that the host is ahead."""
        steps = [self._run(_event)[1]]
        torch.cuda.synchronize(self.device)
        if steps[0][0].elapsed_time(steps[0][2]) < _SHORT_STEP_MS:
            steps = [self._run(_event)[1] for _ in range(1 + _IN_A_ROW)][1:]
            torch.cuda.synchronize(self.device)
        forward = sum(start.elapsed_time(middle) for start, middle, _ in steps)
        return Times._make(
            ms / 1e3 / len(steps) for ms in (forward, steps[0][0].elapsed_time(steps[-1][2]))
        )

    def _run(self, clock: Callable[[], Any]) -> tuple[list[list[Tensor]], tuple[Any, Any, Any]]:
        leaves = [
            [t.detach().requires_grad_(self.has_backward) for t in tensors[:3]]
            for _, tensors in self.calls
        ]
        inputs = [list(map(self.wrap, own)) for own in leaves] if self.wrap else leaves
        start = clock()
        results = [[attend(*own)] for (attend, _), own in zip(self.calls, inputs, strict=True)]
        middle = clock()
        if self.has_backward:
            for result, own, (_, tensors) in zip(results, leaves, self.calls, strict=True):
                result += torch.autograd.grad(result[0], own, tensors[3])
        return results, (start, middle, clock())


def peak_memory(work: Callable[[], Any], device: torch.device) -> int:
    """The most bytes beyond the inputs. On a CPU, buffers inside a kernel are not seen."""
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    with TensorMemory() as meter:
        work()
    return meter.peak


def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> float:
    """The median over repeats, since neighbours in time share most of the noise."""
    return median(_ratios(numerators, denominators))


def ratio_interval(
    numerators: Sequence[float], denominators: Sequence[float]
) -> tuple[float, float] | None:
    """The 95% confidence interval of `ratio`, or None for fewer than six repeats.

    It is that of the sign test, so it assumes nothing of the noise's shape.
    """
    ratios = sorted(_ratios(numerators, denominators))
    repeats = len(ratios)
    tails = accumulate(comb(repeats, below) for below in range(repeats))
    place = sum(tail / 2**repeats <= 0.025 for tail in tails)
    return (ratios[place - 1], ratios[-place]) if place else None


def _ratios(numerators: Sequence[float], denominators: Sequence[float]) -> list[float]:
    return [a / b for a, b in zip(numerators, denominators, strict=True)]
