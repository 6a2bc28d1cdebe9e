"""The base class of the built-in masks, their ``&`` and ``|``, and what several of them need."""

from __future__ import annotations

import copy
import operator
from abc import abstractmethod
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._core.runs import CPU, Runs, as_index
from dtensor_cp._core.uploads import Uploaded
from dtensor_cp.masks._bands import Shape, columns, combine
from dtensor_cp.masks._base import Mask, MaskPiece, Mod, Tiles, batch_run
from dtensor_cp.masks._recorded import record
from dtensor_cp.masks._tiling import tiles_of_shapes

MAX_TOKENS = 2**27  # of a mask of documents, and of a plan
Lengths = tuple[tuple[int, ...], ...]


class Builtin(Mask):
    """The base of a built-in mask: a frozen dataclass that defines `shape` and ``__call__``."""

    # Like a function's. Without them vmap takes the repr, and flex takes `inspect.signature`:
    # torch.compile would trace those, and compile again for each new mask.
    __name__ = "mask"
    __code__ = (lambda batch, head, q_idx, kv_idx: None).__code__

    @abstractmethod
    def shape(self, q_len: int, k_len: int, batch: int) -> Shape:
        """The pairs of one batch row. Spans may reach past either end of the keys."""

    @abstractmethod
    def __call__(self, batch: Tensor, head: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        """The same pairs as a flex ``mask_mod``: True where the query sees the key."""

    def count_below(self, rows: Tensor, keys: Tensor) -> Tensor | None:
        """How many keys before ``keys`` each of ``rows`` sees, plus any constant for the row.

        It is asked only at the edges of a span that shows some keys. None means: evaluate them.
        """
        return None

    @property
    def leaves(self) -> tuple[Builtin, ...]:
        """The masks that ``&`` and ``|`` have joined into this one."""
        return (self,)

    def shapes(self, q_len: int, k_len: int) -> tuple[Shape, ...]:
        """The shape of each batch row, or one for all, within the keys. Callers share them."""
        return _shapes(self, q_len, k_len)

    def tiles(self, q_len: int, k_len: int) -> Tiles:
        return _tiles(self, q_len, k_len)

    def piece(
        self, rows: Runs, keys: Runs, device: torch.device, batch: int | None = None
    ) -> MaskPiece:
        batches = batch_run(batch, self.batch_size or 1)
        b, q_idx, kv_idx = (as_index(runs, device) for runs in ((batches,), rows, keys))
        # No built-in mask reads the head.
        seen = self(b.view(-1, 1, 1, 1), b, q_idx.view(1, 1, -1, 1), kv_idx.view(1, 1, 1, -1))
        return MaskPiece(seen.expand(-1, 1, len(q_idx), len(kv_idx)))

    def as_mask_mod(self, device: torch.device) -> Mod:
        return _mask_mod(self, device)

    def __and__(self, other: Builtin) -> Builtin:
        return Both(self, other)

    def __or__(self, other: Builtin) -> Builtin:
        return Either(self, other)

    def __rand__(self, other: Builtin) -> Builtin:
        return Both(other, self)

    def __ror__(self, other: Builtin) -> Builtin:
        return Either(other, self)


@lru_cache(maxsize=16)
def _shapes(mask: Builtin, q_len: int, k_len: int) -> tuple[Shape, ...]:
    keys = columns(q_len, 0, k_len)
    batches = range(1 if mask.batch_size is None else mask.batch_size)
    return tuple(combine(mask.shape(q_len, k_len, batch), keys, min) for batch in batches)


@lru_cache(maxsize=16)
def _tiles(mask: Builtin, q_len: int, k_len: int) -> Tiles:
    return tiles_of_shapes(mask.shapes(q_len, k_len))


@lru_cache(maxsize=16)
@_compat.outside_modes
def _mask_mod(mask: Builtin, device: torch.device) -> Mod:
    return Mod(*record(_with_tensors(mask, device), device, Tensor.detach))


def _with_tensors(value: Any, device: torch.device) -> Any:
    """A copy with tensors for its numbers, so that compiled code serves any window or prefix."""
    if type(value) is int:
        return torch.full((), value, device=device)
    if isinstance(value, tuple):
        items = [_with_tensors(item, device) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if isinstance(value, Builtin):
        value = copy.copy(value)
        vars(value).update({name: _with_tensors(x, device) for name, x in vars(value).items()})
    return value


@dataclass(frozen=True)
class _Pair(Builtin):
    first: Builtin
    second: Builtin

    def __post_init__(self) -> None:
        for part in (self.first, self.second):
            if not isinstance(part, Builtin):
                raise TypeError(
                    f"& and | join masks from dtensor_cp.masks, not a {type(part).__name__}. "
                    "To join one with a mask_mod, use flex_attention's and_masks or or_masks."
                )
        sizes = self.first.batch_size, self.second.batch_size
        if None not in sizes and sizes[0] != sizes[1]:
            raise ValueError(
                f"A mask for {sizes[0]} batch rows cannot be joined with one for {sizes[1]}. "
                "Build both for the same batch."
            )

    @property
    def batch_size(self) -> int | None:
        return self.second.batch_size if self.first.batch_size is None else self.first.batch_size

    @property
    def leaves(self) -> tuple[Builtin, ...]:
        return self.first.leaves + self.second.leaves

    def coordinates(self, positions: range) -> list[list[int]]:
        return self.first.coordinates(positions) + self.second.coordinates(positions)

    def _shapes(self, *arguments: int) -> tuple[Shape, Shape]:
        return self.first.shape(*arguments), self.second.shape(*arguments)


class Both(_Pair):
    def shape(self, q_len: int, k_len: int, batch: int) -> Shape:
        return combine(*self._shapes(q_len, k_len, batch), min)

    def __call__(self, batch: Tensor, head: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return self.first(batch, head, q_idx, kv_idx) & self.second(batch, head, q_idx, kv_idx)

    def __repr__(self) -> str:
        parts = self.first, self.second
        return " & ".join(f"({part})" if isinstance(part, Either) else f"{part}" for part in parts)


class Either(_Pair):
    def shape(self, q_len: int, k_len: int, batch: int) -> Shape:
        return combine(*self._shapes(q_len, k_len, batch), max)

    def __call__(self, batch: Tensor, head: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return self.first(batch, head, q_idx, kv_idx) | self.second(batch, head, q_idx, kv_idx)

    def __repr__(self) -> str:
        return f"{self.first} | {self.second}"


def checked_int(value: Any, name: str, least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, but is {value!r}.") from None
    if number < least:
        raise ValueError(f"{name} must be at least {least}, but is {number}.")
    return number


class Partition:
    """Rows cut into consecutive parts, as a value that a ``mask_mod`` can read on any device.

    It is no dataclass, whose fields torch.compile would guard on, batch after batch.
    """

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
