"""`LocalTensor`: what `to_local` gives inside a styled module, and what is computed from that.

Inside a styled module all ranks draw the same random numbers (Note [Common randomness]), which is
wrong for their own tokens. So `to_local` gives a tensor that is plain in all but its class. Ops
pass the class on, with the context, and random ones take a seed of the rank's own.

Note [Local work] applies between `leave` and `enter`. Outside a styled module the gradients are the
user's to reduce, unless the shards come from a style: see Note [Each rank's own loss].
"""

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from dtensor_cp import _compat
from dtensor_cp._compat import functions
from dtensor_cp._core.calls import op_name, ops, written_argument
from dtensor_cp._core.collectives import Ranks
from dtensor_cp._core.seeds import draw_seed, seeded
from dtensor_cp._core.trees import map_tensors, tensors_in
from dtensor_cp._gradients import local_outputs
from dtensor_cp._gradients.local_work import (
    NO_WEIGHTS,
    GradKind,
    GraphEdge,
    Region,
    Weights,
    done_kind,
    known_kind,
    leaf_of,
    mark,
    parameters_are_replicated,
    trail,
)
from dtensor_cp._tensor.context import Context, note_use, running_context

# Not the dropouts of whole channels: a channel spans the ranks.
_RANDOM = {
    *ops("bernoulli bernoulli_ binomial multinomial normal poisson rand_like randint_like"),
    *ops("randn_like cauchy_ exponential_ geometric_ log_normal_ normal_ random_ uniform_"),
    *ops("dropout dropout_ alpha_dropout alpha_dropout_ native_dropout rrelu rrelu_", torch, F),
    *ops("gumbel_softmax multi_head_attention_forward scaled_dot_product_attention", F),
}
# These may take no more than a dtype and a device from the local tensor.
_LIKE = set(ops("new new_empty new_full new_ones new_tensor new_zeros to type_as", Tensor))
_BACKWARD = torch.autograd.backward, Tensor.backward
# Their results are no new tensors. The questions are listed only to answer them sooner.
_KEPT = {
    *torch.overrides.get_default_nowrap_functions(),
    *ops("data_ptr device dim dtype is_contiguous ndim numel requires_grad shape size", Tensor),
    *ops("stride", Tensor),
}


class LocalTensor(Tensor):
    """A plain tensor whose class records that it differs between ranks."""

    _context: Context

    @classmethod
    @_compat.never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len(types) > 1 and not all(kind is Tensor or kind is cls for kind in types):
            args, kwargs = map_tensors(as_plain, (args, kwargs))
            return func(*args, **kwargs or {})
        with _compat.without_subclass_overrides():
            return _run(func, args, kwargs or {})

    def __format__(self, spec: str) -> str:
        return format(as_plain(self), spec)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(_saved(self), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _saved(self).__reduce_ex__(protocol)


def leave(shard: Tensor, context: Context) -> Tensor:
    """The result of `to_local`, from the sharded tensor's shard."""
    if context.ranks.size == 1:
        return shard
    mark(shard, GradKind.LOCAL)
    trail.is_local = True
    if context.call is None:
        return local_outputs.note_exit(shard, context.ranks)
    note_use(context)
    return as_local(shard, context)


def enter(
    local: Tensor,
    ranks: Ranks,
    scale: local_outputs.InputScale | None = None,
    if_shared: Callable[[], None] | None = None,
) -> tuple[Tensor, Weights]:
    """For `from_local`: the shard to wrap, and the weights behind it, which the caller checks.

    The last two arguments are those of `local_outputs.note_entry`.
    """
    context = context_around(local, ranks)
    plain, trail.is_local = as_plain(local), False
    has_gradient = plain.requires_grad and torch.is_grad_enabled()
    is_hooked = has_gradient and (context is not None or local_outputs.are_in_use(ranks.group))
    shard = _EntryNode.apply(plain) if is_hooked else plain.view_as(plain)
    if context is not None and has_gradient:
        return shard, sum_weights(shard.grad_fn, context)
    if context is None and ranks.size > 1:
        local_outputs.note_entry(shard, ranks, scale, if_shared)
    return shard, NO_WEIGHTS


def context_around(local: Tensor, ranks: Ranks | None = None) -> Context | None:
    """The context of the styled module that ``local`` is used in, if it runs on ``ranks``."""
    if isinstance(local, LocalTensor) and ranks in (None, local._context.ranks):
        return local._context
    return running_context(ranks)


class _EntryNode(torch.autograd.Function):
    """An identity that hooks can be put on. A view's node would drop out at an in-place op."""

    @staticmethod
    def forward(ctx: Any, local: Tensor) -> Tensor:
        return local.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def as_local(shard: Tensor, context: Context) -> Tensor:
    """``shard`` as a `LocalTensor`, with the same memory and history."""
    base = _compat.base_of(shard)
    base._dtensor_cp_is_shard = True  # type: ignore[attr-defined]
    mark(base, GradKind.LOCAL)
    local = shard.as_subclass(LocalTensor)
    local._context = context
    return local


def as_plain(tensor: Any) -> Any:
    if not isinstance(tensor, LocalTensor):
        return tensor
    with _compat.without_subclass_overrides():
        return tensor.as_subclass(Tensor)


def make_local(results: Sequence[Any], operands: Sequence[Any], context: Context) -> None:
    """Makes new results `LocalTensor`s in place. A view would forbid some in-place ops."""
    for result in results:
        if type(result) is Tensor and not any(result is operand for operand in operands):
            result.__class__, result._context = LocalTensor, context  # type: ignore[attr-defined]


def sum_weights(
    root: Any, context: Context, is_nested: bool = False, refuses_checkpoints: bool = False
) -> Weights:
    """Gives true gradients to the replicated tensors before the local node ``root``.

    See Note [Local work]. In a backward that ``is_nested`` in a reentrant checkpoint's, leaves
    stand for its inputs, which the outer walk sees to.
    """
    region = Region(root, partial(_kind_inside, ranks=context.ranks, is_nested=is_nested))
    if refuses_checkpoints and any(
        functions.function_of(edge.node) is CheckpointFunction for edge in region.ends()
    ):
        raise NotImplementedError(
            "A reentrant checkpoint inside token_wise or head_wise would hide its weights. Pass "
            "use_reentrant=False, or put the checkpoint around the call."
        )
    if region.add_hooks(context.ranks):
        root.register_prehook(region.starter())
    region.mark_as_done()
    return region.weights(context.call.name_of if context.call else lambda _: None)


def note_local_write(target: LocalTensor) -> None:
    """Sums the gradients of the weights behind a change to ``x.to_local()`` in place.

    That changes ``x``, and no `from_local` follows.
    """
    with _compat.without_subclass_overrides():
        base = _compat.base_of(target)
        if torch.is_grad_enabled() and hasattr(base, "_dtensor_cp_is_shard"):
            _sum_weights_of(base, target._context)


def _run(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if func in _KEPT:
        return func(*args, **kwargs)
    operands = tensors_in((args, kwargs))
    first = next((t for t in operands if isinstance(t, LocalTensor)), None)
    if first is None:
        return func(*args, **kwargs)
    if func in _BACKWARD and _compat.in_backward():
        for root in tensors_in(args[0]):
            if isinstance(root, LocalTensor):
                _sum_weights_of(root, root._context, is_nested=True)
    if draws_random(func, args, kwargs):
        with own_seed(first):
            result = func(*args, **kwargs)
    else:
        result = func(*args, **kwargs)

    name = op_name(func)
    if name.startswith(("all_reduce", "all_gather")):
        trail.is_local = False
        if func is dist.all_reduce:
            del first._context
            first.__class__ = Tensor  # type: ignore[assignment]
    elif isinstance(target := written_argument(name, args, kwargs), LocalTensor):
        note_local_write(target)
    elif func not in _LIKE or result.shape == first.shape:
        make_local(tensors_in(result), operands, first._context)
    return result


def own_seed(like: LocalTensor) -> AbstractContextManager[None]:
    """A block in which this rank draws random numbers of its own."""
    return seeded(like.device, draw_seed(like._context.ranks.rank))


def draws_random(func: Any, args: Any, kwargs: Any) -> bool:
    """Whether the call draws random numbers. Dropout that is switched off does not."""
    if func is F.scaled_dot_product_attention:
        return bool(args[4] if len(args) > 4 else kwargs.get("dropout_p"))
    return func in _RANDOM and bool(kwargs.get("training", True) and kwargs.get("p", 1))


def _sum_weights_of(tensor: Tensor, context: Context, is_nested: bool = False) -> None:
    edge = GraphEdge(tensor.grad_fn, tensor.output_nr)
    if edge.node is not None and _kind_inside(edge, context.ranks, is_nested) is not GradKind.LOCAL:
        sum_weights(edge.node, context, is_nested).check_on_device(context.ranks, tensor.device)


def _kind_inside(edge: GraphEdge, ranks: Ranks, is_nested: bool) -> GradKind:
    """Classifies a tensor inside a styled module, where plain leaves are replicated."""
    if (leaf := leaf_of(edge)) is not None:
        is_replicated = type(leaf) is Tensor and not is_nested
        return GradKind.REPLICATED if is_replicated else parameters_are_replicated(edge, ranks)
    kind = done_kind(edge) or known_kind(edge, ranks)
    hides_weights = functions.function_of(edge.node) is CheckpointFunction
    return GradKind.REPLICATED if kind is GradKind.UNKNOWN and hides_weights else kind


def _saved(tensor: Tensor) -> Tensor:
    return as_plain(tensor).detach().requires_grad_(tensor.requires_grad)
