"""Measures the time, peak memory and traffic of a step, and sums up its repeats."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from math import comb
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtensor_cp._cli.bench.case import Tensors, at
from dtensor_cp._compat.experimental import TensorMemory
from dtensor_cp._compat.watching import watching
from dtensor_cp._core.trees import tensors_in
from dtensor_cp.testing._launch.job import Job, now

_SHORT_STEP_MS, _IN_A_ROW = 50, 4


class Durations(NamedTuple):
    forward: float
    total: float


def _event() -> Any:
    return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))


def seconds(work: Callable[[], Any], device: torch.device) -> float:
    start = now(device)
    work()
    return now(device) - start


@dataclass(frozen=True)
class Method:
    """An attention function, and the positions of the q, k and v that it takes."""

    attend: Callable[..., Tensor]
    positions: Tensor
    lay_out: Callable[[Tensor], Tensor] = Tensor.detach
    has_backward: bool = True
    wrap: Callable[[Tensor], Tensor] = lambda tensor: tensor  # differentiable
    keys: Tensor | None = None  # the positions of k and v, if they are not those of q

    @property
    def key_positions(self) -> Tensor:
        return self.positions if self.keys is None else self.keys

    def inputs(self, full: Tensors) -> list[Tensor]:
        places = self.positions, self.key_positions, self.key_positions, self.positions
        return [self.lay_out(at(t, place)) for t, place in zip(full, places, strict=True)]


class TimedStep:
    """Forward and backward of one or more calls. Preparing their inputs is not timed."""

    def __init__(self, methods: Sequence[Method], full: Tensors) -> None:
        self._calls = [(method, method.inputs(full)) for method in methods]
        self.device, self.has_backward = full.q.device, methods[0].has_backward

    def results(self) -> list[list[Tensor]]:
        """For each call, the local output and the gradients of q, k and v."""
        return self._run(lambda: None)[0]

    def times(self) -> Durations:
        if self.device.type == "cuda":
            return self._times_on_gpu()
        start, middle, end = self._run(time.perf_counter)[1]
        return Durations(middle - start, end - start)

    def _times_on_gpu(self) -> Durations:
        """By CUDA events. Short steps run back to back, as layers do, so the host is ahead."""
        steps = [self._run(_event)[1]]
        torch.cuda.synchronize(self.device)
        if steps[0][0].elapsed_time(steps[0][2]) < _SHORT_STEP_MS:
            steps = [self._run(_event)[1] for _ in range(1 + _IN_A_ROW)][1:]
            torch.cuda.synchronize(self.device)
        forward = sum(start.elapsed_time(middle) for start, middle, _ in steps)
        return Durations._make(
            ms / 1e3 / len(steps) for ms in (forward, steps[0][0].elapsed_time(steps[-1][2]))
        )

    def _run(self, clock: Callable[[], Any]) -> tuple[list[list[Tensor]], tuple[Any, Any, Any]]:
        leaves = [
            [t.detach().requires_grad_(self.has_backward) for t in tensors[:3]]
            for _, tensors in self._calls
        ]
        calls = [
            partial(method.attend, *map(method.wrap, own))
            for (method, _), own in zip(self._calls, leaves, strict=True)
        ]
        start = clock()
        results = [[call()] for call in calls]
        middle = clock()
        if self.has_backward:
            for result, own, (_, tensors) in zip(results, leaves, self._calls, strict=True):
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
    """The median of the repeats' ratios, since neighbours in time share most of the noise."""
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


def bytes_received(work: Callable[[], Any], job: Job) -> int:
    """The most bytes that collectives bring to a rank. Reductions count as a ring moves them."""
    counter = _TrafficCounter()
    with watching(counter):
        work()
    return int(job.largest(counter.bytes))


class _TrafficCounter:
    bytes = 0.0

    def collective(self, name: str, arguments: dict[str, Any], start: Callable[[], Any]) -> None:
        group = arguments["process_group"]
        results = tensors_in(next(iter(arguments.values())))
        size, ranks = sum(tensor.nbytes for tensor in results), group.size()
        if splits := arguments.get("output_split_sizes"):
            self.bytes += size * (1 - splits[group.rank()] / max(sum(splits), 1))
        elif "reduce_scatter" in name:
            self.bytes += size * (ranks - 1)
        elif "all" in name:
            self.bytes += size * (ranks - 1) / ranks * (2 if "allreduce" in name else 1)
        elif name.startswith(("recv", "broadcast")):
            self.bytes += size
        start()

    def wait(self, work: Any, wait: Callable[[], Any]) -> Any:
        return wait()
