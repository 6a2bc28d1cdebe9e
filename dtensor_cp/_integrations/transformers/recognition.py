"""Tells whether a call of an attention function is plain attention, and with what settings.

A function may branch on the length or on its module, and may be patched between two steps. So a
trace holds for one forward pass, and only for the layers that give it the same values to read.
"""

import dis
import functools
import inspect
import math
import threading
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.profiler import record_function

from dtensor_cp._integrations.transformers.tracing import PlainAttention, trace

_MISSING = object()
# What plain attention reads from torch, from its tensors and from its module.
_ATTRIBUTE_NAMES = """
    attention_dropout autograd bfloat16 cat config contiguous cuda device dim div dropout dtype
    einsum expand float float32 float64 functional get head_dim is_causal logsumexp mT matmul max
    mul ndim nn num_key_value_groups nvtx permute profiler range range_pop range_push
    record_function repeat_interleave reshape scaled_dot_product_attention scaling shape sigmoid
    sinks size softmax sqrt tanh to training transpose type unsqueeze values view
"""
_ATTRIBUTES = frozenset(_ATTRIBUTE_NAMES.split())
_BUILTINS = frozenset(["float", "getattr", "hasattr", "int", "isinstance", "len"])
_LOCAL_STORES = "STORE_FAST", "DELETE_FAST"
_EFFECTS = "STORE_", "DELETE_", "IMPORT_", "MAKE_FUNCTION"
# These log and read the environment, which the code alone does not show to be harmless.
_TRUSTED = "transformers.integrations.sdpa_attention", "transformers.utils.generic"


def as_plain_attention(
    function: Callable[..., Any],
    module: nn.Module,
    tensors: tuple[Tensor, Tensor, Tensor, Tensor | None],
    options: dict[str, Any],
) -> PlainAttention | None:
    """The settings with which our attention equals this call, or None if we do not know that.

    ``tensors`` are the queries, keys, values and mask. See Note [Known to be plain].
    """
    if (used := _dependencies(function)) is None:
        return None
    traces = _this_pass.traces_for(module)
    key = used, *options, *map(_summary, (*tensors, *options.values()))
    if (known := traces.get(key)) is not None and known.holds_for(module):
        if known.plain is None or known.sinks_name is None:
            return known.plain
        return known.plain._replace(sinks=getattr(module, known.sinks_name))

    read: dict[str, Any] = {}
    plain = trace(function, _WatchedModule(module, read), tensors, options)
    summaries = {name: _summary(value) for name, value in read.items()}
    if plain is None or plain.sinks is None:
        traces[key] = _Traced(plain, summaries, None)
    elif len(names := [name for name, value in read.items() if value is plain.sinks]) == 1:
        traces[key] = _Traced(plain._replace(sinks=None), summaries, names[0])
    return plain


def _summary(value: Any) -> Any:
    """All that a trace can learn of the value."""
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    # By its real class: the stand-in for a number that differs between ranks cannot be compared.
    return value if value is None or issubclass(type(value), int | float | str) else (id(value),)


class _Traced(NamedTuple):
    plain: PlainAttention | None
    attributes: dict[str, Any]  # summaries of those that the function read from its module
    sinks_name: str | None

    def holds_for(self, module: nn.Module) -> bool:
        read = self.attributes.items()
        return all(_summary(getattr(module, name, _MISSING)) == old for name, old in read)


class _WatchedModule:
    """Stands for a module, and notes the attributes that are read."""

    def __init__(self, module: nn.Module, read: dict[str, Any]) -> None:
        self._module, self._read = module, read

    def __getattr__(self, name: str) -> Any:
        self._read[name] = getattr(self._module, name, _MISSING)
        return getattr(self._module, name)


class _PassTraces(threading.local):
    """The traces of a forward pass. It ends when a layer comes again, or one of another model."""

    def __init__(self) -> None:
        self._config: Any = None
        self._layers: set[int] = set()
        self._traces: dict[Any, _Traced] = {}

    def traces_for(self, module: nn.Module) -> dict[Any, _Traced]:
        config = vars(module).get("config")
        if config is None or config is not self._config or id(module) in self._layers:
            self._config, self._layers, self._traces = config, set(), {}
        self._layers.add(id(module))
        return self._traces


_this_pass = _PassTraces()


def _dependencies(function: Any, callers: tuple[Any, ...] = ()) -> tuple[Any, ...] | None:
    """The functions and constants that a call uses beside its arguments, read from its code.

    None if it may do more than compute, such as record, count, print or call unknown code.
    """
    if type(function) is functools.partial:
        bound = *function.args, *function.keywords.values()
        used = _dependencies(function.func, callers) if all(map(_is_inert, bound)) else None
        return used and (*used, *function.keywords, *bound)
    if type(function) is not FunctionType or function in callers:
        return None
    scope = function.__globals__
    if scope.get("__name__") in _TRUSTED:
        return (function,)
    if scope.get("__name__") == "contextlib":  # a context manager that is used as a decorator
        held = inspect.getclosurevars(function).nonlocals
        is_range = type(held.get("self")) is record_function
        used = _dependencies(held["func"], (*callers, function)) if is_range else None
        return used and (function, *used)
    names = _globals_read_by(function.__code__)
    if names is None or not all(name in scope or name in _BUILTINS for name in names):
        return None
    values = [scope[name] for name in names if name in scope]
    if function.__closure__:
        values += inspect.getclosurevars(function).nonlocals.values()
    found: tuple[Any, ...] = (function,)
    for value in values:
        more = (value,) if _is_inert(value) else _dependencies(value, (*callers, function))
        if more is None:
            return None
        found += more
    return found


def _is_inert(value: Any) -> bool:
    if isinstance(value, ModuleType):
        return value is math or value.__name__.partition(".")[0] == "torch"
    return value is None or value is record_function or isinstance(value, int | float | str)


@functools.lru_cache(maxsize=1024)
def _globals_read_by(code: CodeType) -> frozenset[str] | None:
    """None if the code stores outside its own variables, or reads an unknown attribute."""
    names = set()
    for instruction in dis.get_instructions(code):
        op, name = instruction.opname, instruction.argval
        if op.startswith(_EFFECTS) and not op.startswith(_LOCAL_STORES):
            return None
        if op == "LOAD_GLOBAL":
            names.add(name)
        elif instruction.opcode in dis.hasname and name not in _ATTRIBUTES:
            return None
    return frozenset(names)
