"""Layers, and other ops that work along some dimensions and leave the rest alone."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._core.calls import functional, ops
from dtensor_cp._core.states import acc_dtype
from dtensor_cp._ops.tokens import take_tokens
from dtensor_cp._tensor.rule_table import (
    LocalOp,
    OpCall,
    Route,
    axes,
    axis,
    broadcast,
    rule,
    spanning,
)
from dtensor_cp._tensor.sharded import Sharded, replicate


def _along(call: OpCall, x: Tensor, dims: Any) -> LocalOp | None:
    """A `LocalOp`, or None if the op works along the tokens."""
    mixed = axes(dims, x.ndim)
    if mixed is None or not isinstance(x, Sharded) or x._split.dim in mixed:
        return None
    return call.local(x, target=call.target if call.target is x else None)


@rule(ops("sort argsort"))
def sort(
    call: OpCall, input: Tensor, dim: int = -1, descending: bool = False, **kwargs: Any
) -> Route:
    return _along(call, input, dim)


@rule(ops("topk"))
def topk(call: OpCall, input: Tensor, k: int, dim: int = -1, *args: Any, **kwargs: Any) -> Route:
    return _along(call, input, dim)


@rule(ops("tril triu tril_ triu_"))
def triangle(call: OpCall, input: Tensor, diagonal: int = 0) -> Route:
    return _along(call, input, (-2, -1))


@rule(ops("repeat_interleave"))
def repeat_interleave(
    call: OpCall, input: Tensor, repeats: Any, dim: Any = None, **kwargs: Any
) -> Route:
    if not isinstance(input, Sharded) or repeats is input:
        return None
    if axis(dim, input.ndim) != input._split.dim:
        return _along(call, input, dim)

    def repeated() -> Tensor:
        counts = replicate(repeats) if isinstance(repeats, Tensor) else repeats
        positions = torch.arange(input.size(dim), device=input.device)
        return take_tokens(input, positions.repeat_interleave(counts, 0, **kwargs))

    return repeated


@rule(ops("index_fill index_fill_"))
def index_fill(call: OpCall, input: Tensor, dim: int, index: Tensor, value: Any) -> Route:
    route = _along(call, input, dim) if index is not input else None
    if route is not None:
        route.checks_values = True
    return route


@rule(ops("prelu"))
def prelu(call: OpCall, input: Tensor, weight: Tensor) -> Route:
    if weight is input or not isinstance(input, Sharded):
        return None
    return call.local(input) if weight.numel() == 1 else _along(call, input, 1)


@rule(functional("glu"))
def glu(call: OpCall, input: Tensor, dim: int = -1) -> Route:
    return _along(call, input, dim)


@rule(functional("normalize"))
def normalize(
    call: OpCall, input: Tensor, p: float = 2.0, dim: Any = 1, eps: float = 1e-12
) -> Route:
    return _along(call, input, dim) or (lambda: _compat.body_of(call.func)(input, p, dim, eps))


@rule(functional("cosine_similarity"))
def cosine_similarity(
    call: OpCall, x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8
) -> Route:
    shape = broadcast([x1, x2])
    if shape is None or (found := spanning(call.sharded, shape)) is None:
        return None
    (anchor, own, cut), reduced = found, axis(dim, len(shape))
    if reduced is None or reduced == own:
        return None
    return call.local(anchor, own - (reduced < own), cut)


@rule(
    ops("softmax log_softmax"),
    ops("softmax log_softmax", torch.special),
    functional("softmax log_softmax"),
)
def softmax(
    call: OpCall, input: Tensor, dim: Any = None, dtype: Any = None, _stacklevel: int = 3
) -> Route:
    if axis(dim, input.ndim) is None or not input.numel():
        return None

    def over_tokens() -> Tensor:
        result = dtype or input.dtype
        values = input.to(result).to(acc_dtype(result))
        shifted = values - values.detach().amax(dim, keepdim=True)
        weights = shifted.exp()
        total = weights.sum(dim, keepdim=True)
        return (shifted - total.log() if "log" in call.name else weights / total).to(result)

    return _along(call, input, dim) or (over_tokens if input.is_floating_point() else None)


@rule(functional("softmin"))
def softmin(
    call: OpCall, input: Tensor, dim: Any = None, dtype: Any = None, **kwargs: Any
) -> Route:
    return None if dim is None else lambda: (-input).softmax(dim, dtype=dtype)


@rule(functional("group_norm"))
def group_norm(
    call: OpCall,
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Route:
    # torch refuses a batch of one with one value in each group, which a shard may be.
    if input.ndim < 2 or math.prod(input.shape[1:]) <= num_groups:
        return None
    if not isinstance(input, Sharded) or input._split.dim < 2:
        return _along(call, input, list(range(1, input.ndim)))
    channels, affine = input.size(1), [part for part in (weight, bias) if part is not None]
    if (
        not input.is_floating_point()
        or not input.numel()
        or num_groups < 1
        or channels % num_groups
    ):
        return None
    if any(part.shape != (channels,) for part in affine):
        return None

    def over_tokens() -> Tensor:
        groups = input.to(acc_dtype(input.dtype)).unflatten(1, (num_groups, -1))
        dims, each_channel = tuple(range(2, groups.ndim)), (channels, *[1] * (input.ndim - 2))
        centred = groups - groups.mean(dims, keepdim=True)
        scale = (centred.square().mean(dims, keepdim=True) + eps).rsqrt()
        scale = scale.repeat_interleave(channels // num_groups, 1).flatten(1, 2)
        result = centred.flatten(1, 2) * (
            scale if weight is None else scale * weight.view(each_channel)
        )
        result = result if bias is None else result + bias.view(each_channel)
        is_widened = input.is_cuda and torch.is_autocast_enabled("cuda")
        return result if is_widened else result.to(input.dtype)

    return over_tokens


@rule(functional("batch_norm"))
def batch_norm(
    call: OpCall,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Route:
    if len(call.sharded) > 1 or not isinstance(input, Sharded) or input.ndim < 2:
        return None
    channels = input.size(1)
    if input._split.dim == 1 or not input.is_floating_point() or input.numel() <= channels:
        return None
    if any(t is not input and t.shape != (channels,) for t in call.tensors):
        return None
    if (running_mean is None) != (running_var is None) or eps <= 0:
        return None
    if not training and running_mean is None:
        return None

    def over_tokens() -> Tensor:
        x, each_channel = input.to(acc_dtype(input.dtype)), (channels, *[1] * (input.ndim - 2))
        dims, count = (0, *range(2, x.ndim)), x.numel() // channels
        mean: Any = x.mean(dims) if training else running_mean
        centred = x - mean.view(each_channel)
        variance: Any = centred.square().mean(dims) if training else running_var
        if training and running_mean is not None and running_var is not None:
            with torch.no_grad():
                running_mean.lerp_(mean.to(running_mean.dtype), momentum)
                running_var.lerp_((variance * count / (count - 1)).to(running_var.dtype), momentum)
        scale = (variance.to(x.dtype) + eps).rsqrt()
        result = centred * (scale if weight is None else scale * weight).view(each_channel)
        return (result if bias is None else result + bias.view(each_channel)).to(input.dtype)

    return over_tokens


@rule(functional("layer_norm rms_norm"), ops("layer_norm rms_norm", torch))
def norm_of_last(
    call: OpCall, input: Tensor, normalized_shape: Sequence[int], *args: Any, **kwargs: Any
) -> Route:
    return _along(call, input, list(range(-len(normalized_shape), 0)))


@rule(functional("embedding"))
def embedding(
    call: OpCall,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Route:
    # These three options depend on which ids the whole sequence holds.
    if max_norm is not None or scale_grad_by_freq or sparse or not isinstance(input, Sharded):
        return None
    cache = input._context.cache
    cache.vocabulary = max([cache.vocabulary, *weight.shape[:1]])
    return call.local(input, checks_values=True)


@rule(functional("one_hot"))
def one_hot(call: OpCall, input: Sharded, num_classes: int = -1) -> Route:
    if num_classes > 0:
        return call.local(input, checks_values=True)
    if num_classes != -1 or not input.numel() or input.dtype != torch.int64:
        return None
    return lambda: call.func(input, int(input.max()) + 1)
