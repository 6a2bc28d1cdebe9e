"""Copies of tensors in pinned host memory, which travel on a stream of their own.

The host never waits: the stream that computes does, and only for a copy that it needs.
"""

import functools
from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from dtensor_cp import _compat

# torch rounds each pinned buffer up to a power of two, so a large tensor goes in such pieces.
_PIECE_BYTES = 2**28


def host_buffer(like: Tensor) -> Tensor:
    """Where a piece waits. All that is offloaded comes from here."""
    return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=_has_streams(like))


def _has_streams(tensor: Tensor) -> bool:
    return not tensor.is_cpu and _compat.has_values(tensor)


@functools.cache
def _copy_stream(device: torch.device) -> torch.Stream:
    return torch.Stream(device)


def _pieces(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.view(-1).split(_PIECE_BYTES // tensor.element_size())


class HostCopy:
    """Starts to copy a contiguous tensor to the host, and holds it until `release`."""

    def __init__(self, tensor: Tensor) -> None:
        self._shape, self._dtype, self._device = tensor.shape, tensor.dtype, tensor.device
        self._copied: torch.Event | None = None
        self._on_device: Tensor | None = tensor
        self._host = [host_buffer(piece) for piece in _pieces(tensor)]
        self._copy(self._host, _pieces(tensor), tensor)

    def release(self) -> None:
        """Lets go of the device's memory. Work that reuses it comes after the copy."""
        self._wait()
        self._on_device = None

    def prefetch(self) -> None:
        if self._on_device is None:
            tensor = torch.empty(self._shape, dtype=self._dtype, device=self._device)
            self._copy(_pieces(tensor), self._host, tensor)
            self._on_device = tensor

    def take(self) -> Tensor:
        """The tensor on its device. The host keeps it too, for a backward that runs again."""
        self.prefetch()
        tensor = self._on_device
        assert tensor is not None
        self.release()
        return tensor

    def _copy(self, targets: Sequence[Tensor], sources: Sequence[Tensor], tensor: Tensor) -> None:
        stream = _copy_stream(self._device) if _has_streams(tensor) else None
        if stream is not None:
            stream.wait_stream(torch.accelerator.current_stream(self._device))
        with stream or nullcontext():
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        self._copied = None if stream is None else stream.record_event()

    def _wait(self) -> None:
        copied, self._copied = self._copied, None
        if copied is not None:
            torch.accelerator.current_stream(self._device).wait_event(copied)

    def __del__(self) -> None:
        self._wait()  # the graph was dropped with a copy under way
