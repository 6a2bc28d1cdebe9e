"""Rows cut into consecutive parts, in a form that a ``mask_mod`` can read on any device."""

from typing import Any

import torch
from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._core.runs import CPU
from dtensor_cp._core.uploads import Uploaded

Lengths = tuple[tuple[int, ...], ...]


class Partition:
    """A value. It is no dataclass, whose fields torch.compile would guard on, batch after batch."""

    def __init__(self, lengths: Lengths) -> None:
        self.lengths = lengths
        self._hash = hash(lengths)
        self._numbers = {CPU: _numbered(lengths)}
        self._uploads: dict[torch.device, Uploaded] = {}
        # A compiled flex kernel cannot copy between devices, so the copy has to be there before.
        if torch.cuda.is_initialized():
            self.numbers(torch.device("cuda", torch.cuda.current_device()))

    def numbers(self, device: torch.device) -> Tensor:
        """``[rows, length]``: for each position, which of its row's parts holds it."""
        if torch.compiler.is_compiling():
            return (
                self._numbers[device] if device in self._numbers else self._numbers[CPU].to(device)
            )
        if device == CPU:
            return self._numbers[CPU]
        if device not in self._uploads:
            self._uploads[device] = _compat.outside_modes(Uploaded)(self._numbers[CPU], device)
        return self._numbers.setdefault(device, self._uploads[device].tensor)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Partition) and self.lengths == other.lengths

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Partition, (self.lengths,)

    def __repr__(self) -> str:
        return f"Partition({self.lengths})"


@_compat.outside_modes
def _numbered(lengths: Lengths) -> Tensor:
    rows = [torch.tensor(row, dtype=torch.int32, device=CPU) for row in lengths]
    return torch.stack([torch.repeat_interleave(row) for row in rows])
