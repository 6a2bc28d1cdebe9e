"""Takes marks in time: by the host's clock on the CPU, and by CUDA events on a GPU."""

import time
from array import array
from collections import deque
from typing import Any

import torch

_PENDING_EVENTS = 4096


class Clock:
    def __init__(self) -> None:
        self._times = array("d")

    def mark(self) -> None:
        self._times.append(time.perf_counter())

    def read(self) -> "array[float]":
        """Each mark's seconds since the first."""
        return array("d", (mark - self._times[0] for mark in self._times))


class CudaClock(Clock):
    """Reads events long after they were recorded, so that the host does not wait for the GPU."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._pending: deque[Any] = deque()
        self._last: Any = None

    def mark(self) -> None:
        spare = self._settle() if len(self._pending) >= _PENDING_EVENTS else None
        event = torch.cuda.Event(enable_timing=True) if spare is None else spare
        event.record(torch.cuda.current_stream(self._device))
        self._pending.append(event)

    def _settle(self) -> Any:
        """Reads the oldest event. Returns the one before it, which is then free."""
        previous, self._last = self._last, self._pending.popleft()
        self._last.synchronize()
        if previous is None:
            self._times.append(0.0)
        else:  # from neighbour to neighbour, as the result is a float32
            self._times.append(self._times[-1] + previous.elapsed_time(self._last) / 1e3)
        return previous

    def read(self) -> "array[float]":
        while self._pending:
            self._settle()
        return self._times


def clock_for(device: torch.device) -> Clock:
    return CudaClock(device) if device.type == "cuda" else Clock()
