"""The result of a model's head, computed only where it is read.

Note [Deferred logits]
`DeferredLogits` are a recipe in the shape of a tensor. Views and ops that treat each row alone
extend the recipe. An op that makes a row small, such as a loss, runs it in tiles. Any other op
computes the values, once, and from then on they are an ordinary tensor. The recipe reads private
copies of its operands, so the values are the same after an optimizer step, or once FSDP2 has freed
the weight.

They are only ever the shard of a sharded tensor, and `shard_of` computes them unless its caller
says otherwise. Nothing here communicates, so ranks may differ in what they have computed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._core.calls import op_name, ops
from dtensor_cp._core.trees import map_tensors, tensors_in
from dtensor_cp._memory import recipes
from dtensor_cp._memory.recipes import Operand, Recipe
from dtensor_cp._memory.tiled_backward import Inputs, in_tiles, recorded

# ``handler(func, *args, **kwargs)`` for ops that need not compute the values. It may answer None.
DEFERRING: dict[Any, Callable[..., Any]] = {}
_Handler = TypeVar("_Handler", bound=Callable[..., Any])
_VALUE_PROPERTIES = {"T", "mT", "H", "mH", "data", "real", "imag"}
_QUESTIONS = set(
    ops(
        """
        size dim ndimension numel stride storage_offset element_size is_contiguous __len__ __hash__
        is_floating_point is_complex is_inference is_conj is_neg register_hook retain_grad
        """
    )
)
_FACTORIES = set(ops("new_empty new_zeros new_ones new_full new_tensor", Tensor))


@dataclass(eq=False)
class _Memory:
    """What a deferred tensor shares with its views. It has no history, and so keeps no graph."""

    recipe: Recipe
    tensors: dict[Operand, Tensor]
    shape: torch.Size
    values: Tensor | None = None
    counter: Tensor | None = None  # see `version_holder`


class DeferredLogits(Tensor):
    """See Note [Deferred logits]. Its rows are all dimensions but the wide one, in order."""

    recipe: Recipe
    inputs: Inputs  # see Note [Gradients of deferred tensors]
    geometry: Tensor  # on the meta device: where it lies in the memory
    wide_dim: int
    memory: _Memory
    is_view: bool
    base: DeferredLogits | None  # of a view, if gradients flow there
    is_used: bool  # whether a recipe has been made from it
    stacked: Sequence[Tensor] = ()  # what `stack` made it from
    own_values: Tensor | None

    @staticmethod
    def __new__(cls: Any, geometry: Tensor, device: torch.device) -> Any:
        return _compat.new_wrapper(cls, geometry.shape, geometry.stride(), geometry.dtype, device)

    def __init__(self, *args: Any) -> None:
        pass

    @classmethod
    @_compat.never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_field = getattr(func, "__name__", "") in ("__get__", "__set__")
        with _compat.without_subclass_overrides(), _compat.outside_selective_checkpoint():
            if func in _QUESTIONS or (is_field and _field_name(func) not in _VALUE_PROPERTIES):
                return func(*args, **kwargs)
            if func in _FACTORIES and type(like := args[0]) is DeferredLogits:
                args = torch.empty(0, dtype=like.dtype, device=like.device), *args[1:]
            elif func in DEFERRING and "out" not in kwargs:
                args, kwargs = map_tensors(latest, (args, kwargs))
                is_pending = any(type(t) is DeferredLogits for t in tensors_in((args, kwargs)))
                if is_pending and (result := DEFERRING[func](func, *args, **kwargs)) is not None:
                    return result
        args, kwargs = map_tensors(computed, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    @_compat.never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        raise NotImplementedError(
            f"{op_name(func)} got logits that have not been computed. Pass their `.to_local()`."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DeferredLogits(shape={tuple(self.shape)}, dtype={self.dtype})"


def _field_name(accessor: Any) -> str | None:
    return getattr(accessor.__self__, "__name__", None)


def defer(
    recipe: Recipe,
    inputs: Inputs,
    geometry: Tensor,
    wide_dim: int = -1,
    view_of: DeferredLogits | None = None,
) -> DeferredLogits:
    """Unless it is a view, ``geometry`` is contiguous and the wide dimension is the last."""
    tensors = {key: t.detach() for key, t in inputs.items() if isinstance(key, Operand)}
    device = next(iter(tensors.values())).device
    if recipe.requires_grad:
        # The node's gradient comes with the wide dimension where the tensor has it.
        (x,) = recorded(recipe, inputs, lambda ctx: _begin(ctx, geometry, device, wide_dim))
    else:
        x, inputs = DeferredLogits(geometry, device), tensors
    x.recipe, x.inputs, x.geometry, x.wide_dim = recipe, inputs, geometry, wide_dim % geometry.ndim
    x.is_view, x.base, x.is_used, x.own_values = view_of is not None, None, False, None
    x.memory = _Memory(recipe, tensors, geometry.shape) if view_of is None else view_of.memory
    if view_of is not None and recipe.requires_grad:
        x.base = view_of.base if view_of.is_view else view_of
    return x


def _begin(ctx: Any, geometry: Tensor, device: torch.device, wide_dim: int) -> list[Tensor]:
    ctx.wide_dim = wide_dim
    return [DeferredLogits(geometry, device)]


def latest(tensor: Tensor) -> Tensor:
    """Once there are values, they count: they may have been changed in place."""
    is_pending = type(tensor) is DeferredLogits and tensor.memory.values is None
    return tensor if is_pending else computed(tensor)


@_compat.never_compiled
def computed(x: Tensor) -> Tensor:
    """The values of a deferred tensor, with its history. Other tensors pass."""
    if type(x) is not DeferredLogits:
        return x
    if x.own_values is None:
        memory = x.memory
        # Whatever the modes of the first reader are, later ones get the same tensor.
        with (
            torch.inference_mode(x.is_inference()),
            torch.enable_grad(),
            _compat.outside_selective_checkpoint(),
        ):
            if memory.values is None:
                (values,) = in_tiles(memory.recipe, memory.tensors)
                memory.values, memory.tensors = values.view(memory.shape).detach(), {}
                if memory.counter is not None:
                    memory.counter.data, memory.values = memory.values, memory.counter
            x.own_values, x.inputs = _with_history(x, memory.values), {}
    return x.own_values


def _with_history(x: DeferredLogits, values: Tensor) -> Tensor:
    if not x.is_view:
        return _Computed.apply(x, [values]) if x.requires_grad else values.detach()
    base, like = values.detach() if x.base is None else computed(x.base), x.geometry
    return base.as_strided(like.shape, like.stride(), like.storage_offset())


class _Computed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: DeferredLogits, values: list[Tensor]) -> Tensor:
        return values[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return grad, None


def gradient_holder(x: Tensor, watch: bool) -> Tensor:
    """The tensor that the gradient of ``x`` reaches, provided that someone said ``watch``."""
    if type(x) is not DeferredLogits:
        return x
    if watch and x.is_used and (x.is_view or x.stacked):
        raise NotImplementedError(
            "The gradient of this view of the logits was asked for after a loss had read it in "
            "tiles. Ask before the view is used, or ask for that of the logits themselves."
        )
    if not x.is_view:
        x.recipe.is_watched |= watch
        return x
    return computed(x) if watch else latest(x)


def version_holder(x: Tensor) -> Tensor:
    """A tensor that counts the in-place changes of ``x``, once it has values."""
    if type(x := latest(x)) is not DeferredLogits:
        return x
    if x.memory.counter is None:
        x.memory.counter = x.new_empty(0)
    return x.memory.counter


def always_passed(x: Tensor) -> Tensor:
    """A tensor whose hooks run whenever backward passes ``x``, though maybe with no gradient."""
    return x.base if type(x) is DeferredLogits and x.base is not None else x


def handles(*groups: Iterable[Any]) -> Callable[[_Handler], _Handler]:
    def register(handler: _Handler) -> _Handler:
        DEFERRING.update((op, handler) for group in groups for op in group)
        return handler

    return register


def on_meta(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(tuple(shape), dtype=dtype, device="meta")


def learns(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def inputs_with(x: DeferredLogits) -> dict[Any, Tensor]:
    x.is_used = True
    return {**x.inputs, x.recipe: x} if x.requires_grad else dict(x.inputs)


def derived(recipe: Recipe, inputs: dict[Any, Tensor], lead: Sequence[int], dtype: Any) -> Tensor:
    """The deferred result of an op that is no view."""
    x = defer(recipe, inputs, on_meta((*lead, recipe.width), dtype))
    # A few rows that are kept for a log must not keep a copy of the weight.
    return computed(x) if recipe.rows < recipes.MIN_TILE_ROWS and not x.requires_grad else x
