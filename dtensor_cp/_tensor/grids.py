"""Pixels, latents and sound on their way to becoming tokens.

Note [Where tokens begin]
An image or a video has no dimension to shard until the model makes one, and each model pads,
permutes and folds it in its own way. So such an input enters as a `GridTensor`: replicated, and
plain in all but its class, which ops pass on. Sharding starts at the first layer that treats
positions as tokens; `_ops/first_layers.py` lists those. A patch embedding may come before the model
flattens the grid. Its result is a `PatchTensor`: sharded tokens that still show the grid's shape.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._core.calls import op_name, ops
from dtensor_cp._core.collectives import Split
from dtensor_cp._core.layout import Layout, even_layout
from dtensor_cp._core.trees import map_tensors, tensors_in
from dtensor_cp._tensor.context import Context
from dtensor_cp._tensor.sharded import HANDLERS, Sharded
from dtensor_cp._tensor.views import resplit

# ``layer(func, *args, **kwargs)`` gives the op's result, or None if no tokens begin there.
FIRST_LAYERS: dict[Any, Callable[..., Tensor | None]] = {}

_QUESTIONS = set(ops("device dim dtype is_contiguous is_cuda is_floating_point ndim numel", Tensor))
_QUESTIONS |= set(ops("layout requires_grad shape size stride __len__ __hash__", Tensor))
_NOT_NEW = {*_QUESTIONS, *torch.overrides.get_default_nowrap_functions()}
# These take their values from the first argument alone, or from none.
_CONVERSIONS = set(ops("to type_as view_as reshape_as expand_as", Tensor))
_FACTORIES = set(ops("new new_empty new_full new_ones new_tensor new_zeros", Tensor))
_RESHAPES = set(ops("flatten reshape view unflatten squeeze unsqueeze"))
_PERMUTES = set(ops("permute transpose movedim moveaxis swapaxes"))
_CASTS = set(ops("bfloat16 contiguous double float half to", Tensor))
_BACKWARDS = {torch.autograd.grad, torch.autograd.backward, Tensor.backward}


@dataclass(eq=False)
class TokenStart:
    """Shards the sequences that one call makes of its grids, and remembers their layouts."""

    context: Context
    choose_layout: Callable[[int], Layout]  # for a number of tokens
    is_running: Callable[[], bool]
    batch: int | None = None  # the size of the grid's batch dimension, if it has one
    layouts: dict[int, Layout] = field(default_factory=dict)  # by length
    keeps_images_whole: bool = False  # whether to split the batch instead, if that comes out even

    def layout(self, length: int) -> Layout:
        if length not in self.layouts:
            self.layouts[length] = self.choose_layout(length)
        return self.layouts[length]

    def shard(self, tensor: Tensor, dim: int) -> Sharded:
        """This rank's part of ``tensor``, whose tokens run along ``dim``."""
        return resplit(settled(tensor), Split(dim, self.layout(tensor.size(dim))), self.context)

    @property
    def is_active(self) -> bool:
        """False once the call is over, except while a checkpoint recomputes a part of it."""
        return (self.is_running() or _compat.in_backward()) and not _compat.in_function_forward()


@dataclass(frozen=True)
class Origin:
    """What a `GridTensor` was computed from."""

    start: TokenStart
    is_embedded: bool = False  # whether a convolution has run on it
    entries: int | None = None  # for an input beside the grid, such as timesteps: a row's length


class GridTensor(Tensor):
    """A replicated tensor that will be sharded where it becomes a sequence."""

    _origin: Origin

    @classmethod
    @_compat.never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not all(kind is Tensor or kind is cls for kind in types):
            if func in _BACKWARDS:  # a settled alias would be no part of the graph
                return NotImplemented
            args, kwargs = map_tensors(settled, (args, kwargs))
            return func(*args, **kwargs)
        if func in FIRST_LAYERS and args and isinstance(args[0], cls):
            is_active = args[0]._origin.start.is_active
            if is_active and (result := FIRST_LAYERS[func](func, *args, **kwargs)) is not None:
                return result
        with _compat.without_subclass_overrides():
            result = func(*args, **kwargs)
        if func not in _NOT_NEW and func not in _FACTORIES:
            operands = tensors_in(args[:1] if func in _CONVERSIONS else (args, kwargs))
            pass_on(tensors_in(result), operands, op_name(func).startswith("conv"))
        return result

    def __format__(self, spec: str) -> str:
        return format(settled(self), spec)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(settled(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(settled(self).detach(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return settled(self).detach().__reduce_ex__(protocol)


def as_grid(tensor: Tensor, origin: Origin) -> Tensor:
    """A replicated tensor as a `GridTensor`, with the same memory and history."""
    grid = settled(tensor).as_subclass(GridTensor)
    grid._origin = origin
    return grid


def pass_on(results: Sequence[Any], operands: Sequence[Tensor], embeds: bool = False) -> None:
    """Makes an op's new results `GridTensor`s in place. A view would forbid some in-place ops."""
    origins = [tensor._origin for tensor in operands if isinstance(tensor, GridTensor)]
    if not _compat.in_backward():  # a model may keep something from an earlier call
        origins = [one for one in origins if one.start.is_running()]
    if not origins:
        return
    origin = min(origins, key=lambda one: (one.entries is not None, not one.is_embedded))
    if embeds:
        origin = Origin(origin.start, True, origin.entries)
    for result in results:
        if type(result) is Tensor and result.ndim and not any(result is t for t in operands):
            result.__class__, result._origin = GridTensor, origin  # type: ignore[attr-defined]


def restart_tokens(buffer: Tensor, context: Context) -> None:
    """Lets sharding start again at a replicated ``buffer`` that a sequence was gathered into.

    Models join text and image so, or drop patches, and would otherwise run all their layers whole.
    """
    if (call := context.call) is None:
        return

    def choose_layout(length: int) -> Layout:
        is_main = length == call.layout.length
        return call.layout if is_main else even_layout(length, context.ranks.size)

    start = TokenStart(context, choose_layout, lambda: call.is_running())
    if start.is_active:
        buffer.__class__, buffer._origin = GridTensor, Origin(start, True)  # type: ignore[attr-defined]


class PatchTensor(Tensor):
    """Sharded tokens that show the shape of their grid, until the model flattens it.

    Any op but a reshape, a permutation or a cast gets a tensor that is sharded by rows or frames.
    """

    _tokens: Sharded
    _grid: tuple[int, ...]
    _by_rows: Tensor | None
    _first_state: tuple[int, bool]  # of `_by_rows`
    _is_used_as_tokens = False

    @staticmethod
    def __new__(cls: Any, tokens: Sharded, grid: Sequence[int]) -> Any:
        dim = tokens._split.dim
        shape = (*tokens.shape[:dim], *grid, *tokens.shape[dim + 1 :])
        x = _compat.new_wrapper(cls, shape, None, tokens.dtype, tokens.device)
        x._tokens, x._grid, x._by_rows = tokens, tuple(grid), None
        with _compat.without_subclass_overrides():
            return x.requires_grad_(tokens.requires_grad)

    def __init__(self, *args: Any) -> None:
        pass

    @classmethod
    @_compat.never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func == Tensor.requires_grad.__get__ and args[0]._by_rows is not None:  # type: ignore[attr-defined]
            return args[0]._by_rows.requires_grad
        if func in _QUESTIONS:
            with _compat.without_subclass_overrides():
                return func(*args, **kwargs)
        if func in _BACKWARDS:
            return HANDLERS[func](func, *args, **kwargs)
        if func is Tensor.retain_grad:
            return args[0].in_graph().retain_grad()
        if func == Tensor.grad.__get__:  # type: ignore[union-attr]
            grad = args[0].in_graph().grad
            return grad if grad is None else grad.reshape(args[0].shape)
        x, *others = tensors_in((args, kwargs))
        is_alone = isinstance(x, cls) and not others and bool(args)
        is_alone = is_alone and (x._by_rows is None or x.in_graph() is x._tokens)  # type: ignore[attr-defined]
        if is_alone and (result := _on_tokens(func, *args, **kwargs)) is not None:
            x._is_used_as_tokens |= isinstance(result, Tensor)  # type: ignore[attr-defined]
            return result
        args, kwargs = map_tensors(settled, (args, kwargs))
        return func(*args, **kwargs)

    def in_graph(self) -> Tensor:
        """The tensor that all uses of this one pass through, and so gets its gradient.

        Reading the rows does not change the answer, or a checkpoint would recompute other ops.
        """
        rows = self._by_rows
        is_changed = rows is not None and (rows.is_inference() or _state(rows) != self._first_state)
        return self._tokens if self._is_used_as_tokens and not is_changed else settled(self)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        raise NotImplementedError(
            f"{func} was called on a patch embedding's result past torch's Python functions. "
            "Flatten the patches into a sequence first."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Patches(grid={self._grid}, tokens={self._tokens!r})"


def _state(rows: Tensor) -> tuple[int, bool]:
    with _compat.without_subclass_overrides():
        return _compat.version(rows), rows.requires_grad


def _on_tokens(func: Any, x: PatchTensor, *args: Any, **kwargs: Any) -> Any:
    """The op's result if no token has to move for it, or None."""
    tokens, grid, dim = x._tokens, x._grid, x._tokens._split.dim
    if func is Tensor.register_hook:  # as FSDP2 does to a layer's output
        hook, shown = args[0] if args else kwargs["hook"], x.shape

        def on_gradient(grad: Tensor) -> Tensor | None:
            changed = hook(grad.reshape(shown))
            return changed if changed is None else changed.reshape(grad.shape)

        return tokens.register_hook(on_gradient)
    if func in _CASTS and "memory_format" not in kwargs:
        return x if func is Tensor.contiguous else PatchTensor(func(tokens, *args, **kwargs), grid)
    if func in _PERMUTES:
        # Each dimension's size names it.
        named = func(torch.empty(tuple(range(2, x.ndim + 2)), device="meta"), *args, **kwargs)
        order, dims = [size - 2 for size in named.shape], list(range(dim, dim + len(grid)))
        if order[order.index(dim) :][: len(grid)] != dims:
            return None
        kept = [i - (len(grid) - 1) * (i > dim) for i in order if i not in dims[1:]]
        return PatchTensor(tokens.permute(kept), grid)  # type: ignore[arg-type]
    if func not in _RESHAPES:
        return None
    result = func(torch.empty(x.shape, dtype=x.dtype, device="meta"), *args, **kwargs)
    if result.dtype != x.dtype:
        return None
    shape, outer = tuple(result.shape), math.prod(x.shape[:dim])
    for i in range(len(shape)):
        if math.prod(shape[:i]) == outer and shape[i : i + len(grid)] == grid:
            flat: Any = tokens.reshape(*shape[:i], math.prod(grid), *shape[i + len(grid) :])
            if flat._split.dim == i:
                return PatchTensor(flat, grid)
    return tokens.reshape(shape)


UNSETTLED = GridTensor, PatchTensor


def settled(tensor: Tensor) -> Tensor:
    """A `GridTensor` as a plain tensor, and a `PatchTensor` as a sharded one. Others pass."""
    if isinstance(tensor, GridTensor):
        with _compat.without_subclass_overrides():
            return tensor.as_subclass(Tensor)
    if not isinstance(tensor, PatchTensor):
        return tensor
    if tensor._by_rows is None:
        # It is kept for later ops, which may need a gradient even if this one does not.
        with torch.enable_grad():
            tensor._by_rows = tensor._tokens.reshape(tensor.shape)
        tensor._first_state = _state(tensor._by_rows)
    return tensor._by_rows
