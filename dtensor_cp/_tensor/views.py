"""Views of sharded tensors, and what an in-place op does to all that share a memory.

The shards follow torch's own rules. Their wrappers must be told: see Note [Two graphs].
"""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from dtensor_cp import _compat
from dtensor_cp._core.collectives import Split
from dtensor_cp._memory.deferred import DeferredLogits, computed, version_holder
from dtensor_cp._tensor.aliases import Aliases
from dtensor_cp._tensor.context import Context
from dtensor_cp._tensor.sharded import Sharded, grad_shard, link, shard_as, shard_of, wrap


def resplit(tensor: Tensor, split: Split, context: Context) -> Sharded:
    """Any tensor as a sharded one under ``split``: a view, if it is split that way already."""
    part = shard_as(tensor, split, context, may_defer=True)
    if not (isinstance(tensor, Sharded) and tensor._split == split):
        return wrap(part, split, context)
    view = wrap(part, split, context, tensor._strides)
    note_view(view, tensor)
    return view


def aliases_of(x: Sharded) -> Aliases:
    if x._aliases is None:
        x._aliases = Aliases(x)
    return x._aliases


def note_view(view: Sharded, base: Sharded, detached: bool = False) -> None:
    """Records that ``view`` shares the memory of ``base``."""
    view._aliases = aliases = aliases_of(base)
    aliases.add(view)
    if detached:
        return
    recorded = is_grad_enabled()
    if recorded and not view._shard.requires_grad and base._shard.requires_grad:
        return  # detached, in a compiled graph
    view._viewed = _base_of(base)
    if not (recorded and base._recorded):
        view._recorded = False


def _base_of(x: Sharded) -> Sharded:
    return x if x._viewed is None else x._viewed


def copied_view(result: Tensor, base: Sharded, op: str, key: Any = None) -> Tensor:
    """Records that ``result`` is a copy in place of a view. See Note [Views that are copies]."""
    data = result._shard if isinstance(result, Sharded) else result
    if data.is_inference():  # it would keep no count of changes
        with torch.inference_mode(False):
            data = data.clone()
        result = wrap(data, result._split, result._context) if isinstance(result, Sharded) else data
    own = aliases_of(result) if isinstance(result, Sharded) else None
    with torch.inference_mode(False):
        aliases_of(base).add_copy(result, version_holder(data), own, op, key)
    return result


def check_writable(x: Sharded) -> None:
    if type(x._shard) is DeferredLogits:  # the write gives the values a new history
        for member in [x] if x._aliases is None else x._aliases.members():
            member._shard = computed(member._shard)
    """Raises if ``x`` must not be changed in place."""
    if x._aliases is not None:
        x._aliases.check_before_write()
    if not is_grad_enabled():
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
    """After a change in place, attaches ``x`` and its aliases to their shards' new history."""
    if x._aliases is not None:
        x._aliases.note_write()
    _follow_shards([x] if x._aliases is None else x._aliases.members())


def note_dirty(x: Sharded) -> None:
    """After ``mark_dirty``, makes the base and the views of ``x`` follow its new history."""
    members = [] if x._aliases is None else x._aliases.members()
    others = [one for one in members if one is not x and _base_of(one) is _base_of(x)]
    with _compat.without_subclass_overrides():
        has_new_history = is_grad_enabled() and x.grad_fn is not x._node
    if others and has_new_history:
        check_writable(x)
        memory = x._shard
        link(x, _Overwritten.apply(memory, shard_of(x)), bypassed=False)
        _follow_shards(others)


def _follow_shards(members: list[Sharded]) -> None:
    with _compat.without_subclass_overrides():
        for member in members:
            if is_grad_enabled() and _is_cut_off(member):
                _forget_history(member)
            elif is_grad_enabled() and member._shard.requires_grad:
                _rewrap(member)
            elif not member.is_inference():
                torch.autograd.graph.increment_version(member)


def _is_cut_off(x: Sharded) -> bool:
    """Whether ``x`` is a view whose history cannot follow that of its base."""
    return not x._recorded and x._viewed is not None and x._viewed.requires_grad


def _rewrap(x: Sharded) -> None:
    try:
        link(_Rewrap.apply(x, x._shard), x._shard, bypassed=True)
    except RuntimeError:  # as for a piece of `split`; torch complains only if it is used again
        _forget_history(x)
    if x.retains_grad:
        x._shard.retain_grad()


def _forget_history(x: Sharded) -> None:
    if x.grad_fn is not None:
        with torch.enable_grad():
            _Outdated.apply(x)


class _Rewrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Sharded, shard: Tensor) -> Sharded:
        ctx.place = x._split, x._context
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Any, ...]:
        return None, grad_shard(ctx.place, grad)


class _Overwritten(torch.autograd.Function):
    """As ``old.copy_(new)``, for two tensors that share their memory."""

    @staticmethod
    def forward(ctx: Any, old: Tensor, new: Tensor) -> Tensor:
        ctx.mark_dirty(old)
        return old

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return torch.zeros_like(grad), grad.clone()  # a view's backward overwrites `grad`


class _Outdated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Sharded) -> Sharded:
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        raise RuntimeError(
            "A sharded tensor was used after its memory was changed in place through another "
            "tensor, in a way that autograd cannot follow: it is a view that a custom "
            "autograd.Function returned, or one of several from one op. Change a clone instead."
        )
