"""Keeps gradients and views right around a custom ``autograd.Function`` on our tensors."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import Partial
from torch.utils.checkpoint import CheckpointFunction

from dtensor_cp import _compat
from dtensor_cp._compat import functions, patches
from dtensor_cp._compat.experimental_dtensor import local_map_inputs
from dtensor_cp._core.collectives import Ranks, all_reduce
from dtensor_cp._core.trees import tensors_in
from dtensor_cp._gradients import local_outputs
from dtensor_cp._gradients.local_work import GradKind, mark, trail
from dtensor_cp._ops.factories import from_local
from dtensor_cp._tensor.context import Context
from dtensor_cp._tensor.grids import UNSETTLED, pass_on, settled
from dtensor_cp._tensor.local import (
    LocalTensor,
    as_plain,
    context_around,
    enter,
    make_local,
    note_local_write,
)
from dtensor_cp._tensor.sharded import Sharded, adopt
from dtensor_cp._tensor.views import note_dirty
from dtensor_cp.placements import _is_split, _OrderedShard

_ROUTES: dict[str, Callable[..., Any]] = {}


def route_functions(package: str, route: Callable[..., Any]) -> None:
    """Lets ``route(function, args, kwargs)`` run a package's custom functions on sharded arguments.

    It answers ``NotImplemented`` to leave a call as it is.
    """
    _ROUTES[package] = route


@patches.on_first_use
def watch_custom_functions() -> None:
    functions.intercept_apply((Sharded, LocalTensor, *UNSETTLED), _around)


@_compat.skipped_by_dynamo
def _around(function: type, apply: "partial[Any]", args: Sequence[Any]) -> Any:
    if function is functions.STOCK_FROM_LOCAL:
        return _stock_from_local(apply, *args)
    if function.__module__.startswith("dtensor_cp._"):
        return apply(*args)
    if (routed := _routed(function, args, apply.keywords)) is not NotImplemented:
        return routed
    if any(isinstance(arg, UNSETTLED) for arg in args):
        return _on_settled(function, apply, args)
    operands = [arg for arg in args if isinstance(arg, Tensor)]
    before, trail.is_local = trail.is_local, any(isinstance(t, LocalTensor) for t in operands)
    try:
        result = apply(*args)
        ends_local = trail.is_local
    finally:
        trail.is_local = before
    results = [t for t in (result if type(result) is tuple else [result]) if isinstance(t, Tensor)]
    _note_results(function, results, operands, ends_local)
    if function is not CheckpointFunction:
        _sum_local_gradients(function, results, args)
    return result


@_compat.never_compiled
def _routed(function: type, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    route = _ROUTES.get(function.__module__.partition(".")[0])
    if route is None or not any(isinstance(arg, Sharded) for arg in (*args, *kwargs.values())):
        return NotImplemented
    return route(function, args, kwargs)


@_compat.never_compiled
def _on_settled(function: type, apply: "partial[Any]", args: Sequence[Any]) -> Any:
    """Tokens cannot begin inside a custom function, whose backward expects what it was given."""
    if function.__module__ == CheckpointFunction.__module__ and function is not CheckpointFunction:
        return apply(*args)  # in torch 2.11 it keeps a checkpoint's inputs for the recomputation
    given = [settled(arg) for arg in args]
    is_ours = any(isinstance(arg, (Sharded, LocalTensor)) for arg in given)
    result = _around(function, apply, given) if is_ours else apply(*given)
    pass_on(tensors_in(result), tensors_in(args))
    return result


def _context_of(operands: Sequence[Any]) -> Context | None:
    """The context of the styled module that the operands lie in, if any."""
    contexts = [t._context for t in operands if isinstance(t, (Sharded, LocalTensor))]
    return next((context for context in contexts if context.call is not None), None)


@_compat.never_compiled
def _sum_local_gradients(function: type, results: list[Tensor], args: Sequence[Any]) -> None:
    """All-reduces the weights' gradients of a function that calls `to_local` itself."""
    weights = [
        i
        for i, arg in enumerate(args)
        if isinstance(arg, Tensor) and not isinstance(arg, (Sharded, LocalTensor))
    ]
    if not weights or _context_of(args) is None:
        return
    if any(isinstance(t, LocalTensor) for t in results):  # `from_local` will find its weights
        return
    with _compat.without_subclass_overrides():
        nodes: list[Any] = [
            t.grad_fn for t in results if functions.function_of(t.grad_fn) is function
        ]

    def summed(grads: Any) -> tuple[Any, ...]:
        result = list(grads) if isinstance(grads, tuple) else [grads]
        for i in weights:
            if isinstance(grad := result[i], LocalTensor):
                result[i] = all_reduce(as_plain(grad), grad._context.ranks)
        return tuple(result)

    if nodes:
        functions.after_backward(nodes[0], summed)


@_compat.never_compiled
def _note_results(
    function: type, results: list[Tensor], operands: list[Tensor], ends_local: bool
) -> None:
    """Marks each result as sharded, local or replicated, and follows changes in place."""
    inside = _context_of(operands)
    # A kernel's results are often new plain tensors. Those of a checkpoint have the right class.
    if inside is not None and ends_local and function is not CheckpointFunction:
        whole = [t for t in operands if not isinstance(t, (Sharded, LocalTensor))]
        new = [t for t in results if type(t) is Tensor and not _is_view_of_any(t, whole)]
        make_local(new, operands, inside)
    takes_sharded = any(isinstance(t, Sharded) for t in operands)
    for result in results:
        is_dirty = any(result is operand for operand in operands)
        if isinstance(result, Sharded):
            mark(result, GradKind.LOCAL)
            if is_dirty:
                note_dirty(result)
        elif isinstance(result, LocalTensor):
            mark(result, GradKind.COMPUTED_LOCALLY)
            if is_dirty:
                note_local_write(result)
        elif takes_sharded and (inside is not None or not ends_local):
            mark(result, GradKind.REPLICATED)


def _is_view_of_any(tensor: Tensor, others: list[Tensor]) -> bool:
    return _compat.is_view(tensor) and any(_compat.is_view_of(tensor, t) for t in others)


@_compat.never_compiled
def _stock_from_local(
    apply: Callable[..., Any], local: Tensor, mesh: Any, placements: Any, *rest: Any
) -> Any:
    """Runs torch's ``DTensor.from_local``, and treats it as ours if it spans our ranks."""
    inputs = [(x, given) for x, given in local_map_inputs() if isinstance(x, Sharded)]
    if inputs and mesh.ndim == 1 and _is_split(placements[0]):
        return _local_map_result(local, mesh, placements[0], inputs)
    context = context_around(local)
    if context is None and not local_outputs.are_in_use():
        return apply(local, mesh, placements, *rest)
    for dim, placement in enumerate(placements):
        if placement.is_replicate() or not _compat.has_values(local):
            continue
        group = mesh.get_group(dim)
        is_inside = context is not None and context.ranks.group is group
        # torch gives each term of a mean the whole gradient, as if it were a rank's own loss.
        is_mean = placement == Partial("avg")
        if is_inside or (local_outputs.are_in_use(group) and not is_mean):
            ranks = Ranks(group, mesh.get_local_rank(dim), mesh.size(dim))
            shard, weights = enter(local, ranks)
            weights.check_on_device(ranks, shard.device)
            if is_mean and shard.grad_fn is not None:
                shard.register_hook(partial(torch.div, other=ranks.size))
            made = apply(shard, mesh, placements, *rest)
            # As one of ours, it keeps the style's settings, and a gather of it is noticed.
            return adopt(made) if is_inside and mesh.ndim == 1 and placement.is_shard() else made
    return apply(as_plain(local), mesh, placements, *rest)


def _local_map_result(local: Tensor, mesh: Any, placement: Any, inputs: list[Any]) -> Tensor:
    """Wraps a result of ``local_map``. torch would refuse our placements and uneven shards."""
    for _, given in inputs:
        if isinstance(given, _OrderedShard) and placement.is_shard(given.dim):
            raise ValueError(
                f"local_map got tokens placed as {type(given).__name__}, so its result is not "
                f"{placement!r}. Use dtensor_cp.token_wise, or give that placement as "
                "in_placements too, with redistribute_inputs=True."
            )
    return from_local(local, mesh, [placement])
