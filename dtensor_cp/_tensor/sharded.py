"""The tensor that holds a rank's tokens and knows their positions.

Note [Two graphs]
Ops run on the shards, and the shards carry the autograd graph: backward costs what it does on plain
tensors, and views and in-place ops keep torch's own meaning. But a custom ``autograd.Function``
sees only the wrapper. So each wrapper hangs off its shard by one node, which our own ops bypass,
and a wrapper that such a function produced is linked to a shard on first use.

Note [Gradients are not DTensors]
torch 2.11 runs stock DTensor code for any subclass inside autograd, as when it adds two gradients,
and stock code refuses our placements. So the wrappers that are made in backward are `Sharded`, and
all others are `ShardedDTensor`, which adds nothing but the base class. Those that autograd saves
are brought back to us by `patches.restore_subclass_dispatch`.

Note [Strides]
The wrapper's strides decide whether `reshape` and `contiguous` copy, so ranks must agree on them. A
shard of one token or none cannot tell how its memory is ordered. So ops derive the result's strides
from those of their operands' wrappers, and make the shard follow.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Shard

from dtensor_cp import _compat
from dtensor_cp._collectives import Split, move
from dtensor_cp._compat import never_compiled
from dtensor_cp._tensor.aliases import Aliases
from dtensor_cp._tensor.context import Context
from dtensor_cp.placements import _placement_of

CONTIGUOUS: tuple[int, ...] = ()  # in place of strides


class Sharded(Tensor):
    """Has the global shape, and the values that one device would have."""

    _shard: Tensor
    _split: Split
    _context: Context
    _node: Any = None  # the wrapper's grad_fn when `_shard` was linked to it
    _bypassed = False  # whether gradients flow from the wrapper to `_shard`, not the other way
    _aliases: Aliases | None = None
    _viewed: Sharded | None = None  # for a view, its base
    _recorded = True  # False for a view that was made while autograd was off
    _shape: torch.Size
    _strides: Sequence[int]

    @staticmethod
    def __new__(
        cls: Any, shard: Tensor, split: Split, context: Context, strides: Sequence[int] | None
    ) -> Any:
        sizes = list(shard.shape)
        sizes[split.dim] = split.layout.length
        shape = torch.Size(sizes)
        if strides is None:
            own_order = not shard.is_contiguous() or shard.size(split.dim) < 2
            strides = dense_strides(shape, shard.stride(), shard.shape) if own_order else CONTIGUOUS
        self = _compat.new_wrapper(cls, shard, shape, strides or None)
        self._strides = strides
        self._shard, self._split, self._context, self._shape = shard, split, context, shape
        return self

    def __init__(self, *args: Any) -> None:
        pass

    @classmethod
    @never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return dispatch.call_op(func, args, kwargs or {})

    @classmethod
    @never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # Reached only by what autograd does to gradients; it records the wrapper's op itself.
        with torch.no_grad():
            return dispatch.call_op(func, args, kwargs or {})

    # The commonest questions are answered without a dispatch.
    @property
    @never_compiled
    def shape(self) -> torch.Size:  # type: ignore[override]
        return self._shape

    @property
    @never_compiled
    def ndim(self) -> int:  # type: ignore[override]
        return len(self._shape)

    @property
    @never_compiled
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self._shard.dtype

    @property
    @never_compiled
    def device(self) -> torch.device:  # type: ignore[override]
        return self._shard.device

    @never_compiled
    def size(self, dim: int | None = None) -> Any:  # type: ignore[override]
        return self._shape if dim is None else self._shape[dim]

    @property
    @never_compiled
    def device_mesh(self) -> DeviceMesh:
        return self._context.mesh

    @property
    @never_compiled
    def placements(self) -> tuple[Placement, ...]:
        return (_placement_of(self._split.layout, self._split.dim, self._context.placement),)

    @property
    def _local_tensor(self) -> Tensor:
        return self._shard.detach()

    @property
    def _spec(self) -> Any:
        return _compat.dtensor_spec(self.device_mesh, self.placements[0], self)

    @never_compiled
    def to_local(self, *, grad_placements: Sequence[Placement] | None = None) -> Tensor:
        """This rank's tokens, in the order of ``placement.indices``. Differentiable."""
        if grad_placements is not None and tuple(grad_placements) != self.placements:
            raise ValueError(
                f"The gradient of a shard is placed as {self.placements}. Omit grad_placements."
            )
        return shard_of(self)

    @never_compiled
    def full_tensor(self, *, grad_placements: Sequence[Placement] | None = None) -> Tensor:
        """The whole tensor in its original order, on every rank. Differentiable."""
        whole = whole_of(self)
        if grad_placements is None or grad_placements[0].is_replicate():
            return whole
        if grad_placements[0] != Partial():
            raise ValueError("grad_placements must be [Replicate()] or [Partial()].")
        return self._context.share(whole)

    @never_compiled
    def redistribute(
        self,
        device_mesh: DeviceMesh | None = None,
        placements: Sequence[Placement] | None = None,
        **options: Any,
    ) -> DTensor:
        """As ``DTensor.redistribute``. Only the tokens that change owner travel."""
        return factories.redistribute(self, device_mesh, placements, **options)

    def __repr__(self) -> str:  # type: ignore[override]
        # No collective, since one rank alone may print.
        return (
            f"DTensor(local_tensor={self._local_tensor}, device_mesh={self.device_mesh}, "
            f"placements={self.placements})"
        )

    def __format__(self, spec: str) -> str:
        return object.__format__(self, spec)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if not self.is_leaf:
            raise RuntimeError("Only leaf tensors can be deep-copied. Use `.detach().clone()`.")
        copied = self.detach().clone().requires_grad_(self.requires_grad)
        if self.grad is not None:
            copied.grad = self.grad.detach().clone()
        if isinstance(self, nn.Parameter):
            _compat.mark_as_parameter(copied)
        return copied

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError("A rank holds only part of this tensor. Save its `.full_tensor()`.")


class ShardedDTensor(Sharded, DTensor):  # type: ignore[misc,override]
    def __create_write_items__(self, fqn: str, object: Any) -> Any:
        return DTensor.__create_write_items__(self._checkpointable(), fqn, object)

    def __create_chunk_list__(self) -> Any:
        return DTensor.__create_chunk_list__(self._checkpointable())

    def _checkpointable(self) -> DTensor:
        if not isinstance(self.placements[0], Shard):
            raise TypeError(
                f"Distributed checkpoints cannot describe {self.placements[0]}. "
                f"Redistribute the tensor to Shard({self._split.dim}) first."
            )
        return self


def wrap(
    shard: Tensor, split: Split, context: Context, strides: Sequence[int] | None = None
) -> Sharded:
    """The sharded tensor that ``shard`` is a part of. ``strides`` are those on one device."""
    if torch.is_grad_enabled():
        if shard.requires_grad:
            return _link(_wrap_in_graph(shard, split, context, strides), shard, bypassed=True)
    elif _compat.in_backward():
        return Sharded(shard, split, context, strides)
    return ShardedDTensor(shard, split, context, strides)


def shard_of(x: Sharded) -> Tensor:
    """The shard of ``x``, as part of the autograd graph."""
    if x._aliases is not None:
        x._aliases.check_before_read()
    if not torch.is_grad_enabled():
        return x._shard.detach() if x._shard.requires_grad else x._shard
    with _compat.without_subclass_overrides():
        node, requires_grad = x.grad_fn, x.requires_grad
    if node is x._node and (node is not None or not requires_grad):
        return x._shard
    shard = _Unwrap.apply(x)
    # A leaf must not hold a graph that holds the leaf.
    return shard if node is None and requires_grad else _link(x, shard, bypassed=False)._shard


def bypassing_shard(x: Sharded) -> Tensor | None:
    """The shard of ``x``, if the gradient of ``x`` flows there and may never reach the wrapper."""
    with _compat.without_subclass_overrides():
        return x._shard if x._bypassed and x.grad_fn is x._node else None


def part_of(tensor: Tensor, split: Split | None, context: Context) -> Tensor:
    """This rank's part under ``split`` of a tensor that is whole, or split in any way."""
    if isinstance(tensor, DTensor) and not isinstance(tensor, Sharded):
        tensor = factories.adopt(tensor, context)
    if isinstance(tensor, Sharded):
        return move(shard_of(tensor), tensor._split, split, context.ranks)
    return move(tensor, None, split, context.ranks)


def whole_of(tensor: Tensor) -> Tensor:
    return part_of(tensor, None, tensor._context) if isinstance(tensor, Sharded) else tensor


def resplit(tensor: Tensor, split: Split, context: Context) -> Sharded:
    """``tensor`` under ``split``. It is a view if it was split that way already."""
    part = part_of(tensor, split, context)
    if not (isinstance(tensor, Sharded) and tensor._split == split):
        return wrap(part, split, context)
    view = wrap(part, split, context, tensor._strides)
    note_view(view, tensor)
    return view


def aliases_of(x: Sharded) -> Aliases:
    if x._aliases is None:
        x._aliases = Aliases()
        x._aliases.add(x)
    return x._aliases


def note_view(view: Sharded, base: Sharded, detached: bool = False) -> None:
    view._aliases = aliases_of(base)
    view._aliases.add(view)
    if detached:
        return
    recorded = torch.is_grad_enabled()
    if recorded and not view._shard.requires_grad and base._shard.requires_grad:
        return  # detached, in a compiled graph
    view._viewed = base if base._viewed is None else base._viewed
    view._recorded = recorded and base._recorded


def lost_view(result: Tensor, base: Sharded, op: str, key: Any = None) -> Tensor:
    """See Note [Views that are copies]."""
    data = result._shard if isinstance(result, Sharded) else result
    if data.is_inference():  # it would keep no count of changes
        with torch.inference_mode(False):
            data = data.clone()
        result = wrap(data, result._split, result._context) if isinstance(result, Sharded) else data
    own = aliases_of(result) if isinstance(result, Sharded) else None
    with torch.inference_mode(False):
        aliases_of(base).add_copy(result, data, own, op, key)
    return result


def check_writable(x: Sharded) -> None:
    if x._aliases is not None:
        x._aliases.check_before_write()
    if not torch.is_grad_enabled():
        return
    with _compat.without_subclass_overrides():
        if _is_cut_off(x):
            raise RuntimeError(
                "A view that a custom autograd.Function returned, or that was made under "
                "torch.no_grad(), is being changed in place. Clone it first."
            )
        if any(t is not None and t.is_leaf and t.requires_grad for t in (x, x._viewed)):
            raise RuntimeError(
                "A leaf tensor that requires grad, or a view of one, is being changed in place. "
                "Clone it first, or do it under torch.no_grad()."
            )


def note_write(x: Sharded) -> None:
    """Hangs ``x`` and its aliases off their shards again, whose history has just changed."""
    members = [x]
    if x._aliases is not None:
        x._aliases.note_write()
        members = x._aliases.members()
    with _compat.without_subclass_overrides():
        with_history = [member for member in members if member.grad_fn is not None]
        if _compat.in_function_forward() and len(with_history) > 1:
            # `mark_dirty` will give one wrapper a new history, and tell the others nothing.
            for member in with_history:
                if member is not x:
                    _forget_history(member)
        for member in members:
            if torch.is_grad_enabled() and _is_cut_off(member):
                _forget_history(member)
            elif torch.is_grad_enabled() and member._shard.requires_grad:
                _rewrap(member)
            elif not member.is_inference():
                torch.autograd.graph.increment_version(member)


def _is_cut_off(x: Sharded) -> bool:
    """Whether ``x`` is a view whose history cannot follow that of its base."""
    return not x._recorded and x._viewed is not None and x._viewed.requires_grad


def _rewrap(x: Sharded) -> None:
    try:
        _link(_Rewrap.apply(x, x._shard), x._shard, bypassed=True)
    except RuntimeError:  # as for a piece of `split`; torch complains only if it is used again
        _forget_history(x)
    if x.retains_grad:
        x._shard.retain_grad()


def _forget_history(x: Sharded) -> None:
    if x.grad_fn is not None:
        with torch.enable_grad():
            _Outdated.apply(x)


def _link(x: Sharded, shard: Tensor, bypassed: bool) -> Sharded:
    with _compat.without_subclass_overrides():
        x._shard, x._node, x._bypassed = shard, x.grad_fn, bypassed
    return x


def dense_strides(shape: Sequence[int], strides: Sequence[int], sizes: Sequence[int]) -> list[int]:
    """Strides for ``shape``, in the memory order of a tensor with these strides and sizes."""
    result, step = [0] * len(shape), 1
    # Of two dimensions with one stride, the inner one has size 1.
    for dim in sorted(range(len(shape)), key=lambda d: (strides[d], sizes[d] > 1, -d)):
        result[dim], step = step, step * max(shape[dim], 1)
    return result


def in_memory_order(shard: Tensor, strides: Sequence[int]) -> Tensor:
    """``shard``, with its memory in the order of ``strides``. It almost always is already."""
    if not strides:
        return shard.contiguous()
    order = sorted(range(shard.ndim), key=strides.__getitem__, reverse=True)
    permuted = shard.permute(order)
    if permuted.is_contiguous():
        return shard
    return permuted.contiguous().permute([order.index(dim) for dim in range(shard.ndim)])


def _grad_shard(ctx: Any, grad: Tensor | None) -> Tensor | None:
    return None if grad is None else part_of(grad, ctx.split, ctx.context)


class _Wrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, split: Split, context: Context, strides: Any) -> Sharded:
        ctx.split, ctx.context = split, context
        ctx.set_materialize_grads(False)
        return ShardedDTensor(shard, split, context, strides)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Any, ...]:
        return _grad_shard(ctx, grad), None, None, None


_wrap_in_graph = _compat.quick_apply(_Wrap)


class _Rewrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Sharded, shard: Tensor) -> Sharded:
        ctx.split, ctx.context = x._split, x._context
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Any, ...]:
        return None, _grad_shard(ctx, grad)


class _Outdated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Sharded) -> Sharded:
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        raise RuntimeError(
            "A sharded tensor was used after its memory was changed in place through another "
            "tensor, in a way that autograd cannot follow: by or behind a custom "
            "autograd.Function, or behind an op that returns several views. Change a clone instead."
        )


class _Unwrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Sharded) -> Tensor:
        ctx.split, ctx.context = x._split, x._context
        return x._shard.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        # Autograd may add to a gradient's wrapper in place, unaware that the shard is shared.
        own = grad.clone(memory_format=torch.contiguous_format)
        return wrap(own, ctx.split, ctx.context, CONTIGUOUS)


# These two need the names above.
from dtensor_cp._tensor import dispatch, factories  # noqa: E402
