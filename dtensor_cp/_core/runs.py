"""Sets of positions, written as half-open runs."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate

import torch
from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._core.caching import sized_cache
from dtensor_cp._core.uploads import Uploaded

Run = tuple[int, int]
Runs = tuple[Run, ...]
CPU = torch.device("cpu")
_LONG_RUN = 2**14  # elements


def joined(runs: Iterable[Run]) -> Runs:
    """The same positions in the same order, with no empty run and no two that could be one."""
    result: list[Run] = []
    for start, stop in runs:
        if start >= stop:
            continue
        if result and result[-1][1] == start:
            result[-1] = (result[-1][0], stop)
        else:
            result.append((start, stop))
    return tuple(result)


def union(runs: Iterable[Run]) -> Runs:
    """Every position that some run holds, once, ascending."""
    result: list[Run] = []
    for start, stop in sorted(joined(runs)):
        if result and start <= result[-1][1]:
            result[-1] = (result[-1][0], max(stop, result[-1][1]))
        else:
            result.append((start, stop))
    return tuple(result)


def without(runs: Runs, holes: Runs) -> Runs:
    """The positions of ``runs`` that are not in ``holes``. Both ascend."""
    result: list[Run] = []
    i = 0
    for start, stop in runs:
        while i < len(holes) and holes[i][1] <= stop:
            result.append((start, holes[i][0]))
            start, i = max(start, holes[i][1]), i + 1
        result.append((start, min(stop, holes[i][0]) if i < len(holes) else stop))
    return joined(result)


def count(runs: Runs) -> int:
    """The number of positions."""
    return sum(stop - start for start, stop in runs)


def runs_of(positions: Tensor) -> Runs:
    """The runs of a 1-D tensor of positions, in its order."""
    if not positions.numel():
        return ()
    breaks = positions.diff() != 1
    starts = torch.cat([positions[:1], positions[1:][breaks]])
    stops = torch.cat([positions[:-1][breaks], positions[-1:]]) + 1
    return tuple(zip(starts.tolist(), stops.tolist(), strict=True))


def as_index(runs: Runs, device: torch.device = CPU) -> Tensor:
    """The positions as an int64 tensor. Callers share it, so none may write to it."""
    return _on_host(runs) if device == CPU else _on_device(runs, device).tensor


@sized_cache(256, lambda index: index.nbytes)
@_compat.outside_modes
def _on_device(runs: Runs, device: torch.device) -> Uploaded:
    return Uploaded(_on_host(runs), device)


@sized_cache(256, lambda index: index.nbytes)
@_compat.outside_modes
def _on_host(runs: Runs) -> Tensor:
    bounds = torch.tensor(runs, dtype=torch.int64, device=CPU).view(-1, 2)
    sizes = bounds[:, 1] - bounds[:, 0]
    shifts = bounds[:, 1] - sizes.cumsum(0)
    return torch.arange(count(runs), device=CPU) + shifts.repeat_interleave(sizes)


def select(tensor: Tensor, dim: int, runs: Runs) -> Tensor:
    """The entries at ``runs`` along ``dim``: a view if there is at most one run."""
    if len(runs) > 1:
        return tensor.index_select(dim, as_index(runs, tensor.device))
    start, stop = runs[0] if runs else (0, 0)
    return tensor.narrow(dim, start, stop - start)


def select_into(target: Tensor, tensor: Tensor, dim: int, runs: Runs) -> None:
    """Copies the entries at ``runs`` along ``dim`` into ``target``."""
    if len(runs) <= 1 or _goes_by_index(target, runs):
        target.copy_(select(tensor, dim, runs))
    else:
        for place, part in _by_run(tensor, dim, runs, target):
            part.copy_(place)


def add_at(target: Tensor, dim: int, runs: Runs, values: Tensor) -> None:
    """Adds ``values`` to the entries of ``target`` at ``runs``."""
    if len(runs) <= 1:
        select(target, dim, runs).add_(values)
    elif _goes_by_index(values, runs):
        target.index_add_(dim, as_index(runs, target.device), values.to(target.dtype))
    else:
        for place, part in _by_run(target, dim, runs, values):
            place.add_(part)


def put_at(target: Tensor, dim: int, runs: Runs, values: Tensor) -> None:
    """Copies ``values`` to the entries of ``target`` at ``runs``."""
    if len(runs) <= 1:
        select(target, dim, runs).copy_(values)
    elif _goes_by_index(values, runs):
        target.index_copy_(dim, as_index(runs, target.device), values)
    else:
        for place, part in _by_run(target, dim, runs, values):
            place.copy_(part)


def _goes_by_index(values: Tensor, runs: Runs) -> bool:
    """Whether one indexed op beats a copy for each run.

    A CPU copies a long run faster by itself. Autograd would keep a node for each.
    """
    return not values.is_cpu or values.requires_grad or values.numel() < _LONG_RUN * len(runs)


def _by_run(
    tensor: Tensor, dim: int, runs: Runs, values: Tensor
) -> Iterable[tuple[Tensor, Tensor]]:
    parts = values.split([stop - start for start, stop in runs], dim)
    return zip((select(tensor, dim, (run,)) for run in runs), parts, strict=True)


class Ascending:
    """Ascending positions, stored densely. Translates between positions and storage offsets."""

    def __init__(self, runs: Runs) -> None:
        self.runs = runs
        self._starts = [start for start, _ in runs]
        self._offsets = list(accumulate((stop - start for start, stop in runs), initial=0))

    def __len__(self) -> int:
        return self._offsets[-1]

    def below(self, position: int) -> int:
        """How many of the positions are less than ``position``."""
        i = bisect_right(self._starts, position) - 1
        if i < 0:
            return 0
        return self._offsets[i] + min(position, self.runs[i][1]) - self._starts[i]

    def position(self, offset: int) -> int:
        i = bisect_right(self._offsets, offset) - 1
        return self._starts[i] + offset - self._offsets[i]

    def within(self, start: int, stop: int) -> Iterator[Run]:
        """The runs, clipped to the positions from ``start`` up to ``stop``."""
        for i in range(max(bisect_right(self._starts, start) - 1, 0), len(self.runs)):
            low, high = self.runs[i]
            if low >= stop:
                return
            if max(low, start) < min(high, stop):
                yield max(low, start), min(high, stop)

    def positions(self, offsets: Run) -> Runs:
        """The positions stored at a non-empty run of offsets."""
        return tuple(self.within(self.position(offsets[0]), self.position(offsets[1] - 1) + 1))

    def offsets(self, runs: Runs) -> Runs:
        """Where the positions in ``runs`` are stored."""
        return joined((self.below(start), self.below(stop)) for start, stop in runs)
