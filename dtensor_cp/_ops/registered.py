"""Ops for which the user has given torch's ``register_sharding`` a rule.

A rule that shards the results as the inputs says that the op treats each row alone, and so it holds
for tokens in any order.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from dtensor_cp import _compat
from dtensor_cp._compat import experimental_dtensor as stock
from dtensor_cp._core.trees import map_tensors, tensors_in
from dtensor_cp._ops.local_call import LocalCall
from dtensor_cp._tensor.rule_table import OpCall, Route, rule
from dtensor_cp._tensor.sharded import OTHER_OPS, Sharded


@rule([OTHER_OPS])
def registered(call: OpCall) -> Route:
    if call.target is not None or not stock.may_have_registered_sharding(call.func, call.name):
        return None
    metas = {id(t): torch.empty(t.shape, dtype=t.dtype, device="meta") for t in call.tensors}
    args, kwargs = map_tensors(lambda t: metas[id(t)], (call.args, call.kwargs))
    try:
        with _compat.without_modes(), stock.OperatorLog() as log:
            results = tensors_in(call.func(*args, **kwargs))
    except RuntimeError:  # it has no fake kernel, or the call is invalid
        return None
    if len(log.calls) != 1 or (shardings := stock.registered_sharding(log.calls[0][0])) is None:
        return None
    real = {id(metas[id(t)]): t for t in call.tensors}
    if not all(id(t) in real for t in tensors_in(log.calls[0])):
        return None
    _, args, kwargs = map_tensors(lambda t: real[id(t)], log.calls[0])
    operands, mesh = tensors_in((args, kwargs)), call.sharded[0].device_mesh
    args, kwargs = map_tensors(lambda t: _compat.dtensor_spec(mesh, _placed(t), t), (args, kwargs))
    length = call.sharded[0]._split.layout.length
    for choice in shardings(*args, **kwargs):
        outs, ins = ([p for p in side if p is not None] for side in choice)
        if _fit(operands, ins, length, Replicate()) and _fit(results, outs, length, Partial()):
            return partial(_run, call, list(zip(operands, ins, strict=True)), outs)
    return None


def _placed(tensor: Tensor) -> Placement:
    return Shard(tensor._split.dim) if isinstance(tensor, Sharded) else Replicate()


def _fit(tensors: Sequence[Tensor], placements: list[Any], length: int, other: Placement) -> bool:
    """Whether each is split along the tokens or placed as ``other``, with no token moving."""

    def fits(tensor: Tensor, placement: Any) -> bool:
        if type(placement) is not Shard:
            return placement == other and not isinstance(tensor, Sharded)
        is_own = not isinstance(tensor, Sharded) or placement.dim % tensor.ndim == tensor._split.dim
        return is_own and tensor.size(placement.dim) == length

    return len(tensors) == len(placements) and all(map(fits, tensors, placements))


def _run(call: OpCall, inputs: list[tuple[Tensor, Any]], outputs: list[Any]) -> Any:
    anchor, remaining = call.sharded[0], iter(outputs)
    dims = {id(t): placement.dim % t.ndim for t, placement in inputs if placement.is_shard()}
    local = LocalCall(call.name, anchor._context, anchor._split.layout, dims)

    def placed(result: Tensor) -> Tensor:
        if (placement := next(remaining)).is_partial():
            return local.summed(result)
        return local.joined(result, placement.dim % result.ndim, call.sharded)

    return map_tensors(placed, local.run(call.func, call.args, call.kwargs))
