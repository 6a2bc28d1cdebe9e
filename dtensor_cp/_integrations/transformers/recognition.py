"""Tells whether a call of an attention function is plain attention, and with what settings.

A function may branch on the length or on its module, and may be patched between two steps. So a
trace holds for one forward pass, and only for the layers that give it the same values to read.
"""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from dtensor_cp._integrations.transformers.effects import dependencies
from dtensor_cp._integrations.transformers.tracing import PlainAttention, trace

_MISSING = object()


def as_plain_attention(
    function: Callable[..., Any],
    module: nn.Module,
    tensors: tuple[Tensor, Tensor, Tensor, Tensor | None],
    options: dict[str, Any],
) -> PlainAttention | None:
    """The settings with which our attention equals this call, or None if we do not know that.

    ``tensors`` are the queries, keys, values and mask. See Note [Known to be plain].
    """
    if (used := dependencies(function)) is None:
        return None
    traces = _this_pass.traces_for(module)
    key = used, *options, *map(_summary, (*tensors, *options.values()))
    if (known := traces.get(key)) is not None and known.holds_for(module):
        if known.plain is None or known.sinks_name is None:
            return known.plain
        return known.plain._replace(sinks=getattr(module, known.sinks_name))

    read: dict[str, Any] = {}
    plain = trace(function, _Watched(module, read), tensors, options)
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


class _Watched:
    """Stands for a module, and notes the attributes that are read."""

    def __init__(self, module: nn.Module, read: dict[str, Any]) -> None:
        self._module, self._read = module, read

    def __getattr__(self, name: str) -> Any:
        self._read[name] = getattr(self._module, name, _MISSING)
        return getattr(self._module, name)


class _Pass(threading.local):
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


_this_pass = _Pass()
