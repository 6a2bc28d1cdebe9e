"""Ops in which each element of the result depends on the same element of the operands."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._compat import aten
from dtensor_cp._core.calls import OPERATORS, functional, ops
from dtensor_cp._core.collectives import Split
from dtensor_cp._core.layout import zigzag
from dtensor_cp._tensor.meta import CONTIGUOUS, dense_strides
from dtensor_cp._tensor.rule_table import (
    AlongTokens,
    LocalLength,
    LocalOp,
    OpCall,
    Route,
    broadcast,
    rule,
    spanning,
)
from dtensor_cp._tensor.sharded import Sharded
from dtensor_cp._tensor.views import resplit

_MATH = """
    abs absolute acos acosh add addcdiv addcmul angle arccos arccosh arcsin arcsinh arctan arctan2
    arctanh asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_not bitwise_or
    bitwise_right_shift bitwise_xor ceil celu clamp clamp_max clamp_min clip complex conj_physical
    copy copysign cos cosh deg2rad digamma div divide eq erf erfc erfinv exp exp2 expm1 fill fix
    float_power floor floor_divide fmax fmin fmod frac frexp gcd ge greater greater_equal gt
    hardshrink heaviside hypot i0 igamma igammac isclose isfinite isinf isnan isneginf isposinf
    isreal lcm ldexp le lerp less less_equal lgamma log log10 log1p log2 logaddexp logaddexp2
    logical_and logical_not logical_or logical_xor logit lt masked_fill maximum minimum mul multiply
    nan_to_num ne neg negative nextafter not_equal polar polygamma positive pow rad2deg reciprocal
    relu remainder resolve_conj resolve_neg round rsqrt rsub selu sgn sigmoid sign signbit sin sinc
    sinh sqrt square sub subtract tan tanh threshold true_divide trunc xlogy zero
"""
_OTHER_METHODS = """
    __abs__ __neg__ __pos__ __invert__ __eq__ __ne__ __lt__ __le__ __gt__ __ge__
    bfloat16 bool byte cdouble cfloat char cpu cuda double float half int long short
"""
_ACTIVATIONS = """
    celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu relu6
    selu silu softplus softshrink softsign tanhshrink threshold
"""
_SPECIAL = """
    digamma entr erf erfc erfcx erfinv exp2 expit expm1 gammaln i0 i0e i1 i1e log1p log_ndtr logit
    ndtr ndtri round sinc xlog1py xlogy
"""


def _with_in_place(names: str) -> str:
    return " ".join(f"{name} {name}_" for name in names.split())


@rule(
    ops(_with_in_place(_MATH)),
    ops(" ".join(f"__{name}__ __r{name}__ __i{name}__" for name in OPERATORS.split()), Tensor),
    ops(_OTHER_METHODS, Tensor),
    ops("clone empty_like full_like ones_like zeros_like"),
    functional(_with_in_place(_ACTIVATIONS)),
    ops(_SPECIAL, torch.special),
    # What autograd does to gradients.
    [aten.add.Tensor, aten.add_.Tensor, aten.mul.Tensor, aten.clone.default, aten.copy_.default],
    [aten.isnan.default, aten.zeros_like.default, aten.zero_.default, _compat.to_copy],
)
def pointwise(call: OpCall, *args: Any, **kwargs: Any) -> LocalOp | None:
    shape, target = broadcast(call.tensors), call.target
    if shape is None or not (target is None or isinstance(target, Sharded)):
        return None
    if target is not None and target.shape != shape:
        return None
    if target is not None and 0 in target._strides and "fill" not in call.name:
        _check_no_overlap(call.name, target)
    candidates = call.sharded if target is None else [target]
    if len({x._split.dim - x.ndim for x in candidates}) > 1:
        # Scores stay where they are when they meet a mask or a bias of the keys.
        candidates = sorted(candidates, key=lambda x: (-x.shape.numel(), x._split.dim - x.ndim))
    found = spanning(candidates, shape)
    if found is None:
        return None
    # A sharded operand that is not cut is no larger than one token's share of the result.
    pairs_tokens = any(found[2](x) is None and x._split.layout.length > 1 for x in call.sharded)
    strides = _result_strides(call, shape)
    return call.local(*found, target=target, strides=strides, pairs_tokens=pairs_tokens)


def _check_no_overlap(op: str, x: Sharded) -> None:
    """Raises torch's error for overlapping memory, which it skips on ranks without tokens."""
    expanded = any(n > 1 and not stride for n, stride in zip(x.shape, x._strides, strict=True))
    if expanded and x.numel() and op != "zero_":
        raise RuntimeError(
            f"{op} would write to an expanded tensor, whose elements share memory. Clone it first."
        )


def _result_strides(call: OpCall, shape: Sequence[int]) -> Sequence[int]:
    """As in torch, the first operand that has the result's shape sets its order in memory."""
    memory_format = call.kwargs.get("memory_format")
    if memory_format not in (None, torch.preserve_format):
        return torch.empty(shape, device="meta", memory_format=memory_format).stride()
    for tensor in call.tensors:
        if tensor.shape == shape:
            strides = tensor._strides if isinstance(tensor, Sharded) else CONTIGUOUS
            if list(strides) == sorted(strides, reverse=True):
                return CONTIGUOUS
            if 0 not in strides:
                return dense_strides(shape, strides, shape)
    return CONTIGUOUS


@rule(ops("where"))
def where(call: OpCall, *args: Any, **kwargs: Any) -> Route:
    # With one argument it is `nonzero`.
    return pointwise(call) if len(args) + len(kwargs) == 3 else None


@rule(ops("tril tril_ triu triu_"))
def triangle(call: OpCall, input: Sharded, diagonal: int = 0) -> Route:
    """The causal mask of attention that is written by hand."""
    if input.ndim < 2 or type(diagonal) is not int or len(call.tensors) > 1:
        return None
    (dim, layout), in_place = input._split, call.target is input
    if dim < input.ndim - 2:
        return call.local(input, target=input if in_place else None)

    def masked() -> Tensor:
        indices = [torch.arange(size, device=input.device) for size in input.shape[-2:]]
        own = dim - input.ndim
        indices[own] = resplit(indices[own], Split(0, layout), input._context)
        rows, columns = indices[0][:, None] + diagonal, indices[1]
        hidden = columns > rows if "tril" in call.name else columns < rows
        return (input if in_place else input.clone().contiguous()).masked_fill_(hidden, 0)

    return masked


@rule(
    ops("bernoulli bernoulli_ poisson rand_like randint_like randn_like"),
    ops("cauchy_ exponential_ geometric_ log_normal_ normal_ random_ uniform_"),
)
def random(call: OpCall, *args: Any, generator: Any = None, **kwargs: Any) -> Route:
    # The user's own generator may be in the same state on every rank.
    route = pointwise(call) if generator is None else None
    if route is not None:
        route.random, route.checks_values = True, call.name in ("bernoulli", "poisson")
    return route


@rule(ops("normal", torch))
def normal(call: OpCall, mean: Any, std: Any = 1.0, **kwargs: Any) -> Route:
    route = random(call, **kwargs)
    if isinstance(route, LocalOp):
        route.checks_values = isinstance(std, Tensor)
    return route


@rule(functional("dropout alpha_dropout"), ops("dropout dropout_ alpha_dropout alpha_dropout_"))
def dropout(
    call: OpCall, input: Tensor, p: float = 0.5, training: bool = True, **kwargs: Any
) -> Route:
    return random(call) if kwargs.get("train", training) and p > 0 else pointwise(call)


@rule(ops("to type_as", Tensor))
def convert(call: OpCall, x: Tensor, *args: Any, **kwargs: Any) -> Route:
    like = args[0] if args else kwargs.pop("other", kwargs.pop("tensor", None))
    if isinstance(like, Tensor):  # only its dtype and device matter
        args = (like.device, like.dtype, *args[1:])
    if not isinstance(x, Sharded):
        return partial(x.to, *args, **kwargs)
    memory_format = kwargs.pop("memory_format", None)
    if memory_format not in (None, torch.preserve_format):
        # Left to the shard, whether this copies would depend on its size.
        return lambda: x.to(*args, **kwargs).contiguous(memory_format=memory_format)
    strides = _result_strides(call, x.shape)
    return LocalOp(
        Tensor.to, (AlongTokens(x, x._split.dim), *args), kwargs, x, x._split, strides=strides
    )


@rule(ops("type", Tensor))
def type_(call: OpCall, x: Sharded, dtype: Any = None, *args: Any, **kwargs: Any) -> Route:
    return x._shard.type if dtype is None else pointwise(call)


@rule(
    ops("new_empty new_zeros new_ones new_full new_empty_strided", Tensor),
    [aten.new_empty_strided.default],
)
def new_with_size(call: OpCall, x: Sharded, *args: Any, **kwargs: Any) -> Route:
    """Shards a new buffer of activations for the same tokens. Masks and the like stay plain."""
    if len(call.sharded) > 1:
        return None
    size = kwargs.pop("size", None)
    if size is None:
        size, args = (args[0], args[1:]) if args and isinstance(args[0], Sequence) else (args, ())
    size, dim = [int(n) if isinstance(n, Tensor) else n for n in size], x._split.dim
    same_tokens = len(size) == x.ndim and tuple(size[: dim + 1]) == x.shape[: dim + 1]
    floating = (kwargs.get("dtype") or x.dtype).is_floating_point or x.is_complex()
    # A tower pools its patches into such a buffer, or collects those of images and videos.
    other_tokens = x._context.is_tower and not dim and x.ndim == 2 and (*size[1:],) == x.shape[1:]
    if not ((same_tokens or other_tokens) and floating):
        return partial(call.func, x._shard.detach(), size, *args, **kwargs)
    split = x._split if same_tokens else Split(0, zigzag(size[0], x._context.ranks.size))
    func = call.func
    if call.name == "new_empty_strided":
        func, args, kwargs = Tensor.new_empty, (), {"dtype": kwargs.get("dtype")}
    shape = (*size[:dim], LocalLength, *size[dim + 1 :])
    return LocalOp(func, (AlongTokens(x, dim), shape, *args), kwargs, x, split)


@rule(ops("new new_tensor", Tensor))
def new_from_data(call: OpCall, x: Tensor, *args: Any, **kwargs: Any) -> Route:
    if isinstance(x, Sharded) and len(call.sharded) == 1:
        return partial(call.func, x._shard.detach(), *args, **kwargs)
    return None


@rule(ops("isin bucketize", torch))
def looked_up(call: OpCall, values: Any, table: Any, **kwargs: Any) -> Route:
    return call.local(values) if isinstance(values, Sharded) and values is not table else None


@rule([torch.searchsorted])
def searchsorted(call: OpCall, sorted_sequence: Tensor, input: Any, **options: Any) -> Route:
    """Each token searches a whole row of the table. See Note [Pairs of tokens]."""
    table, is_alone = sorted_sequence, len(call.tensors) == 2
    if not (isinstance(input, Sharded) and is_alone and table is not input and table.ndim):
        return None
    if table.ndim > 1 and table.shape[:-1] != input.shape[:-1]:
        return None
    own = input._split.dim
    is_batched = own < table.ndim - 1
    return call.local(
        input, cut=lambda t: own if t is input or is_batched else None, pairs_tokens=True
    )


@rule(ops("broadcast_tensors"))
def broadcast_tensors(call: OpCall, *tensors: Tensor) -> Route:
    shape = broadcast(tensors)
    return None if shape is None else lambda: tuple(tensor.expand(shape) for tensor in tensors)
