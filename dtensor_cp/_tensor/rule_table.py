"""The table of op rules, and what a rule is given and answers.

A rule looks only at shapes and placements, and computes nothing. It answers with

- a `LocalOp`: run this call on each rank's shards;
- a function without arguments, which composes the result from other ops and collectives; or
- None: gather the sequence, which is always exact.

A rule that is unsure, or finds the call invalid, answers None; torch then raises its own error.

Note [Pairs of tokens]
Attention that is written by hand pairs each query with every key. The queries and their rows of
scores stay on their ranks, and the keys are gathered. That is no cause for a warning: the work and
the scores, which are what grows with the square of the length, still shrink with more ranks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor

from dtensor_cp._core.calls import map_arguments, op_name, written_argument
from dtensor_cp._core.collectives import Split
from dtensor_cp._tensor.meta import CONTIGUOUS
from dtensor_cp._tensor.sharded import Sharded

WIDEST_KEY = 1024  # numbers for a token in one head; see Note [Pairs of tokens]


@dataclass(slots=True)
class AlongTokens:
    """An operand whose dimension ``dim`` runs along the tokens. Other operands are replicated."""

    tensor: Tensor
    dim: int


class LocalLength:
    """In the arguments of a `LocalOp`, the number of tokens in this rank's part of the result."""


@dataclass(slots=True)
class LocalOp:
    """A rule's answer: run ``func`` on each rank's shards."""

    func: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    anchor: Sharded  # the operands are cut by its layout
    split: Split | None  # of the results; None if they are the ranks' parts of a sum
    meta_views: Sequence[Tensor] = ()  # for views of the anchor, with their global strides
    target: Sharded | None = None  # what the op changes in place
    random: bool = False
    strides: Sequence[int] = CONTIGUOUS  # of a new result; see Note [Strides]
    checks_values: bool = False  # whether a bad value, such as an index, makes the op raise
    pairs_tokens: bool = False  # see Note [Pairs of tokens]


Route = LocalOp | Callable[[], Any] | None
_Rule = TypeVar("_Rule", bound=Callable[..., Route])


@dataclass(slots=True)
class OpCall:
    """One call of an op that has a sharded argument."""

    func: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    tensors: list[Tensor]
    sharded: list[Sharded]

    @property
    def name(self) -> str:
        return op_name(self.func)

    @property
    def target(self) -> Any:
        """The argument that the op writes to, or None."""
        return written_argument(self.name, self.args, self.kwargs)

    def local(
        self,
        anchor: Sharded,
        dim: int | None = None,
        cut: Callable[[Tensor], int | None] | None = None,
        **options: Any,
    ) -> LocalOp:
        """This very call on shards, with the tokens along ``dim`` of the result.

        ``cut`` gives each operand's token dimension. By default only the anchor has one, and the
        result has the same.
        """
        own_dim, layout = anchor._split

        def marked(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            at = cut(value) if cut else own_dim if value is anchor else None
            return value if at is None else AlongTokens(value, at)

        args, kwargs = map_arguments(marked, self.args, self.kwargs)
        split = anchor._split if dim is None or dim == own_dim else Split(dim, layout)
        return LocalOp(self.func, args, kwargs, anchor, split, **options)


RULES: dict[Any, Callable[..., Route]] = {}


def rule(*groups: Iterable[Any]) -> Callable[[_Rule], _Rule]:
    """Registers ``function(call, *args, **kwargs)``. Arguments that it cannot take mean None."""

    def register(function: _Rule) -> _Rule:
        RULES.update((op, function) for group in groups for op in group)
        return function

    return register


def axis(dim: Any, ndim: int) -> int | None:
    """``dim`` counted from the front, or None if it is not a valid dimension."""
    return dim % ndim if type(dim) is int and -ndim <= dim < ndim else None


def axes(dims: Any, ndim: int) -> tuple[int, ...] | None:
    """As `axis`, for one dimension or several. None and an empty list stand for all."""
    listed = dims if isinstance(dims, (list, tuple)) else [] if dims is None else [dims]
    found = {axis(dim, ndim) for dim in listed}
    if None in found or len(found) != len(listed):
        return None
    return tuple(sorted(dim for dim in found if dim is not None)) or tuple(range(ndim))


def broadcast(tensors: Iterable[Tensor]) -> tuple[int, ...] | None:
    """The shape that the tensors broadcast to, or None. Much cheaper than torch's function."""
    result: tuple[int, ...] = ()
    for tensor in tensors:
        shape = tensor.shape
        if shape == result:
            continue
        long, short = (list(shape), result) if len(shape) > len(result) else (list(result), shape)
        for i, size in enumerate(short, start=len(long) - len(short)):
            if long[i] == 1:
                long[i] = size
            elif size not in (1, long[i]):
                return None
        result = tuple(long)
    return result


def spanning(
    candidates: Iterable[Tensor], shape: Sequence[int]
) -> tuple[Sharded, int, Callable[[Tensor], int | None]] | None:
    """The first operand whose tokens span the broadcast ``shape``, or None.

    It comes with the token dimension of the result, and a ``cut`` for `OpCall.local`.
    """
    for anchor in candidates:
        if not isinstance(anchor, Sharded):
            continue
        from_end, length = anchor._split.dim - anchor.ndim, anchor._split.layout.length
        if shape[from_end] == length:
            break
    else:
        return None

    def cut(tensor: Tensor) -> int | None:
        dim = tensor.ndim + from_end
        return dim if dim >= 0 and tensor.shape[dim] == length else None

    return anchor, len(shape) + from_end, cut
