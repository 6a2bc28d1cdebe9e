"""Copies index tensors to a device without making the host wait."""

from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

_ALIGNMENT = 16  # bytes
_read_by_graphs: dict[int, object] = {}


def is_capturing() -> bool:
    """Whether this thread is recording a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def keep_if_capturing(owner: object) -> None:
    """Keeps ``owner`` alive for good if a CUDA graph is being recorded, which reads its memory."""
    if is_capturing():
        _read_by_graphs[id(owner)] = owner


@dataclass(eq=False)
class Table:
    tensor: Tensor  # on the host until its upload is sent


class Upload:
    """Host tensors that go to a device in one pinned, non-blocking copy."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._tables = device, list[Table]()
        self._sent: Tensor | None = None
        self._stream: torch.cuda.Stream | None = None

    @property
    def nbytes(self) -> int:
        return 0 if self._sent is None else self._sent.nbytes

    def add(self, tensor: Tensor) -> Table:
        self._tables.append(Table(tensor))
        return self._tables[-1]

    def send(self) -> None:
        if not self._tables:
            return
        is_cuda = self._device.type == "cuda"
        if is_cuda and is_capturing():
            raise RuntimeError(
                "A CUDA graph cannot capture the first step with a new length, mask or placement, "
                "which plans it. Run one such step before the capture."
            )
        sizes = (table.tensor.nbytes + -table.tensor.nbytes % _ALIGNMENT for table in self._tables)
        # Not from 0: compiled code would treat a table at that offset as a case of its own.
        *starts, size = accumulate(sizes, initial=_ALIGNMENT)
        staged = torch.empty(size, dtype=torch.uint8, device="cpu")
        staged = staged.pin_memory() if is_cuda else staged
        for table, start in zip(self._tables, starts, strict=True):
            _part(staged, start, table.tensor).copy_(table.tensor)
        self._sent = staged.to(self._device, non_blocking=True)
        for table, start in zip(self._tables, starts, strict=True):
            table.tensor = _part(self._sent, start, table.tensor).detach()
        if is_cuda and torch.cuda.is_initialized():
            self._stream = torch.cuda.current_stream(self._device)
            self._arrived = self._stream.record_event()

    def use(self) -> None:
        """Makes the current stream wait for the copy. Call it before reading the tensors."""
        if self._stream is None or self._sent is None:
            return
        if is_capturing():
            keep_if_capturing(self)
        elif (stream := torch.cuda.current_stream(self._device)) != self._stream:
            stream.wait_event(self._arrived)
            self._sent.record_stream(stream)


class Uploaded(Upload):
    """An upload of one tensor, which is sent at once."""

    def __init__(self, tensor: Tensor, device: torch.device) -> None:
        super().__init__(device)
        self._table = self.add(tensor)
        self.send()

    @property
    def tensor(self) -> Tensor:
        self.use()
        return self._table.tensor


def sent_to(device: torch.device, tensor: Tensor) -> Tensor:
    """``tensor`` on ``device``. A plain `to` would wait for all that a GPU has queued."""
    if not (tensor.is_cpu and device.type == "cuda"):
        return tensor.to(device)
    pinned = tensor.clone().pin_memory()  # a copy, since the caller may change its own
    keep_if_capturing(pinned)
    return pinned.to(device, non_blocking=True)


def _part(buffer: Tensor, start: int, like: Tensor) -> Tensor:
    return buffer[start : start + like.nbytes].view(like.dtype).view(like.shape)
