"""`Mask`, which says what each query sees, and the tiles that it gives to planner and kernels."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from dtensor_cp._core.runs import Run, Runs
from dtensor_cp.masks._bands import ClosedForm


class Kind(Enum):
    FULL = "full"
    CAUSAL = "causal"
    PARTIAL = "partial"


class Tile(NamedTuple):
    """A rectangle of the score matrix.

    In a full tile each row sees each key. In a causal one, row i sees the keys up to
    ``i + diagonal``. For a partial one, `Mask.piece` tells.
    """

    rows: Run
    keys: Run
    kind: Kind
    diagonal: int = 0
    batch: int | None = None  # the batch row that it applies to; None for all

    @property
    def area(self) -> int:
        return (self.rows[1] - self.rows[0]) * (self.keys[1] - self.keys[0])


def batch_slice(batch: int | None) -> slice:
    """The batch rows that a tile's ``batch`` stands for."""
    return slice(None) if batch is None else slice(batch, batch + 1)


def batch_run(batch: int | None, batch_size: int) -> Run:
    """The batch rows that a tile's ``batch`` stands for, as a run."""
    return (0, batch_size) if batch is None else (batch, batch + 1)


class Tiles(tuple[Tile, ...]):
    """A tuple of tiles that is hashed only once, since every layer looks its plan up by it."""

    closed_form: ClosedForm | None = None  # of the same pairs, where it is known

    @cached_property
    def _hash(self) -> int:
        return super().__hash__()

    def __hash__(self) -> int:
        return self._hash


class MaskPiece(NamedTuple):
    """The inside of a partial tile, broadcastable to ``[batch, heads, rows, keys]``."""

    bias: Tensor  # bool (True is visible) or additive (-inf is hidden)
    shift: Tensor | None = None  # see Note [Fully masked rows]


class Mod(NamedTuple):
    """A flex ``mask_mod`` or ``score_mod`` that is given its tensors as further arguments."""

    function: Callable[..., Tensor]  # hashable: equal ones share compiled code
    captured: Sequence[Tensor]


class Mask(ABC):
    """Which keys each query sees, in global positions."""

    @abstractmethod
    def tiles(self, q_len: int, k_len: int) -> tuple[Tile, ...]:
        """Disjoint tiles that cover every visible pair."""

    def piece(
        self, rows: Runs, keys: Runs, device: torch.device, batch: int | None = None
    ) -> MaskPiece:
        """The inside of a partial tile at these positions; ``batch`` is the tile's."""
        raise NotImplementedError

    def as_mask_mod(self, device: torch.device) -> Mod | None:
        """What `piece` hides, pair by pair, unless `as_score_mod` hides it."""
        raise NotImplementedError

    def as_score_mod(self) -> Mod | None:
        """What `piece` adds to the scores, pair by pair."""
        return None

    def coordinates(self, positions: range) -> list[list[int]]:
        """Where these tokens lie along each further axis, such as a video's height, if any.

        The planner may divide the tokens along those, and not only in their order.
        """
        return []

    @property
    def batch_size(self) -> int | None:
        """The number of batch rows that the mask is for, if its tiles may differ among them."""
        return None

    def check_batch(self, batch_size: int) -> None:
        if self.batch_size not in (None, batch_size):
            raise ValueError(
                f"The mask describes {self.batch_size} batch rows, but the batch has {batch_size}. "
                "Describe each row, or give one flat list of document lengths for all of them."
            )

    @property
    def tensors(self) -> Sequence[Tensor]:
        """What `piece` reads, so that autograd notices a change before backward."""
        return ()

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Mask":
        """The mask with other `tensors`, if each layer makes its own. Any other returns itself.

        Between the passes only autograd then holds them, so that a checkpoint frees them.
        """
        return self

    @property
    def learned_bias(self) -> Tensor | None:
        """The 4-D additive tensor that pieces are cut from, if it needs a gradient."""
        return None

    @property
    def row_shift(self) -> Tensor | None:
        """The shift of every row, if pieces have one."""
        return None


@dataclass(frozen=True)
class Everything(Mask):
    """No mask."""

    def tiles(self, q_len: int, k_len: int) -> tuple[Tile, ...]:
        return (Tile((0, q_len), (0, k_len), Kind.FULL),)
