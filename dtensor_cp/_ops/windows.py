"""Runs an op whose outputs each read a window of neighbouring tokens.

Note [Halos]
Each output goes to the rank that owns a token of its window. The rank lays the windows of all its
outputs end to end, fetching the tokens that it lacks, and runs the op once, without padding. It
then drops the few outputs whose windows span a seam.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from dtensor_cp._core.caching import RUN_BYTES, sized_cache
from dtensor_cp._core.collectives import Split
from dtensor_cp._core.halos import fetch, pick
from dtensor_cp._core.layout import Layout, window
from dtensor_cp._core.runs import Ascending, Run, Runs, joined, union
from dtensor_cp._core.trees import map_tensors
from dtensor_cp._tensor.meta import CONTIGUOUS
from dtensor_cp._tensor.rule_table import OpCall
from dtensor_cp._tensor.sharded import Sharded, shard_of, wrap


@dataclass(frozen=True)
class Footprint:
    """Output j of ``outputs`` reads ``span`` tokens from position ``j * stride - padding``."""

    span: int
    stride: int
    padding: int
    outputs: int

    def reads(self, start: int, stop: int) -> Run:
        """The positions for a run of outputs, in whole strides, so that the next run is aligned."""
        stop += (self.span - 1) // self.stride
        return start * self.stride - self.padding, stop * self.stride - self.padding

    def place_of(self, output: int, fetched: Ascending) -> int:
        """Where an output is in the op's result on the ``fetched`` positions."""
        return fetched.below(output * self.stride - self.padding) // self.stride

    def first_from(self, position: int) -> int:
        """The first output whose window is centred at ``position`` or later."""
        return -((self.span // 2 - self.padding - position) // self.stride)


class TransposedFootprint(Footprint):
    """Token i adds to ``span`` outputs from ``i * stride - padding``."""

    def reads(self, start: int, stop: int) -> Run:
        # Where a stride is longer than the span, one more token makes the result long enough.
        end = (stop - 1 + self.padding) // self.stride + 1 + (self.stride > self.span)
        return min(self._first_read(start), end - 1), end

    def place_of(self, output: int, fetched: Ascending) -> int:
        token, rest = divmod(output + self.padding, self.stride)
        return fetched.below(token) * self.stride + rest

    def first_from(self, position: int) -> int:
        return position * self.stride

    def _first_read(self, output: int) -> int:
        return (output + self.padding - max(self.span, self.stride)) // self.stride + 1


@dataclass(frozen=True)
class Halo:
    layout: Layout  # of the outputs
    reads: tuple[Runs, ...]  # each rank's positions, padding included
    kept: Runs  # this rank's outputs, in the op's result on those


def output_count(length: int, span: int, stride: int, padding: int) -> int:
    """How many whole windows fit. ``padding`` is that of both ends together."""
    return (length + padding - span) // stride + 1


def per_dim(value: Any, dims: int, lowest: int) -> list[int] | None:
    """An argument such as ``stride``, with an entry for each dimension. None if it is invalid."""
    values = list(value) if isinstance(value, (list, tuple)) else [value]
    values = values * dims if len(values) == 1 else values
    is_valid = len(values) == dims and all(type(n) is int and n >= lowest for n in values)
    return values if is_valid else None


def without_entry(values: Sequence[int], at: int) -> list[int]:
    return [0 if i == at else value for i, value in enumerate(values)]


def halo_of(x: Sharded, shape: Footprint) -> Halo:
    context = x._context
    main = context.main_layout() if shape.outputs == context.length else None
    return _halo(x._split.layout, shape, main, context.ranks.rank)


def slide(x: Sharded, shape: Footprint, op: Callable[[Tensor], Tensor]) -> Sharded:
    """``op`` over the whole sequence. It must not pad the tokens, nor move their dimension."""
    halo = halo_of(x, shape)
    return own_outputs(x, halo, op(fetch(shard_of(x), x._split, halo.reads, x._context.ranks)))


def on_each_token(call: OpCall) -> Any:
    """A call that treats each token of its one tensor alone, but refuses an empty shard."""
    x = call.sharded[0]
    halo = halo_of(x, Footprint(1, 1, 0, x._split.layout.length))
    tokens = fetch(shard_of(x), x._split, halo.reads, x._context.ranks)
    args, kwargs = map_tensors(lambda _: tokens, (call.args, call.kwargs))
    return map_tensors(lambda result: own_outputs(x, halo, result), call.func(*args, **kwargs))


def own_outputs(x: Sharded, halo: Halo, result: Tensor) -> Sharded:
    shard = pick(result, x._split.dim, halo.kept).contiguous()
    return wrap(shard, Split(x._split.dim, halo.layout), x._context, CONTIGUOUS)


@sized_cache(256, lambda halo: 2 * RUN_BYTES * sum(map(len, halo.layout.runs)))
def _halo(layout: Layout, shape: Footprint, main: Layout | None, rank: int) -> Halo:
    outputs = _output_layout(layout, shape, main)
    # A rank without outputs runs the op on padding, so that backward passes through every rank.
    start, stop = shape.reads(0, 1)
    idle = ((start - stop, 0),)
    reads = tuple(union(shape.reads(*run) for run in own) or idle for own in outputs.runs)
    fetched = Ascending(reads[rank])
    places = ((shape.place_of(start, fetched), stop - start) for start, stop in outputs.runs[rank])
    return Halo(outputs, reads, joined((place, place + size) for place, size in places))


def _output_layout(layout: Layout, shape: Footprint, main: Layout | None) -> Layout:
    """Without a stride, outputs lie as the tokens do to which a model will add them."""
    length, outputs = layout.length, shape.outputs
    if shape.stride > 1:

        def first(position: int) -> int:
            if position in (0, length):
                return outputs if position else 0
            return min(max(shape.first_from(position), 0), outputs)

        return Layout(((first(start), first(stop)) for start, stop in own) for own in layout.runs)
    if outputs >= length:
        # A causal convolution slices the surplus off. At the end of a shard, that leaves a view.
        return Layout(
            [*own, (length, outputs)] if any(stop == length for _, stop in own) else own
            for own in layout.runs
        )
    # The model may have padded the sequence itself: on both sides, or else in front.
    lost = length - outputs
    if main is not None:
        for start in (lost // 2, lost - lost // 2, 0):
            if window(layout, start, start + outputs)[0] == main:
                return main
    return window(layout, lost, length)[0]
