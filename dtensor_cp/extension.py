"""Teach the library a function of your own: `token_wise`, `head_wise` and `state_wise`."""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from types import MethodType
from typing import Any, Literal, TypeVar

import torch
from torch import nn

from dtensor_cp._compat.dynamo import sees_shards
from dtensor_cp._core.trees import tensors_in
from dtensor_cp._ops.probing import on_runs
from dtensor_cp._ops.user_functions import InDims, OutDims, on_heads, on_tokens, run_split
from dtensor_cp._tensor.sharded import Sharded

__all__ = ["head_wise", "state_wise", "token_wise"]

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Reduce = Literal["sum"] | None


def token_wise(
    fn: _Function,
    *,
    reduce: _Reduce | Sequence[_Reduce] = None,
    in_dims: InDims = (),
    out_dims: OutDims = None,
) -> _Function:
    """Makes ``fn``, which treats each token alone, run on each rank's own tokens as plain tensors.

    Nothing is gathered. Weights get their single-device gradients, and random numbers differ
    between ranks. When no argument is sharded, ``fn`` runs as it is.

    Args:
        fn: A function, or a module. A module is changed in place, and returned.
        reduce: ``"sum"`` adds a result up over the ranks, as for a summed loss. For several
            results, give one entry for each.
        in_dims: For plain arguments, the dimension that runs along the tokens, or None for one
            that every rank needs whole. A tuple goes by position, and a dict by position or name.
            By default a tensor is cut where it has the sequence's length, unless it is a
            parameter. If its shape leaves doubt, the call gathers, with a `GatherWarning`.
        out_dims: The token dimension of the results, or one for each. By default it is that of the
            first sharded argument.

    Example::

        x = distribute_tensor(torch.randn(2, 100, 64), mesh, [ZigZagShard(1)])
        labels, weight = torch.randint(10, (2, 100)), torch.nn.Parameter(torch.randn(10, 64))

        def summed_loss(x, weight, labels):
            return torch.nn.functional.cross_entropy((x @ weight.T).mT, labels, reduction="sum")

        loss = token_wise(summed_loss, reduce="sum")(x, weight, labels) / labels.numel()
    """
    if not set(reduce if isinstance(reduce, list | tuple) else [reduce]) <= {"sum", None}:
        raise ValueError(
            f'reduce must be "sum" or None, not {reduce!r}. For a mean, sum the terms and divide '
            "by their number."
        )
    return _extended(fn, "token_wise", in_dims, partial(on_tokens, reduce, out_dims))


def head_wise(
    fn: _Function,
    *,
    head_dim: int,
    heads: int | None = None,
    in_dims: InDims = (),
    out_dims: OutDims = None,
) -> _Function:
    """Makes ``fn``, which treats each head alone, run on the whole sequence for a rank's heads.

    An all-to-all trades tokens for heads, and another trades the results back. That suits scans,
    recurrences and convolutions with any kernel. The rest is as for `token_wise`.

    Args:
        fn: A function, or a module. A module is changed in place, and returned.
        head_dim: The dimension of the heads or channels in the sharded arguments. Their numbers
            may differ, as in grouped-query attention. All ranks get an argument that has one head.
        heads: The number of parts that ``fn`` treats alone, if each is several channels wide.
        in_dims: The head dimension of an argument, or None for one that all heads share. A tuple
            goes by position, and a dict by position or name. It may name a module's parameters
            and buffers. By default a plain tensor is cut where it has the number of heads. If its
            shape leaves doubt, the call gathers, with a `GatherWarning`.
        out_dims: The head dimension of the results, or one for each. A result without the
            sequence, such as a final state, needs one, and comes back whole on every rank.

    Example::

        x = distribute_tensor(torch.randn(2, 100, 8, 16), mesh, [ZigZagShard(1)])
        running_sum = head_wise(lambda x: x.cumsum(1), head_dim=2)(x)
    """
    return _extended(fn, "head_wise", in_dims, partial(on_heads, head_dim, heads, out_dims))


def state_wise(
    fn: _Function,
    *,
    transition: Literal["diagonal", "matrix"] = "diagonal",
    state: str = "initial_state",
    in_dims: InDims = (),
) -> _Function:
    """Makes ``fn``, a linear recurrence, run on each rank's own tokens and pass on its state.

    Only states travel, so it suits slow links and more ranks than heads. In return ``fn`` runs
    three times or more, to find out what a run of tokens does to a state. If that is not linear as
    declared, the call raises. The rest is as for `token_wise`.

    Args:
        fn: A function or a module that returns its output and its final state. The output has its
            tokens where the first sharded argument has them. The state comes back replicated.
        transition: ``"diagonal"`` if tokens scale each entry of the state alone, as a gate does.
            ``"matrix"`` if they multiply a state of ``[..., keys, values]`` from the left, as in
            the delta rule.
        state: The keyword by which ``fn`` takes its initial state. None must stand for zeros.
        in_dims: As for `token_wise`.

    Example::

        def running_sum(x, initial_state=None):
            sums = x.cumsum(1) if initial_state is None else x.cumsum(1) + initial_state[:, None]
            return sums, sums[:, -1]

        x = distribute_tensor(torch.randn(2, 100, 16), mesh, [ZigZagShard(1)])
        sums, total = state_wise(running_sum)(x)
    """
    if transition not in ("diagonal", "matrix"):
        raise ValueError(f'transition must be "diagonal" or "matrix", not {transition!r}.')
    return _extended(fn, "state_wise", in_dims, partial(on_runs, transition == "matrix", state))


def _extended(fn: Any, kind: str, in_dims: InDims, run: Callable[..., Any]) -> Any:
    if isinstance(fn, nn.Module):
        forward = fn.forward
        if getattr(forward, "__self__", None) is not fn:
            forward = MethodType(lambda _, *args, own=forward, **kwargs: own(*args, **kwargs), fn)
        fn.forward = _extended(forward, kind, in_dims, run)
        return fn
    # A module is passed on as an argument, so that its weights are seen and a copy has its own.
    module = getattr(fn, "__self__", None)
    is_method = isinstance(module, nn.Module)
    function, owner = (fn.__func__, type(module)) if is_method else (fn, module or fn)
    name = f"{kind}({getattr(owner, '__name__', type(owner).__name__)})"

    @wraps(function)
    def extended(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            is_ours = sees_shards(*args, *kwargs.values())
        else:
            is_ours = any(isinstance(t, Sharded) for t in tensors_in((args, kwargs)))
        if not is_ours:
            return function(*args, **kwargs)
        return run_split(run, name, function, args, kwargs, in_dims, is_method)

    return MethodType(extended, module) if is_method else extended
