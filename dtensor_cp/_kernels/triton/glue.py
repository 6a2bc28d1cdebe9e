"""Packing, unpacking, adding up and merging, each in one launch however scattered the tokens are.

Each moves *boxes*, some heads of a run of tokens, between strided tensors and flat buffers. The
table of boxes is made once for a plan. Lengths appear only in it, so no new one compiles a kernel.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtensor_cp._core.runs import CPU, Run
from dtensor_cp._core.uploads import Upload
from dtensor_cp._kernels.interface import RunningState, Sum
from dtensor_cp._kernels.triton import launching

_ELEMENTS = 4096  # for each program
_NUMBERS_AFTER_BOX = 6


class Place(NamedTuple):
    """Where a box lies in a flat buffer, in elements."""

    offset: int
    head_stride: int
    token_stride: int

    def moved(self, heads: int, tokens: int) -> "Place":
        offset = self.offset + heads * self.head_stride + tokens * self.token_stride
        return self._replace(offset=offset)


class Box(NamedTuple):
    field: int  # which of the tensors
    batch: int
    heads: Run
    tokens: Run  # negative ones stand for zeros
    place: Place


class _Boxes:
    """A table of boxes. A flat buffer may pad the tensors' head ``sizes`` to ``widths``."""

    def __init__(self, boxes: Sequence[Box], sizes: Sequence[int], widths: Sequence[int]) -> None:
        unaligned = {box.field for box in boxes if math.gcd(8, *box.place) < 8}
        self._units = tuple(1 if n % 8 or i in unaligned else 8 for i, n in enumerate(widths))
        columns = tuple(map(launching.power_of_two, widths))
        self._rows = min(max(_ELEMENTS // max(columns), 1), 128)
        self._constants = {
            "SIZES": tuple(sizes),
            "UNITS": self._units,
            "COLUMNS": columns,
            "ROWS": self._rows,
        }

    def _tabulate(self, boxes: Iterable[tuple[Box, Sequence[int]]], upload: Upload) -> None:
        table, self._programs = [], 0
        for (field, batch, heads, tokens, _), more in boxes:
            height, width = heads[1] - heads[0], tokens[1] - tokens[0]
            if height and width:
                own = self._programs, field, batch, heads[0], height, tokens[0], width
                table.append((*own, *more, *[0] * (_NUMBERS_AFTER_BOX - len(more))))
                self._programs += -(-height * width // self._rows)
        self._count = len(table)
        self._table = upload.add(torch.tensor(table, dtype=torch.int64, device=CPU))

    def _in_units(self, field: int, place: Place) -> Sequence[int]:
        return [number // self._units[field] for number in place]

    def _launch(self, name: str, *args: Any, **constants: Any) -> None:
        if self._programs:
            args, constants = (self._table.tensor, self._count, *args), self._constants | constants
            launching.launch(f"glue.{name}", (self._programs,), *args, **constants)


class Copy(_Boxes):
    """Copies boxes from tensors into flat buffers, or back."""

    def __init__(
        self, boxes: Sequence[Box], sizes: Sequence[int], upload: Upload, widths: Sequence[int] = ()
    ) -> None:
        self._widths = tuple(widths or sizes)
        super().__init__(boxes, sizes, self._widths)
        self._tabulate(((box, self._in_units(box.field, box.place)) for box in boxes), upload)

    def pack(self, tensors: Sequence[Tensor], flats: Sequence[Tensor]) -> None:
        self._copy(tensors, flats, True)

    def unpack(self, tensors: Sequence[Tensor], flats: Sequence[Tensor]) -> None:
        self._copy(tensors, flats, False)

    def _copy(self, tensors: Sequence[Tensor], flats: Sequence[Tensor], pack: bool) -> None:
        strides = tuple((*tensor.stride(), 1)[:4] for tensor in tensors)
        self._launch("copy", tuple(tensors), strides, tuple(flats), WIDTHS=self._widths, PACK=pack)


class Add(_Boxes):
    """Adds boxes, which may overlap, from flat buffers to running sums."""

    def __init__(self, boxes: Sequence[Box], sizes: Sequence[int], upload: Upload) -> None:
        super().__init__(boxes, sizes, sizes)
        places: list[Sequence[int]] = []
        listed = []
        for box, parts in _disjoint(boxes):
            listed.append((box, (len(places), len(places) + len(parts))))
            places += (self._in_units(box.field, place) for place in parts)
        self._tabulate(listed, upload)
        self._places = upload.add(torch.tensor(places, dtype=torch.int64, device=CPU))

    def __call__(self, sums: Sequence[Sum], flats: Sequence[Tensor]) -> None:
        given = *zip(*map(_as_arguments, sums), strict=True), tuple(flats)
        self._launch("add", self._places.tensor, *given)


class Merge(_Boxes):
    """Merges a kernel's state into the running one. No row is in two boxes."""

    def __init__(
        self, boxes: Sequence[Box], lse_places: Sequence[Place], size: int, upload: Upload
    ) -> None:
        super().__init__(boxes, [size], [size])
        both = zip(boxes, lse_places, strict=True)
        self._tabulate(((box, (*self._in_units(0, box.place), *lse)) for box, lse in both), upload)

    def __call__(self, state: RunningState, out: Tensor, lse: Tensor, base: float = math.e) -> None:
        running = *_as_arguments(state.out), state.lse, state.lse.stride()
        self._launch("merge", *running, out, lse, LOG_BASE=math.log(base))


def zero_the_rest(total: Sum) -> None:
    """Zeroes the rows of a lazy sum that got no part."""
    batch, heads, tokens, size = total.value.shape
    columns, rows = launching.power_of_two(size), 1024
    if total.value.numel():
        launching.launch(
            "glue.zero_the_rest",
            (batch * heads * -(-tokens // rows),),
            *(total.value, total.counts, _as_arguments(total)[1], heads, tokens),
            SIZE=size,
            COLUMNS=columns,
            ROWS=rows,
            STEP=min(_ELEMENTS // columns, rows),
        )


def aligned(tokens: int) -> int:
    """Rounds up to a multiple of 16: Triton would compile anew for any other stride."""
    return tokens + -tokens % 16


def new_rows(like: Tensor, dtype: torch.dtype) -> Tensor:
    """``[batch, heads, tokens]``, with strides that are `aligned`."""
    tokens = like.size(2)
    return like.new_empty((*like.shape[:2], aligned(tokens)), dtype=dtype)[:, :, :tokens]


def _as_arguments(total: Sum) -> tuple[tuple[Tensor, ...], tuple[tuple[int, ...], ...]]:
    """A sum's tensors; then the strides of its value (and of ``wide``) and of its counts."""
    value, wide, counts = total
    if wide is None or counts is None:  # Triton 3.6 takes no None in a tuple
        return (value, value, value), (value.stride(), (0, 0, 0))
    return (value, wide, counts), (value.stride(), counts.stride())


def _disjoint(boxes: Iterable[Box]) -> Iterator[tuple[Box, list[Place]]]:
    """Cuts boxes wherever another begins or ends. Each piece has the places of all that hold it."""
    by_tensor: dict[tuple[int, int], list[Box]] = {}
    for box in boxes:
        by_tensor.setdefault(box[:2], []).append(box)
    for own in by_tensor.values():
        head_cuts = sorted({cut for box in own for cut in box.heads})
        token_cuts = sorted({cut for box in own for cut in box.tokens})
        pieces: dict[tuple[Run, Run], list[Place]] = {}
        for box in own:
            for piece in product(_cut(box.heads, head_cuts), _cut(box.tokens, token_cuts)):
                (head, _), (token, _) = piece
                place = box.place.moved(head - box.heads[0], token - box.tokens[0])
                pieces.setdefault(piece, []).append(place)
        for (heads, tokens), places in pieces.items():
            yield own[0]._replace(heads=heads, tokens=tokens), places


def _cut(run: Run, cuts: list[int]) -> Iterable[Run]:
    return pairwise(cuts[bisect_left(cuts, run[0]) : bisect_left(cuts, run[1]) + 1])
