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
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Shard

from dtensor_cp import _compat
from dtensor_cp._compat import never_compiled, patches
from dtensor_cp._core.collectives import Split, reshard
from dtensor_cp._gradients.attach import attach
from dtensor_cp._memory.deferred import DeferredLogits, computed
from dtensor_cp._memory.deferred_views import values_to_send
from dtensor_cp._tensor.aliases import Aliases
from dtensor_cp._tensor.context import Context, MixesTokens, inherited, note_use, ranks_of
from dtensor_cp._tensor.deferred import DeferredTensor, as_sharded
from dtensor_cp._tensor.local import leave
from dtensor_cp._tensor.meta import CONTIGUOUS, ShardMeta
from dtensor_cp._tensor.placing import check_shard_shape, mixed_meshes, placed
from dtensor_cp.placements import _is_split, _OrderedShard, _placement_of

OTHER_OPS = object()
# What runs each op, as ``handler(op, *args, **kwargs)``. `_ops/autograd.py` lists those that
# concern the wrapper itself, and `dispatch.py` takes the `OTHER_OPS`.
HANDLERS: dict[Any, Callable[..., Any]] = {}


def _field(path: str) -> Any:
    return property(attrgetter(path))


class Sharded(Tensor):
    """A wrapper around a rank's shard, with the global shape and the single-device values."""

    _shard: Tensor
    _meta: ShardMeta
    _context: Context
    _node: Any  # the wrapper's grad_fn when `_shard` was linked to it
    _aliases: Aliases | None
    _viewed: Sharded | None  # for a view, its base
    _bypassed = True  # whether gradients flow from `_node` to `_shard`, not the other way
    _recorded = True  # False for a view that was made while autograd was off

    @staticmethod
    def __new__(
        cls: Any, shard: Tensor, split: Split, context: Context, strides: Sequence[int] | None
    ) -> Any:
        return _new(cls, shard, context.cache.meta_of(shard, split, strides), context)

    def __init__(self, *args: Any) -> None:
        pass

    @classmethod
    @never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (HANDLERS.get(func) or HANDLERS[OTHER_OPS])(func, *args, **kwargs or {})

    @classmethod
    @never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # Reached only by what autograd does to gradients; it records the wrapper's op itself.
        # But what a saved-tensor hook restores must stay a DTensor, as in `ShardedDTensor.detach`.
        is_detach = func is _compat.aten.detach.default and type(args[0]) is ShardedDTensor
        with torch.set_grad_enabled(is_detach and not args[0].requires_grad):
            return Sharded.__torch_function__(func, types, args, kwargs)

    # The commonest questions are answered without a dispatch, and most without running Python.
    shape: torch.Size = _field("_meta.shape")
    dtype: torch.dtype = _field("_meta.dtype")
    device: torch.device = _field("_shard.device")
    _split: Split = _field("_meta.split")
    _strides: Sequence[int] = _field("_meta.strides")

    @property
    @never_compiled
    def ndim(self) -> int:  # type: ignore[override]
        return len(self._meta.shape)

    @never_compiled
    def size(self, dim: int | None = None) -> Any:  # type: ignore[override]
        return self._meta.shape if dim is None else self._meta.shape[dim]

    @property
    @never_compiled
    def device_mesh(self) -> DeviceMesh:
        return self._context.mesh

    @property
    @never_compiled
    def placements(self) -> tuple[Placement, ...]:
        note_use(self._context)  # a `from_local` is likely to follow
        return (_placement_of(self._split.layout, self._split.dim, self._context.placement),)

    @property
    def _local_tensor(self) -> Tensor:
        return computed(self._shard).detach()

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
        return leave(shard_of(self), self._context)

    @never_compiled
    def full_tensor(self, *, grad_placements: Sequence[Placement] | None = None) -> Tensor:
        """The whole tensor in its original order, on every rank. Differentiable."""
        self._context.warn_if_inside("full_tensor", self._split)
        whole = replicate(self)
        if grad_placements is None or grad_placements[0].is_replicate():
            return whole
        if grad_placements[0] != Partial():
            raise ValueError("grad_placements must be [Replicate()] or [Partial()].")
        return self._context.all_reduce_grad(whole)

    @never_compiled
    def redistribute(
        self,
        device_mesh: DeviceMesh | None = None,
        placements: Sequence[Placement] | None = None,
        **options: Any,
    ) -> DTensor:
        """As ``DTensor.redistribute``. Only the tokens that change owner travel."""
        return HANDLERS[DTensor.redistribute](None, self, device_mesh, placements, **options)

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
    """The class that users see. See Note [Gradients are not DTensors]."""

    __slots__ = ("_aliases", "_context", "_meta", "_node", "_shard", "_viewed")  # a dict is slower

    @never_compiled
    def detach(self) -> Tensor:
        if not _compat.in_backward():
            return Tensor.detach(self)
        with torch.enable_grad():  # the inputs of a reentrant checkpoint must stay DTensors
            return Tensor.detach(self)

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
    return wrap_as(shard, context.cache.meta_of(shard, split, strides), context)


def wrap_as(shard: Tensor, meta: ShardMeta, context: Context) -> Sharded:
    """As `wrap`, with the metadata at hand."""
    if not is_grad_enabled():
        return _new(Sharded if _compat.in_backward() else ShardedDTensor, shard, meta, context)
    x = _new(ShardedDTensor, shard, meta, context)
    if shard.requires_grad:
        x._node = attach(x, shard, grad_shard, (meta.split, context), False)
    return x


def _new(cls: type, shard: Tensor, meta: ShardMeta, context: Context) -> Sharded:
    x = _compat.new_wrapper(cls, meta.shape, meta.strides or None, meta.dtype, shard.device)
    x._shard, x._meta, x._context = shard, meta, context
    x._node = x._aliases = x._viewed = None
    return x


def shard_of(x: Sharded, may_defer: bool = False) -> Tensor:
    """The shard of ``x``, as part of the autograd graph.

    ``may_defer`` is for a caller that only runs torch's ops on it: see Note [Deferred logits].
    """
    if not may_defer:
        if x._context.is_token_wise:
            raise MixesTokens
        if type(x._shard) is DeferredLogits:
            return computed(shard_of(x, may_defer=True))
    if (aliases := x._aliases) is not None and aliases.may_be_stale:
        aliases.check_before_read()
    if not is_grad_enabled():
        return x._shard.detach() if x._shard.requires_grad else x._shard
    with _compat.without_subclass_overrides():
        node = x.grad_fn
        is_leaf = node is None and x.requires_grad
    if node is x._node and not is_leaf:
        return x._shard
    shard = _Unwrap.apply(x)
    # A leaf must not hold a graph that holds the leaf.
    return shard if is_leaf else link(x, shard, bypassed=False)._shard


def bypassing_shard(x: Sharded) -> Tensor | None:
    """The shard of ``x``, if the gradient of ``x`` flows there and may never reach the wrapper."""
    with _compat.without_subclass_overrides():
        is_linked = x._node is not None and x.grad_fn is x._node
    return x._shard if is_linked and x._bypassed else None


def shard_as(
    tensor: Tensor, split: Split | None, context: Context, may_defer: bool = False
) -> Tensor:
    """This rank's shard of any tensor under ``split``, or all of it for None. Differentiable."""
    tensor = adopt(tensor, context)
    if isinstance(tensor, Sharded) and tensor._split == split:
        return shard_of(tensor, may_defer)
    if context.is_token_wise:
        raise MixesTokens
    if isinstance(tensor, Sharded):
        shard = values_to_send(shard_of(tensor, may_defer=True))
        return reshard(shard, tensor._split, split, context.ranks)
    if isinstance(tensor, DeferredTensor) and split is not None and tensor.dense is None:
        return tensor.part(split.dim, split.layout.runs[context.ranks.rank])
    return reshard(tensor, None, split, context.ranks)


def replicate(tensor: Tensor) -> Tensor:
    """All of a tensor, as a plain one on every rank. Differentiable."""
    if isinstance(tensor, DeferredTensor):
        return tensor.built()
    tensor = as_sharded(tensor)
    return shard_as(tensor, None, tensor._context) if isinstance(tensor, Sharded) else tensor


def adopt(x: Tensor, context: Context | None = None) -> Tensor:
    """A stock DTensor as one of ours, or as a plain tensor if it is not split. Others pass."""
    if isinstance(x, Sharded):
        return x
    if not isinstance(x, DTensor):
        return as_sharded(x)
    if context is not None and x.device_mesh != context.mesh:
        raise mixed_meshes(context.mesh, x.device_mesh)
    ranks_of(x.device_mesh)
    if not _is_split(x.placements[0]):
        return x.full_tensor()
    if isinstance(x.placements[0], _OrderedShard):
        # It was rebuilt from a record, which need not hold for this batch.
        raise NotImplementedError(
            f"A DTensor placed as {type(x.placements[0]).__name__} was made by torch's own code, "
            "as happens between pipeline stages. Give every stage ContextParallel(placement=p, "
            "use_local_output=True), and all but the first input_layouts=p too. Elsewhere, use "
            "dtensor_cp.from_local."
        )
    split, own_context = placed(x.placements[0], x.shape, x.device_mesh)
    shard = x.to_local()
    check_shard_shape(shard.shape, x.shape, split, own_context.ranks.rank, x.placements[0])
    return wrap(shard, split, context or inherited(split, own_context))


def link(x: Sharded, shard: Tensor, bypassed: bool) -> Sharded:
    """Records that ``shard`` belongs to the wrapper's current history."""
    with _compat.without_subclass_overrides():
        x._shard, x._node, x._bypassed = shard, x.grad_fn, bypassed
    return x


def grad_shard(place: tuple[Split, Context], grad: Tensor | None) -> Tensor | None:
    """This rank's shard of a wrapper's gradient."""
    return None if grad is None else shard_as(grad, *place)


class _Unwrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Sharded) -> Tensor:
        ctx.split, ctx.context = x._split, x._context
        return computed(x._shard).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        # Autograd may add to a gradient's wrapper in place, unaware that the shard is shared.
        own = grad.clone(memory_format=torch.contiguous_format)
        return wrap(own, ctx.split, ctx.context, CONTIGUOUS)


@patches.on_first_use
def _restore_dispatch() -> None:
    patches.restore_subclass_dispatch(ShardedDTensor)
