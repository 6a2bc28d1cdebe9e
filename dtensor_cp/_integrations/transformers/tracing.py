"""Traces a call of an attention function, to find whether it is plain attention.

Note [Known to be plain]
The function runs on stand-ins that have the call's shapes and no values. Each op must be a next
step of softmax(cap(q @ kᵀ · scale) + mask) @ v, with or without sinks and dropout, and any other op
ends the trace. So nothing is computed, and no difference is too small or too far along the sequence
to be seen.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dtensor_cp import _compat
from dtensor_cp._compat.stand_ins import no_torch_function


class PlainAttention(NamedTuple):
    scale: float = 1.0
    softcap: float | None = None
    sinks: Tensor | None = None
    dropout_p: float = 0.0
    is_masked: bool = False
    ranges: tuple[str, ...] = ()  # the names of the profiler ranges that the function opens

    @contextmanager
    def profiled(self) -> Iterator[None]:
        """Opens those ranges, so that a profile shows our attention under the user's names."""
        with ExitStack() as scopes:
            for name in self.ranges:
                scopes.enter_context(torch.profiler.record_function(name))
            yield


def trace(
    function: Callable[..., Any],
    module: Any,
    tensors: tuple[Tensor, Tensor, Tensor, Tensor | None],
    options: dict[str, Any],
) -> PlainAttention | None:
    """The settings that the function applies, or None if it does anything else."""
    q, _, v, mask = tensors
    roles = Role.QUERIES, Role.KEYS, Role.VALUES, Role.MASK
    stand_ins = [
        x if x is None else _term(role, x.shape, x.dtype, x.device, PlainAttention())
        for role, x in zip(roles, tensors, strict=True)
    ]
    try:
        with _AttentionTracer({q.dtype, v.dtype, torch.float32, torch.float64}) as tracer:
            out = function(module, *stand_ins, **options)[0]
    except (_Unknown, Exception):  # if the function is at fault, the real call will say so
        return None
    if not _is(out, Role.RESULT) or out.found.is_masked != (mask is not None):
        return None
    batch, heads, length, _ = q.shape
    fits = out.shape == (batch, length, heads, v.size(3)) and out.dtype in (q.dtype, v.dtype)
    found = out.found._replace(ranges=tuple(tracer.ranges))
    return found if fits and (found.sinks is None or len(found.sinks) == heads) else None


class Role(Enum):
    QUERIES = auto()
    KEYS = auto()  # these and the values may have their heads repeated
    VALUES = auto()
    MASK = auto()
    SINKS = auto()
    TRANSPOSED_KEYS = auto()
    SCORES = auto()
    ROW_MAX = auto()
    SHIFTED_SCORES = auto()  # by their row's maximum, which softmax ignores
    WEIGHTS = auto()
    WEIGHTS_AND_SINKS = auto()
    LSE = auto()
    LSE_MINUS_SINKS = auto()
    SHARE_OF_KEYS = auto()  # what the sinks leave of a row's weight
    OUT = auto()  # [batch, heads, queries, value_dim]
    RESULT = auto()  # [batch, queries, heads, value_dim]


class _Unknown(BaseException):
    """No Exception, so that the traced function does not catch it."""


class _Term(Tensor):
    """A stand-in for one step of attention, with the settings that the steps so far have shown."""

    role: Role
    found: PlainAttention
    # Plain fields, so that reading them is no op to trace.
    shape: Any = None
    dtype: Any = None
    device: Any = None

    __torch_function__ = no_torch_function

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        raise NotImplementedError("This tensor only stood in while attention was being traced.")

    def then(self, role: Role | None = None, shape: Any = None, **found: Any) -> "_Term":
        settings = self.found._replace(**found) if found else self.found
        return _term(role or self.role, shape or self.shape, self.dtype, self.device, settings)


def _term(role: Role, shape: Any, dtype: torch.dtype, device: Any, found: PlainAttention) -> _Term:
    term = _compat.new_wrapper(_Term, shape, None, dtype, device)
    vars(term).update(role=role, shape=torch.Size(shape), dtype=dtype, device=device, found=found)
    return term


class _AttentionTracer(TorchFunctionMode):
    """A mode, so that ops on other tensors, and those that make new ones, end the trace too."""

    def __init__(self, dtypes: set[torch.dtype]) -> None:
        super().__init__()
        self._dtypes = dtypes  # a cast to any other would lose digits
        self.ranges: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _QUESTIONS:
            return func(*args, **kwargs or {})
        if func not in _STEPS and str(func).startswith("profiler."):
            self.ranges += [name for name in args[:1] if isinstance(name, str)]
            return self  # in place of the range's handle, which comes back here at its end
        _require(func in _STEPS)
        result = _STEPS[func](*args, **kwargs or {})
        if type(result) is _Term and result.role not in (Role.MASK, Role.SINKS):
            _require(result.dtype in self._dtypes)
        return result


_QUESTIONS = {Tensor.size, Tensor.dim, Tensor.ndim.__get__}  # type: ignore[attr-defined]
_STEPS: dict[Any, Callable[..., Any]] = {}
_ALL = slice(None)


def _step(*ops: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(step: Callable[..., Any]) -> Callable[..., Any]:
        _STEPS.update(dict.fromkeys(ops, step))
        return step

    return register


def _require(condition: Any) -> None:
    if not condition:
        raise _Unknown


def _is(value: Any, *roles: Role) -> bool:
    return type(value) is _Term and value.role in roles


def _is_last(x: _Term, dim: int) -> bool:
    return dim in (-1, len(x.shape) - 1)


def _sizes(sizes: tuple[Any, ...]) -> tuple[int, ...]:
    return sizes if isinstance(sizes[0], int) else tuple(sizes[0])


def _have_same_scores(x: _Term, y: _Term) -> bool:
    a, b = x.found, y.found
    is_alike = (a.scale, a.softcap, a.is_masked) == (b.scale, b.softcap, b.is_masked)
    return is_alike and x.shape[:3] == y.shape[:3]


@_step(Tensor.contiguous)
def _contiguous(x: _Term) -> _Term:
    return x.then()


@_step(Tensor.to, Tensor.type, Tensor.float)
def _cast(x: _Term, dtype: torch.dtype = torch.float32) -> _Term:
    _require(isinstance(dtype, torch.dtype) and x.role not in (Role.MASK, Role.SINKS))
    return _term(x.role, x.shape, dtype, x.device, x.found)


@_step(Tensor.__getitem__)
def _index(x: _Term, index: tuple[Any, ...]) -> _Term:
    _require(type(index) is tuple and not any(isinstance(part, Tensor) for part in index))
    if _is(x, Role.WEIGHTS_AND_SINKS):
        _require(index == (..., slice(-1)))
        return x.then(Role.WEIGHTS, (*x.shape[:3], x.shape[3] - 1))
    if _is(x, Role.MASK):  # some functions cut it to the keys' length
        _require(index in ((_ALL, _ALL, _ALL, slice(x.shape[3])), (..., slice(x.shape[3]))))
        return x
    _require(index == (_ALL, _ALL, None, _ALL, _ALL))
    return _unsqueeze(x, 2)


@_step(Tensor.unsqueeze)
def _unsqueeze(x: _Term, dim: int) -> _Term:
    if _is(x, Role.SHARE_OF_KEYS):
        _require(dim == -1 and len(x.shape) == 3)
        return x.then(shape=(*x.shape, 1))
    _require(_is(x, Role.KEYS, Role.VALUES) and dim == 2 and len(x.shape) == 4)
    return x.then(shape=(*x.shape[:2], 1, *x.shape[2:]))


@_step(Tensor.expand)
def _expand(x: _Term, *sizes: Any) -> _Term:
    pairs = list(zip(x.shape, _sizes(sizes), strict=True))
    grown = {dim for dim, (old, new) in enumerate(pairs) if new not in (-1, old)}
    if _is(x, Role.SINKS):
        _require(grown <= {0, 2})
    else:
        _require(_is(x, Role.KEYS, Role.VALUES) and len(x.shape) == 5 and grown <= {2})
    return x.then(shape=[old if new == -1 else new for old, new in pairs])


@_step(Tensor.repeat_interleave, torch.repeat_interleave)
def _repeat_heads(x: _Term, repeats: int, dim: int) -> _Term:
    _require(_is(x, Role.KEYS, Role.VALUES) and dim == 1 and type(repeats) is int)
    batch, heads, length, size = x.shape
    return x.then(shape=(batch, heads * repeats, length, size))


@_step(Tensor.reshape, Tensor.view)
def _reshape(x: Any, *sizes: Any) -> _Term:
    given = _sizes(sizes)
    shape = tuple(math.prod(x.shape) // -math.prod(given) if n == -1 else n for n in given)
    _require(math.prod(shape) == math.prod(x.shape))
    if type(x) is not _Term:  # a number for each head
        _require(x.ndim == 1 and shape in ((1, len(x), 1), (1, len(x), 1, 1)))
        return _term(Role.SINKS, shape, x.dtype, x.device, PlainAttention(sinks=x))
    if len(x.shape) == 5:
        batch, heads, repeats, *rest = x.shape
        _require(shape == (batch, heads * repeats, *rest))
    elif shape != x.shape:
        # For one query, the heads that share keys become rows, and afterwards heads again.
        _require(len(shape) == 4 and (shape[0], shape[3]) == (x.shape[0], x.shape[3]))
        is_packing = _is(x, Role.QUERIES, Role.MASK) and x.shape[2] == 1
        _require(is_packing or (_is(x, Role.OUT) and shape[2] == 1))
    return x.then(shape=shape)


@_step(Tensor.transpose, torch.transpose, Tensor.mT.__get__)  # type: ignore[attr-defined]
def _transpose(x: _Term, dim0: int = 2, dim1: int = 3) -> _Term:
    (batch, heads, length, size), dims = x.shape, {dim0 % 4, dim1 % 4}
    if _is(x, Role.KEYS) and dims == {2, 3}:
        return x.then(Role.TRANSPOSED_KEYS, (batch, heads, size, length))
    _require(_is(x, Role.OUT) and dims == {1, 2})
    return x.then(Role.RESULT, (batch, length, heads, size))


@_step(torch.matmul, Tensor.matmul, Tensor.__matmul__)
def _matmul(x: _Term, y: _Term) -> _Term:
    is_first = _is(x, Role.QUERIES) and _is(y, Role.TRANSPOSED_KEYS)
    _require(is_first or (_is(x, Role.WEIGHTS) and _is(y, Role.VALUES)))
    _require(len(y.shape) == 4 and y.shape[1] in (1, x.shape[1]) and y.shape[2] == x.shape[3])
    return x.then(Role.SCORES if is_first else Role.OUT, (*x.shape[:3], y.shape[3]))


@_step(Tensor.permute, torch.permute)
def _permute(x: _Term, *dims: Any) -> _Term:
    _require(_sizes(dims) in ((0, 2, 1, 3), (0, 1, 3, 2)))
    return _transpose(x, 1, 2) if _sizes(dims)[1] == 2 else _transpose(x, 2, 3)


@_step(torch.einsum)
def _einsum(equation: str, x: _Term, y: _Term) -> _Term:
    equation = equation.replace(" ", "").replace("...", "01")  # the batch and the heads
    labels = dict.fromkeys(filter(str.isalnum, equation))
    standard = equation.translate(str.maketrans("".join(labels), "bhijk"))
    if standard == "bhij,bhkj->bhik":
        return _matmul(x, _transpose(y))
    _require(standard in ("bhij,bhjk->bhik", "bhij,bhjk->bihk"))
    product = _matmul(x, y)
    return product if standard.endswith("bhik") else _transpose(product, 1, 2)


@_step(Tensor.mul, torch.mul, Tensor.__mul__, Tensor.__rmul__)
def _multiply(x: _Term, factor: Any) -> _Term:
    if _is(x, Role.OUT) and _is(factor, Role.SHARE_OF_KEYS):
        _require(x.found.sinks is None and len(factor.shape) == 4 and _have_same_scores(x, factor))
        return x.then(sinks=factor.found.sinks)
    _require(_is(x, Role.QUERIES, Role.SCORES) and isinstance(factor, int | float) and factor > 0)
    _require(x.found.sinks is None and not x.found.is_masked)
    scale, cap = x.found.scale, x.found.softcap
    # Capped scores are cap · tanh(scale · qk / cap), so a factor enters both.
    return x.then(scale=scale * factor, softcap=cap and cap * factor)


@_step(Tensor.div, torch.div, Tensor.__truediv__)
def _divide(x: _Term, divisor: float) -> _Term:
    _require(isinstance(divisor, int | float))
    return _multiply(x, 1 / divisor)


@_step(torch.tanh, Tensor.tanh)
def _tanh(x: _Term) -> _Term:
    _require(_is(x, Role.SCORES) and x.found.softcap is None)
    _require(x.found.sinks is None and not x.found.is_masked)
    return x.then(softcap=1.0)


@_step(Tensor.add, Tensor.__add__)
def _add_mask(x: _Term, mask: _Term) -> _Term:
    _require(_is(x, Role.SCORES) and x.found.sinks is None and not x.found.is_masked)
    _require(_is(mask, Role.MASK) and mask.dtype.is_floating_point and _covers(mask, x))
    return x.then(is_masked=True)


def _covers(mask: _Term, x: _Term) -> bool:
    """Whether the mask has the heads and rows of ``x``, which it may not if only one is packed."""
    return mask.shape[1:3] in (x.shape[1:3], (1, x.shape[2]), (1, 1), (x.shape[1], 1))


@_step(torch.cat)
def _append_sinks(tensors: Any, dim: int) -> _Term:
    x, sinks = tensors
    _require(_is(x, Role.SCORES) and x.found.sinks is None and _is_last(x, dim))
    _require(_is(sinks, Role.SINKS) and sinks.shape == (*x.shape[:3], 1))
    return x.then(shape=(*x.shape[:3], x.shape[3] + 1), sinks=sinks.found.sinks)


@_step(Tensor.max, torch.max)
def _row_max(x: _Term, dim: int, keepdim: bool = False) -> Any:
    _require(_is(x, Role.SCORES) and _is_last(x, dim) and keepdim)
    values_and_indices: Any = x.then(Role.ROW_MAX, (*x.shape[:3], 1)), None
    return torch.return_types.max(values_and_indices)


@_step(Tensor.sub, Tensor.__sub__)
def _subtract(x: _Term, y: _Term) -> _Term:
    if _is(x, Role.LSE):
        _require(_is(y, Role.SINKS) and y.shape == (1, x.shape[1], 1))
        return x.then(Role.LSE_MINUS_SINKS, sinks=y.found.sinks)
    _require(_is(x, Role.SCORES) and _is(y, Role.ROW_MAX) and _have_same_scores(x, y))
    return x.then(Role.SHIFTED_SCORES)


@_step(F.softmax, Tensor.softmax, torch.softmax)
def _softmax(x: _Term, dim: int, dtype: Any = None, _stacklevel: int = 0) -> _Term:
    _require(_is(x, Role.SCORES, Role.SHIFTED_SCORES) and _is_last(x, dim))
    role = Role.WEIGHTS if x.found.sinks is None else Role.WEIGHTS_AND_SINKS
    return _term(role, x.shape, dtype or x.dtype, x.device, x.found)


@_step(torch.logsumexp, Tensor.logsumexp)
def _logsumexp(x: _Term, dim: int) -> _Term:
    _require(_is(x, Role.SCORES) and x.found.sinks is None and _is_last(x, dim))
    return x.then(Role.LSE, x.shape[:3])


@_step(Tensor.sigmoid, torch.sigmoid)
def _sigmoid(x: _Term) -> _Term:
    _require(_is(x, Role.LSE_MINUS_SINKS))
    return x.then(Role.SHARE_OF_KEYS)


@_step(F.dropout)
def _dropout(x: _Term, p: float = 0.5, training: bool = True, inplace: bool = False) -> _Term:
    _require(_is(x, Role.WEIGHTS) and not (x.found.dropout_p or inplace) and 0 <= p <= 1)
    return x.then(dropout_p=p if training else 0.0)


@_step(F.scaled_dot_product_attention)
def _sdpa(
    query: _Term,
    key: _Term,
    value: _Term,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> _Term:
    _require(_is(query, Role.QUERIES) and _is(key, Role.KEYS) and _is(value, Role.VALUES))
    _require(attn_mask is None or (_is(attn_mask, Role.MASK) and _covers(attn_mask, query)))
    heads = query.shape[1]
    for x in (key, value):
        is_grouped = enable_gqa and not heads % x.shape[1]
        _require(len(x.shape) == 4 and (is_grouped or x.shape[1] in (1, heads)))
    _require(not is_causal and 0 <= dropout_p <= 1)
    return query.then(
        Role.OUT,
        (*query.shape[:3], value.shape[3]),
        scale=query.found.scale * (query.shape[3] ** -0.5 if scale is None else scale),
        dropout_p=dropout_p,
        is_masked=attn_mask is not None,
    )
