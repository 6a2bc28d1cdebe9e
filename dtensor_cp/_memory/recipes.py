"""Recipes for a matrix that is too large to hold, and their evaluation in tiles of rows.

A recipe starts from linear layers, and goes on with ops that treat each row alone. It names its
tensors but holds none, so an autograd node can keep it after backward has freed them.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dtensor_cp._core.calls import map_arguments
from dtensor_cp._core.states import acc_dtype
from dtensor_cp._core.trees import tensors_in

# Fewer rows make the matrix products slow. Backward holds about four tiles, an eighth of the rows.
MIN_TILE_ROWS = 128
_TILES = 32
_MAX_TILE_ELEMENTS = 2**28

Rows = slice | Tensor


@dataclass(eq=False)
class Operand:
    """Stands for a tensor: one with an entry for each row, or one that all rows share."""

    has_rows: bool


@dataclass(eq=False, kw_only=True)
class Recipe:
    rows: int
    width: int
    requires_grad: bool
    is_watched: bool = False  # whether someone wants the gradient of this very matrix

    def parts(self) -> Sequence[Recipe | Operand]:
        raise NotImplementedError

    def tiles(self) -> Iterator[slice]:
        """At least one, so that no rows still give results of the right shape and dtype."""
        size = max(MIN_TILE_ROWS, min(-(-self.rows // _TILES), _MAX_TILE_ELEMENTS // self.width))
        return (slice(start, start + size) for start in range(0, max(self.rows, 1), size))


@dataclass(eq=False)
class LinearRecipe(Recipe):
    input: Operand
    weight: Operand
    bias: Operand | None

    def parts(self) -> Sequence[Recipe | Operand]:
        return [self.input, self.weight] + ([] if self.bias is None else [self.bias])


@dataclass(eq=False)
class PickedRows(Recipe):
    source: Recipe
    index: Operand

    def parts(self) -> Sequence[Recipe | Operand]:
        return self.source, self.index


@dataclass(eq=False)
class RowOp(Recipe):
    """A call as it was made. A tile gets leading dimensions of size 1, so its ``dim`` holds."""

    func: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    ndim: int = 2
    autocast: torch.dtype | None = None

    def parts(self) -> Sequence[Recipe | Operand]:
        found: list[Any] = []
        map_arguments(found.append, self.args, self.kwargs)
        return [part for part in found if isinstance(part, (Recipe, Operand))]


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


def _autocast(device: torch.device, dtype: torch.dtype | None) -> AbstractContextManager[Any]:
    if autocast_dtype(device) == dtype:
        return nullcontext()
    return torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)


def uses_in(root: Recipe, learned_only: bool = False) -> Counter[Recipe | Operand]:
    """How often each part is read. With ``learned_only``, those that a gradient can reach."""
    uses: Counter[Recipe | Operand] = Counter()
    pending = [root]
    while pending:
        if (recipe := pending.pop()).requires_grad or not learned_only:
            for part in recipe.parts():
                uses[part] += 1
                if uses[part] == 1 and isinstance(part, Recipe):
                    pending.append(part)
    return uses


class Evaluation:
    """Computes ``root`` for some rows at a time, and adds up the gradients of what is ``wanted``.

    A recipe among those takes its gradient itself, and passes none on to its parts. With
    ``is_recorded``, autograd records the work from the tensors on, as if nothing were deferred.
    """

    def __init__(
        self,
        root: Recipe,
        tensors: Mapping[Operand, Tensor],
        wanted: Collection[Recipe | Operand] = (),
        is_recorded: bool = False,
    ) -> None:
        self.grads: dict[Recipe | Operand, Tensor] = {}
        self._root, self._tensors, self._wanted = root, tensors, wanted
        self._is_recorded, self._uses = is_recorded, uses_in(root)
        self._device = next(iter(tensors.values())).device
        # Each with its rows, so that their id stays taken.
        self._shared: dict[tuple[Any, int], tuple[Rows, Any]] = {}
        self._leaves: list[tuple[Recipe | Operand, Rows, Tensor]] = []

    def results(self, rows: slice) -> Any:
        try:
            return self._value(self._root, rows)
        finally:
            self._shared.clear()

    def backward(self, results: Sequence[Tensor], grads: Sequence[Tensor | None]) -> None:
        """For the latest `results`."""
        leaves, self._leaves = self._leaves, []
        pairs = zip(results, grads, strict=True)
        given = [(out, grad) for out, grad in pairs if grad is not None and out.requires_grad]
        if not (given and leaves):
            return
        outputs, seeds = zip(*given, strict=True)
        with _autocast(self._device, None):
            found = torch.autograd.grad(outputs, [t for *_, t in leaves], seeds, allow_unused=True)
            with torch.no_grad():
                for (part, rows, _), grad in zip(leaves, found, strict=True):
                    if grad is not None:
                        self.add_gradient(part, rows, grad)

    def add_gradient(self, part: Recipe | Operand, rows: Rows, grad: Tensor) -> None:
        if isinstance(part, LinearRecipe) and part not in self._wanted:
            return self._linear_backward(part, rows, grad)
        if isinstance(part, Operand) and not part.has_rows:
            self._sum_for(part).add_(grad)
        elif isinstance(rows, slice):
            self._sum_for(part, grad)[rows].add_(grad)
        else:
            self._sum_for(part, grad).index_add_(0, rows, grad)

    def _sum_for(self, part: Recipe | Operand, tile: Tensor | None = None) -> Tensor:
        """What all tiles add to is kept in fp32 or wider."""
        if part not in self.grads:
            if isinstance(part, Recipe):
                assert tile is not None
                self.grads[part] = tile.new_zeros(part.rows, part.width)
            else:
                like = self._tensors[part]
                dtype = like.dtype if part.has_rows else acc_dtype(like.dtype)
                self.grads[part] = like.new_zeros(like.shape, dtype=dtype)
        return self.grads[part]

    def _linear_backward(self, linear: LinearRecipe, rows: Rows, grad: Tensor) -> None:
        """By hand, since autograd would make a tensor of the weight's size for each tile."""
        with _autocast(self._device, None):
            if linear.input in self._wanted:
                self.add_gradient(linear.input, rows, grad @ self._tensors[linear.weight])
            if linear.weight in self._wanted:
                summed, tile = self._sum_for(linear.weight), self._tensors[linear.input][rows]
                if summed.dtype == grad.dtype:
                    summed.addmm_(grad.T, tile)
                else:
                    summed.add_(grad.T @ tile)
            if linear.bias is not None and linear.bias in self._wanted:
                self.add_gradient(linear.bias, rows, grad.sum(0, dtype=acc_dtype(grad.dtype)))

    def _value(self, part: Recipe | Operand, rows: Rows) -> Any:
        if (key := (part, id(rows))) in self._shared:
            return self._shared[key][1]
        value = self._computed(part, rows)
        is_linear = isinstance(part, LinearRecipe) and part.requires_grad
        if part in self._wanted or (is_linear and self._wanted):
            value = value.detach().requires_grad_()
            self._leaves.append((part, rows, value))
        if self._uses[part] > 1:
            self._shared[key] = rows, value
        return value

    def _computed(self, part: Recipe | Operand, rows: Rows) -> Any:
        if isinstance(part, Operand):
            with torch.set_grad_enabled(self._is_recorded):
                return self._tensors[part][rows] if part.has_rows else self._tensors[part]
        if isinstance(part, PickedRows):
            picked = self._value(part.source, self._tensors[part.index][rows])
            return picked if part.requires_grad else picked.detach()
        if isinstance(part, LinearRecipe):
            input, *weights = (self._tensors[operand] for operand in part.parts())  # type: ignore[index]
            records = self._is_recorded and part.requires_grad
            with torch.set_grad_enabled(records), _autocast(self._device, None):
                return F.linear(input[rows], *weights)
        assert isinstance(part, RowOp)
        return self._called(part, rows)

    def _called(self, op: RowOp, rows: Rows) -> Any:
        extra = op.ndim - 2
        records = op.requires_grad and (self._is_recorded or bool(self._wanted))

        def argument(part: Any) -> Any:
            if not isinstance(part, (Recipe, Operand)):
                return part
            value = self._value(part, rows)
            has_rows = isinstance(part, Recipe) or part.has_rows
            return value[(None,) * extra] if has_rows and extra else value

        with torch.set_grad_enabled(records):
            args, kwargs = map_arguments(argument, op.args, op.kwargs)
            with _autocast(self._device, op.autocast):
                result = op.func(*args, **kwargs)
            flat = [
                t.flatten(0, extra) if records else t.detach().flatten(0, extra)
                for t in tensors_in(result)
            ]
        return flat[0] if isinstance(result, Tensor) else type(result)(flat)
