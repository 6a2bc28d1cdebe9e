"""Runs an op that has no rule: gathers the sequence, computes, and shards the result again."""

from typing import Any

import torch
from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._core.trees import map_tensors, tensors_in
from dtensor_cp._tensor.grids import restart_tokens
from dtensor_cp._tensor.rule_table import OpCall
from dtensor_cp._tensor.sharded import Sharded, replicate
from dtensor_cp._tensor.views import copied_view, resplit

_FEW_TOKENS = 16


def run_gathered(call: OpCall) -> Any:
    anchor = call.sharded[0]
    # A layer may keep its last few inputs in a plain buffer, as a convolution does for decoding.
    is_kept = call.name == "copy_" and not isinstance(call.target, Sharded)
    if any(x._split.layout.length > (_FEW_TOKENS if is_kept else 1) for x in call.sharded):
        anchor._context.warn_of_gather(call.name)
    operands = {id(x): x for x in call.sharded}
    gathered = {key: _gathered(x) for key, x in operands.items()}
    versions = {key: _compat.version(whole) for key, whole in gathered.items()}
    # These two update running statistics without counting the change.
    is_stealthy = "batch_norm" in call.name or "instance_norm" in call.name
    before = {key: w.detach().clone() for key, w in gathered.items() if is_stealthy and w.ndim == 1}
    args, kwargs = map_tensors(lambda t: gathered.get(id(t), t), (call.args, call.kwargs))
    result = call.func(*args, **kwargs)

    written = map(id, tensors_in([call.target, _compat.declared_writes(call.func, call.args)]))
    changed = {key for key in gathered if _compat.version(gathered[key]) != versions[key]}
    changed.update(written)
    changed.update(
        key for key, old in before.items() if not gathered[key].allclose(old, 0, 0, True)
    )
    for key, x in operands.items():
        if key in changed:
            _write_back(call.name, x, gathered[key])
    if call.func is Tensor.__setitem__ and _fills_buffer(call.args[0], call.args[2]):
        restart_tokens(call.args[0], anchor._context)

    def placed(tensor: Tensor) -> Tensor:
        for key, whole in gathered.items():
            if tensor is whole:
                return operands[key]
            if tensor.layout == torch.strided and _compat.is_view_of(tensor, whole):
                return copied_view(_resharded(tensor, anchor), operands[key], call.name)
        if any(tensor is operand for operand in call.tensors):
            return tensor
        return _resharded(tensor, anchor)

    return map_tensors(placed, result)


def _fills_buffer(target: Tensor, value: Any) -> bool:
    """Whether ``[..., tokens, features]`` go into a plain tensor of that form, all of them."""
    if type(target) is not Tensor or not isinstance(value, Sharded) or target.ndim not in (2, 3):
        return False
    dim, layout = value._split
    is_long = dim == value.ndim - 2 and 1 < layout.length <= target.size(-2)
    return is_long and target.is_floating_point() and target.size(-1) == value.size(-1)


def _gathered(x: Sharded) -> Tensor:
    whole = replicate(x)
    # A dense tensor keeps its order in memory, which `as_strided` and `view` depend on.
    if whole.stride() != x.stride():
        like = torch.empty_strided(x.shape, x.stride(), device="meta")
        if torch.empty_like(like).stride() == x.stride():
            return whole.new_empty_strided(x.shape, x.stride()).copy_(whole)
    return whole


def _write_back(op: str, x: Sharded, whole: Tensor) -> None:
    if whole.shape != x.shape:
        raise NotImplementedError(
            f"{op} would change the shape of a sharded tensor in place. Use the op's out-of-place "
            "form, or give `out` its final shape."
        )
    x.copy_(whole)


def _resharded(result: Tensor, anchor: Sharded) -> Tensor:
    """``result``, sharded like ``anchor`` if it still has that dimension, and else replicated."""
    dim, layout = anchor._split
    fits = result.ndim == anchor.ndim and result.size(dim) == layout.length
    if fits and result.layout == torch.strided and result.device == anchor.device:
        return resplit(result, anchor._split, anchor._context)
    return result
