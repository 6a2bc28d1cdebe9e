"""Launches our attention kernels, from a stage's spans."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dtensor_cp._kernels.interface import Launch, Operands, RunningState, Totals, Upstream
from dtensor_cp._kernels.request import Request
from dtensor_cp._kernels.spans import Spans
from dtensor_cp._kernels.triton import launching
from dtensor_cp._kernels.triton.glue import aligned, as_arguments
from dtensor_cp._runs import CPU
from dtensor_cp._uploads import Upload

_NARROWEST_DOT = 16
_ALIGNMENT = 16  # bytes, for a tensor descriptor


class Blocks(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


# For forward, the gradient of q, and those of k and v. Tuned on an H100.
BLOCKS = Blocks(128, 128, 8, 3), Blocks(128, 64, 8, 3), Blocks(64, 128, 8, 3)


def launches_of(request: Request, of_rows: Spans, of_keys: Spans, upload: Upload) -> list[Launch]:
    forward, for_rows, for_keys = BLOCKS
    rows = _Rows(
        _Kernel("forward", request, forward, of_rows, upload),
        _Kernel("backward_rows", request, for_rows, of_rows, upload),
    )
    return [rows, _Keys(rows, _Kernel("backward_keys", request, for_keys, of_keys, upload))]


def walks(spans: Spans, batch: int, block: int, step: int, alignment: int) -> list[Tensor]:
    """A row for each block that has work, and the spans padded to whole blocks.

    The longest walks come first, so that the launch ends evenly.
    """
    padded = [F.pad(edge, (0, -edge.size(1) % block)).int() for edge in spans]
    starts, stops = (edge.unflatten(1, (-1, block)) for edge in padded)
    end = stops.amax(2)
    first = starts.where(stops > 0, end[..., None]).amin(2) // alignment * alignment
    inner, inner_end = starts.amax(2), stops.amin(2)
    inner, inner_end = inner + (first - inner) % step, inner_end - (inner_end - first) % step
    inner, inner_end = (edge.where(inner < inner_end, first) for edge in (inner, inner_end))
    batches = torch.arange(batch, dtype=torch.int32, device=CPU)[:, None]
    tokens = torch.arange(0, padded[0].size(1), block, dtype=torch.int32, device=CPU)
    offsets = batches % len(starts) * padded[0].size(1)
    columns = batches, tokens, offsets, first, inner, inner_end, end, end - first
    table = torch.stack(torch.broadcast_tensors(*columns), -1).flatten(0, 1)
    table = table[table[:, -1] > 0]
    return [table[table[:, -1].argsort(descending=True, stable=True)], *padded]


class _Kernel:
    def __init__(
        self, name: str, request: Request, blocks: Blocks, spans: Spans, upload: Upload
    ) -> None:
        heads, walk = request.heads, (blocks.rows, blocks.keys, 1)
        if name == "backward_keys":  # a descriptor of the rows' terms loads from aligned places
            heads, walk = request.kv_heads, (blocks.keys, blocks.rows, _ALIGNMENT)
        self._tables = list(map(upload.add, walks(spans, request.batch, *walk)))
        self._name, self.blocks = f"attention.{name}", blocks
        self._grid = (len(self._tables[0].tensor) * heads,)
        self._constants = {
            "HEADS": request.heads,
            "GROUP": request.heads // request.kv_heads,
            "KEY_SIZE": request.head_dim,
            "VALUE_SIZE": request.value_dim,
            "ROWS": blocks.rows,
            "KEYS": blocks.keys,
            "num_warps": blocks.warps,
            "num_stages": blocks.stages,
        }

    def __call__(self, given: Operands, of_rows: Sequence[Tensor], *rest: Any) -> None:
        q, *others = (_in_blocks(t, self.blocks.rows) for t in (given.q, *of_rows))
        k, v = (_in_blocks(t, self.blocks.keys) for t in (given.k, given.v))
        tables = (table.tensor for table in self._tables)
        arguments = *tables, q, k, v, *others, *rest, given.problem.scale
        if self._grid[0]:
            launching.launch(self._name, self._grid, *arguments, **self._constants)


def _in_blocks(tensor: Tensor, tokens: int) -> Any:
    size, unit = tensor.size(3), _ALIGNMENT // tensor.element_size()
    *strides, last = tensor.stride()
    if last != 1 or tensor.storage_offset() % unit or any(n % unit or not n for n in strides):
        tensor = tensor.new_empty((*tensor.shape[:3], aligned(size)))[..., :size].copy_(tensor)
    columns = max(launching.power_of_two(size), _NARROWEST_DOT)
    return launching.descriptor(tensor, [1, 1, tokens, columns])


class _Rows(Launch):
    """Forward, and the gradient of q."""

    def __init__(self, forward: _Kernel, backward: _Kernel) -> None:
        self._forward, self._backward = forward, backward

    def forward(self, given: Operands, state: RunningState, saved: dict[Any, Any]) -> None:
        self._forward(given, (), *as_arguments(state.out), state.lse, state.lse.stride())

    def backward(
        self, given: Operands, upstream: Upstream, totals: Totals, saved: dict[Any, Any]
    ) -> None:
        out, lse, grad_out, grad_lse = upstream
        terms = saved[self] = lse.new_empty((*lse.shape[:2], 2, aligned(lse.size(2))))
        of_lse = lse, lse.stride(), grad_lse, (0, 0, 0) if grad_lse is None else grad_lse.stride()
        written = terms, terms.mT.stride(), *as_arguments(totals.q)
        self._backward(given, (out, grad_out), *of_lse, *written)


class _Keys(Launch):
    """The gradients of k and v, after that of q."""

    def __init__(self, rows: _Rows, backward: _Kernel) -> None:
        self._rows, self._backward = rows, backward

    def forward(self, given: Operands, state: RunningState, saved: dict[Any, Any]) -> None:
        """The rows' launch does it all."""

    def backward(
        self, given: Operands, upstream: Upstream, totals: Totals, saved: dict[Any, Any]
    ) -> None:
        terms = launching.descriptor(saved.pop(self._rows), [1, 1, 1, self._backward.blocks.rows])
        sums = *as_arguments(totals.k), *as_arguments(totals.v)
        self._backward(given, (upstream.grad_out,), terms, *sums, given.k.size(2))
