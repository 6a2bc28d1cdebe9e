"""A tensor that a mask reads as a ``mask_mod``, on whichever device it is asked."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._runs import CPU


class RunNumbers:
    """``[rows, length]``: for each position, which of its row's runs holds it."""

    def __init__(self, lengths: Sequence[Sequence[int]]) -> None:
        self._copies = {CPU: _numbered(lengths)}
        # A compiled flex kernel cannot copy between devices, so the copy has to be there before.
        if torch.cuda.is_initialized():
            self.on(torch.device("cuda", torch.cuda.current_device()))

    def on(self, device: torch.device) -> Tensor:
        if device in self._copies:
            return self._copies[device]
        if torch.compiler.is_compiling():
            return self._copies[CPU].to(device)
        return self._copies.setdefault(device, _moved(self._copies[CPU], device))


@_compat.bookkeeping
def _numbered(lengths: Sequence[Sequence[int]]) -> Tensor:
    rows = [torch.tensor(row, dtype=torch.int32, device=CPU) for row in lengths]
    return torch.stack([torch.repeat_interleave(row) for row in rows])


@_compat.bookkeeping
def _moved(table: Tensor, device: torch.device) -> Tensor:
    return table.to(device, non_blocking=True)
