"""Tells from a Python function's code that calling it once more would change nothing."""

import dis
import functools
import inspect
import math
from types import CodeType, FunctionType, ModuleType
from typing import Any

# What plain attention reads from torch, from its tensors and from its module.
_ATTRIBUTE_NAMES = """
    attention_dropout bfloat16 cat config contiguous device dim div dropout dtype expand float
    float32 float64 functional get head_dim is_causal logsumexp mT matmul max mul ndim nn
    num_key_value_groups repeat_interleave reshape scaled_dot_product_attention scaling shape
    sigmoid sinks size softmax sqrt tanh to training transpose type unsqueeze values view
"""
_ATTRIBUTES = frozenset(_ATTRIBUTE_NAMES.split())
_BUILTINS = frozenset(["float", "getattr", "hasattr", "int", "isinstance", "len"])
_LOCAL_STORES = "STORE_FAST", "DELETE_FAST"
_EFFECTS = "STORE_", "DELETE_", "IMPORT_", "MAKE_FUNCTION"
# These log and read the environment, which the code alone does not show to be harmless.
_TRUSTED = "transformers.integrations.sdpa_attention", "transformers.utils.generic"


def dependencies(function: Any, callers: tuple[Any, ...] = ()) -> tuple[Any, ...] | None:
    """The functions and constants that a call uses beside its arguments.

    None if it may do more than compute, such as record, count, print or call unknown code.
    """
    if type(function) is functools.partial:
        bound = *function.args, *function.keywords.values()
        used = dependencies(function.func, callers) if all(map(_is_inert, bound)) else None
        return used and (*used, *function.keywords, *bound)
    if type(function) is not FunctionType or function in callers:
        return None
    scope = function.__globals__
    if scope.get("__name__") in _TRUSTED:
        return (function,)
    names = _globals_read_by(function.__code__)
    if names is None or not all(name in scope or name in _BUILTINS for name in names):
        return None
    values = [scope[name] for name in names if name in scope]
    if function.__closure__:
        values += inspect.getclosurevars(function).nonlocals.values()
    found: tuple[Any, ...] = (function,)
    for value in values:
        more = (value,) if _is_inert(value) else dependencies(value, (*callers, function))
        if more is None:
            return None
        found += more
    return found


def _is_inert(value: Any) -> bool:
    if isinstance(value, ModuleType):
        return value is math or value.__name__.partition(".")[0] == "torch"
    return value is None or isinstance(value, int | float | str)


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
