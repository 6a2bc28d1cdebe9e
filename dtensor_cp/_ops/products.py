"""Matrix products. Each is an einsum: it is local if the tokens' label survives, else a sum."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from dtensor_cp._core.calls import functional, ops
from dtensor_cp._core.collectives import Split
from dtensor_cp._ops.head import deferred_if_head
from dtensor_cp._tensor.rule_table import (
    WIDEST_KEY,
    AlongTokens,
    LocalOp,
    OpCall,
    Route,
    axis,
    rule,
)
from dtensor_cp._tensor.sharded import Sharded

Labels = Sequence[Hashable]


def _batch(ndim: int) -> list[Hashable]:
    """Labels for dimensions that broadcast, which count from the right."""
    return list(range(-ndim, 0))


def _contraction(
    func: Callable[..., Tensor],
    operands: Sequence[Tensor],
    labels: Sequence[Labels],
    result: Labels,
    before: Sequence[Any] = (),
    kwargs: dict[str, Any] | None = None,
    broadcasts: bool = True,
) -> LocalOp | None:
    if any(len(own) != operand.ndim for operand, own in zip(operands, labels, strict=True)):
        return None
    if any(operand.dtype == torch.bool for operand in operands):
        return None  # most products refuse it, but not on an empty shard
    sharded = [
        (x, own[x._split.dim])
        for x, own in zip(operands, labels, strict=True)
        if isinstance(x, Sharded)
    ]
    enough = min(sharded[0][0]._context.ranks.size, max(_length(x) for x, _ in sharded))

    def unfitness(pair: tuple[Sharded, Hashable]) -> tuple[int, ...]:
        # Scores are split by query, which comes first in them, unless ranks would then stand idle.
        x, label = pair
        return label not in result, _length(x) < enough, [*result, label].index(label)

    anchor, tokens = min(sharded, key=unfitness)
    args: list[Any] = []
    for operand, own in zip(operands, labels, strict=True):
        if tokens not in own:
            args.append(operand)
            continue
        dim = own.index(tokens)
        if own.count(tokens) == 1 and operand.size(dim) == anchor._split.layout.length:
            args.append(AlongTokens(operand, dim))
        elif own.count(tokens) == 1 and operand.size(dim) == 1 and tokens in result and broadcasts:
            args.append(operand)
        else:
            return None
    split = Split(result.index(tokens), anchor._split.layout) if tokens in result else None
    paired = {*result, *(label for own in labels if tokens in own for label in own)}
    keys = [(x, label) for x, label in sharded if label != tokens and any(x is a for a in args)]
    pairs_tokens = split is not None and bool(keys) and _length(anchor) >= enough
    pairs_tokens &= all(label in paired and not _holds_pairs(x) for x, label in keys)
    return LocalOp(func, [*before, *args], kwargs or {}, anchor, split, pairs_tokens=pairs_tokens)


def _holds_pairs(x: Sharded) -> bool:
    """Whether ``x`` has a value for each pair of tokens. A short length may be a head's size."""
    return _length(x) > WIDEST_KEY and x.shape.count(_length(x)) > 1


def _length(x: Sharded) -> int:
    return x._split.layout.length


def _matmul_labels(left: Tensor, right: Tensor) -> tuple[Labels, Labels, Labels]:
    rows, columns = ["row"] * (left.ndim > 1), ["column"] * (right.ndim > 1)
    return (
        [*_batch(left.ndim - 2), *rows, "inner"],
        [*_batch(right.ndim - 2), "inner", *columns],
        [*_batch(max(left.ndim, right.ndim) - 2), *rows, *columns],
    )


@rule(ops("matmul mm bmm mv dot __matmul__"), ops("matmul", torch.linalg))
def matmul(call: OpCall, input: Tensor, other: Any = None, *, mat2: Any = None) -> Route:
    other = mat2 if other is None and call.name in ("mm", "bmm") else other
    if not isinstance(other, Tensor):
        return None
    *labels, result = _matmul_labels(input, other)
    route = _contraction(call.func, [input, other], labels, result, broadcasts=call.name != "bmm")
    return deferred_if_head(route, is_matmul=True) if "matmul" in call.name else route


@rule([Tensor.__rmatmul__])
def reflected_matmul(call: OpCall, right: Tensor, left: Tensor) -> Route:
    return lambda: torch.matmul(left, right)


@rule(ops("inner"))
def inner(call: OpCall, input: Tensor, other: Tensor) -> Route:
    if not (input.ndim and other.ndim and input.size(-1) == other.size(-1)):
        return None
    return lambda: torch.tensordot(input, other, ([-1], [-1]))


@rule(ops("outer"))
def outer(call: OpCall, left: Tensor, right: Tensor) -> Route:
    return _contraction(call.func, [left, right], ["i", "j"], "ij")


def _fits(bias: Tensor, shape: Sequence[int]) -> bool:
    pairs = zip(reversed(bias.shape), reversed(shape), strict=False)
    return bias.ndim <= len(shape) and all(own in (1, size) for own, size in pairs)


@rule(ops("addmm baddbmm"))
def matmul_and_add(call: OpCall, *args: Any, beta: Any = 1, alpha: Any = 1, **named: Any) -> Route:
    names = ("input", "mat1", "mat2") if call.name == "addmm" else ("input", "batch1", "batch2")
    if len(args) > 3 or set(named) != set(names[len(args) :]):
        return None
    bias, left, right = *args, *(named[name] for name in names[len(args) :])
    if not all(isinstance(operand, Tensor) for operand in (bias, left, right)):
        return None
    scales = {name: value for name, value in call.kwargs.items() if name not in named}
    *labels, result = _matmul_labels(left, right)
    # Only the bias broadcasts, and not beyond the product.
    if left.ndim < 2 or left.shape[:-2] != right.shape[:-2] or right.ndim < 2:
        return None
    if not _fits(bias, (*left.shape[:-1], right.size(-1))):
        return None
    labels.insert(0, result[len(result) - bias.ndim :])
    route = _contraction(call.func, [bias, left, right], labels, result, kwargs=scales)
    if route is None or route.split is not None:
        return route
    if left.ndim != (2 if call.name == "addmm" else 3) or not _same_dtype(bias, left):
        return None
    if not (left.is_floating_point() or left.is_complex()):  # torch truncates alpha and beta
        return None

    def with_bias_once() -> Tensor:
        product = left @ right
        # With beta=0 torch ignores even a NaN in the bias, whose gradient is then zeros.
        scaled = bias * beta if beta else bias.where(bias.new_zeros((), dtype=torch.bool), 0)
        return torch.add(scaled.to(product.dtype), product, alpha=alpha)

    return with_bias_once


def _same_dtype(bias: Tensor, operand: Tensor) -> bool:
    return bias.dtype == operand.dtype or torch.is_autocast_enabled(operand.device.type)


@rule(functional("linear"))
def linear(call: OpCall, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Route:
    if weight.ndim != 2 or not input.ndim:
        return None
    if bias is not None and not (_fits(bias, weight.shape[:1]) and _same_dtype(bias, weight)):
        return None
    batch = _batch(input.ndim - 1)
    operands = [input, weight] if bias is None else [input, weight, bias]
    labels: list[Labels] = [[*batch, "in"], ["out", "in"], ["out"]]
    route = _contraction(call.func, operands, labels[: len(operands)], [*batch, "out"])
    if route is None or route.split is not None or bias is None:
        return deferred_if_head(route)
    return lambda: (product := call.func(input, weight)) + bias.to(product.dtype)


@rule([torch.tensordot])
def tensordot(call: OpCall, a: Tensor, b: Tensor, dims: Any = 2) -> Route:
    if type(dims) is int and 0 <= dims <= min(a.ndim, b.ndim):
        dims = list(range(a.ndim - dims, a.ndim)), list(range(dims))
    if not isinstance(dims, (list, tuple)) or [type(side) for side in dims] != [list, list]:
        return None
    left: list[Hashable] = [("a", dim) for dim in range(a.ndim)]
    right: list[Hashable] = [("b", dim) for dim in range(b.ndim)]
    for i, j in zip(*dims, strict=False):
        if axis(i, a.ndim) is None or axis(j, b.ndim) is None:
            return None
        right[j] = left[i]
    result = [label for label in left + right if (left + right).count(label) == 1]
    return _contraction(call.func, [a, b], [left, right], result, kwargs={"dims": dims})


@rule([torch.einsum])
def einsum(call: OpCall, equation: Any, *operands: Any) -> Route:
    if len(operands) == 1 and isinstance(operands[0], (list, tuple)):
        operands = tuple(operands[0])
    if not isinstance(equation, str):
        return None
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if len(terms) != len(operands):
        return None
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    spare = [x.ndim - len(term.replace("...", "")) for x, term in zip(operands, terms, strict=True)]
    labels = [_expanded(term, n) for term, n in zip(terms, spare, strict=True)]
    return _contraction(torch.einsum, operands, labels, _expanded(output, max(spare)), [equation])


def _expanded(term: str, spare: int) -> Labels:
    head, dots, tail = term.partition("...")
    return [*head, *_batch(spare if dots else 0), *tail]
