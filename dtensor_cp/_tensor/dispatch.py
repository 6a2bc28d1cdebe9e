"""Runs an op on sharded tensors: asks its rule for a route, and follows it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from dtensor_cp import _compat
from dtensor_cp._core.calls import map_arguments
from dtensor_cp._core.collectives import Split, all_reduce, gather_integers
from dtensor_cp._core.seeds import draw_seed, seeded
from dtensor_cp._core.trees import map_tensors, tensors_in
from dtensor_cp._tensor.context import MixesTokens
from dtensor_cp._tensor.deferred import DeferredShards
from dtensor_cp._tensor.gathering import run_gathered
from dtensor_cp._tensor.grids import UNSETTLED, settled
from dtensor_cp._tensor.local import LocalTensor, as_plain
from dtensor_cp._tensor.meta import in_memory_order
from dtensor_cp._tensor.op_cache import remember, run_cached
from dtensor_cp._tensor.placing import mixed_meshes
from dtensor_cp._tensor.rule_table import RULES, AlongTokens, LocalLength, LocalOp, OpCall, Route
from dtensor_cp._tensor.sharded import (
    HANDLERS,
    OTHER_OPS,
    Sharded,
    adopt,
    replicate,
    shard_as,
    wrap,
)
from dtensor_cp._tensor.views import check_writable, note_view, note_write

_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}


def call_op(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Runs ``func`` by its cached route, else by its rule, else on the gathered sequence."""
    if (cached := run_cached(func, args, kwargs)) is not None:
        return cached
    if func not in RULES and getattr(func, "__name__", "") in ("__get__", "__set__", "__delete__"):
        with _compat.without_subclass_overrides():
            return func(*args, **kwargs)
    call = make_call(func, args, kwargs)
    route = find_route(call) or RULES[OTHER_OPS](call)
    if call.sharded[0]._context.is_token_wise and getattr(route, "split", None) is None:
        raise MixesTokens
    if isinstance(route, LocalOp):
        result = run_local(call.name, route)
        remember(func, args, kwargs, route, result)
        return result
    return run_gathered(call) if route is None else route()


HANDLERS[OTHER_OPS] = call_op


def make_call(func: Any, args: Any, kwargs: dict[str, Any]) -> OpCall:
    """An op's call as rules see it. Stock DTensors and local tensors are converted first."""
    tensors = tensors_in((args, kwargs))
    sharded = [tensor for tensor in tensors if isinstance(tensor, Sharded)]
    if not sharded:
        raise NotImplementedError(
            f"{func} holds a sharded tensor where it cannot be found. Pass its `.full_tensor()`."
        )
    context = sharded[0]._context
    for tensor in tensors:
        if isinstance(tensor, Sharded):
            if tensor._context.mesh is not context.mesh and tensor._context.mesh != context.mesh:
                raise mixed_meshes(context.mesh, tensor._context.mesh)
        elif isinstance(tensor, LocalTensor):
            return make_call(func, *map_tensors(as_plain, (args, kwargs)))
        elif isinstance(tensor, UNSETTLED):
            return make_call(func, *map_tensors(settled, (args, kwargs)))
        elif isinstance(tensor, (DTensor, DeferredShards)):
            return make_call(func, *map_tensors(lambda t: adopt(t, context), (args, kwargs)))
    return OpCall(func, args, kwargs, tensors, sharded)


def find_route(call: OpCall) -> Route:
    """What the op's rule answers. None if it has none."""
    rule = RULES.get(call.func)
    if rule is None:
        return None
    kwargs = {_NUMPY_KEYWORDS.get(name, name): value for name, value in call.kwargs.items()}
    if kwargs.get("requires_grad"):
        # The leaf must be the wrapper, not its shard.
        options = {**call.kwargs, "requires_grad": False}
        return lambda: call.func(*call.args, **options).requires_grad_()
    writes_out = kwargs.pop("out", None) is not None
    try:
        route = rule(call, *call.args, **kwargs)
    except TypeError as error:
        if error.__traceback__ is not None and error.__traceback__.tb_next is not None:
            raise
        return None  # an overload that the rule does not know
    if writes_out and not (isinstance(route, LocalOp) and route.target is not None):
        return None
    return route


def substitute(route: LocalOp, operand: Callable[[Any], Any], length: Any) -> tuple[list[Any], Any]:
    """The route's arguments, with ``operand(x)`` for each `AlongTokens` or tensor."""

    def resolved(value: Any) -> Any:
        if isinstance(value, (AlongTokens, Tensor)):
            return operand(value)
        return length if value is LocalLength else value

    return map_arguments(resolved, route.args, route.kwargs)


def local_operand(
    operand: AlongTokens | Tensor, anchor: Sharded, op: str | None, may_defer: bool = False
) -> Tensor:
    """What a `LocalOp` is given for an operand: this rank's tokens, or the replicated tensor.

    A gather is reported as that of ``op``, unless this is None.
    """
    context = anchor._context
    if isinstance(operand, AlongTokens):
        split = Split(operand.dim, anchor._split.layout)
        return shard_as(operand.tensor, split, context, may_defer)
    if op is not None and isinstance(operand, Sharded) and operand._split.layout.length > 1:
        context.warn_of_gather(op)
    return context.all_reduce_grad(replicate(operand))


def run_local(op: str, route: LocalOp) -> Any:
    """Runs a `LocalOp` on this rank's shards, and wraps or sums its results."""
    anchor, split, context = route.anchor, route.split, route.anchor._context
    if route.target is not None:
        check_writable(route.target)
    length = split and split.layout.sizes[context.ranks.rank]
    blamed = None if route.pairs_tokens else op
    args, kwargs = substitute(route, lambda x: local_operand(x, anchor, blamed, True), length)
    if route.checks_values and anchor._shard.is_cpu and not _compat.in_backward():
        result = _failing_together(op, route, args, kwargs)
    else:
        result = _compute(route, args, kwargs)

    if route.target is not None:
        note_write(route.target)
        return route.target
    if split is None:
        return all_reduce(result, context.ranks)
    if args and result is args[0] and getattr(route.args[0], "tensor", None) is anchor:
        if not route.random:
            return anchor  # the op had nothing to do, as `x.to(x.dtype)`
        result = result.clone()  # dropout returns an empty shard as it is
    if not route.meta_views:
        result = map_tensors(lambda shard: in_memory_order(shard, route.strides), result)
    return wrap_results(result, route)


def _compute(route: LocalOp, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if not route.random:
        return route.func(*args, **kwargs)
    with seeded(route.anchor._shard.device, draw_seed(route.anchor._context.ranks.rank)):
        return route.func(*args, **kwargs)


def _failing_together(op: str, route: LocalOp, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Computes, and raises on every rank if one holds a bad value. On a GPU that ends the job."""
    ranks, device = route.anchor._context.ranks, route.anchor._shard.device
    try:
        result = _compute(route, args, kwargs)
    except (IndexError, RuntimeError) as error:
        gather_integers([1 + isinstance(error, IndexError)], ranks, device)
        raise
    for rank, (failure,) in enumerate(gather_integers([0], ranks, device)):
        if failure:
            raise (IndexError if failure == 2 else RuntimeError)(
                f"{op} failed on the tokens of rank {rank}, whose error says why. "
                "The usual cause is an index or a label out of range."
            )
    return result


def wrap_results(result: Any, route: LocalOp) -> Any:
    """The sharded tensors that a `LocalOp`'s results are the shards of."""
    split, anchor, meta_views = route.split, route.anchor, iter(route.meta_views)
    assert split is not None

    def wrapped(shard: Tensor) -> Sharded:
        meta = next(meta_views, None)
        x = wrap(shard, split, anchor._context, route.strides if meta is None else meta.stride())
        if meta is not None:
            note_view(x, anchor, detached=not _compat.is_view(meta))
        return x

    return map_tensors(wrapped, result)
