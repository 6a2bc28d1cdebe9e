"""How Dynamo traces our tensor classes.

Each class gets an entry in Dynamo's table of types. Only a graph with such an input is treated
specially, so other programs compile as before.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.exc import SkipFrame
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.builder import VariableBuilder

from dtensor_cp._compat import fake_mode, without_modes

# Set on a graph being traced that has sharded inputs. Dynamo itself holds their stand-ins weakly.
_STAND_INS = "_dtensor_cp_stand_ins"
_SUBCLASS = "_dtensor_cp_subclass"  # likewise, the arguments of `trace_without_class`


def trace_as_plain(
    classes: Sequence[type],
    compile_graph: Callable[[fx.GraphModule, Any], Any],
    untraceable_names: set[str],
) -> None:
    """Makes Dynamo trace instances of ``classes`` as plain tensors of their global shape.

    A graph with such an input goes to ``compile_graph(graph, backend)``, which returns what to run.
    A frame runs uncompiled if that gives None, or if its code uses one of ``untraceable_names``.
    """

    def check_names(output: Any) -> None:
        if any(untraceable_names.intersection(code.co_names) for code in output.traced_code):
            raise SkipFrame("this frame must see that its tensors are sharded")

    def call_backend(output: Any, graph: fx.GraphModule, inputs: list[Any]) -> Any:
        check_names(output)
        if (compiled := compile_graph(graph, output.compiler_fn)) is None:
            raise SkipFrame("this frame has an op that cannot run on shards inside a graph")
        return _adapted(output, compiled, graph, inputs)

    def wrap_input(builder: Any, value: Tensor) -> Any:
        output = builder.tx.output
        check_names(output)  # early too: older torch fails on a method that is missing
        with without_modes(), fake_mode():
            stand_in: Any = torch.empty_strided(
                value.shape, value.stride(), dtype=value.dtype, device=value.device
            ).requires_grad_(value.requires_grad)
        # The guard checks these two against the real input.
        stand_in.pytype, stand_in.dispatch_keys = type(value), torch._C._dispatch_keys(value)
        output.call_user_compiler = partial(call_backend, output)
        vars(output).setdefault(_STAND_INS, []).append(stand_in)
        return builder.wrap_tensor(stand_in)

    _register(classes, wrap_input)


def trace_without_class(cls: type, adapt: Callable[[Any, Any, list[bool]], Any]) -> None:
    """Makes Dynamo trace instances of ``cls``, which adds no data to a tensor, as plain ones.

    Compiled code fails on a subclass. For a graph with such an input, ``adapt(compiled, graph,
    flags)`` returns what to run; the flags say which inputs have the class.
    """

    def call_backend(output: Any, graph: fx.GraphModule, inputs: list[Any]) -> Any:
        compiled = type(output).call_user_compiler(output, graph, inputs)
        return _adapted(output, compiled, graph, inputs)

    def wrap_input(builder: Any, value: Tensor) -> Any:
        output = builder.tx.output
        setattr(output, _SUBCLASS, (cls, adapt))
        vars(output).setdefault("call_user_compiler", partial(call_backend, output))
        value.__class__ = Tensor  # the guards are built later, and see the class
        try:
            return builder.wrap_tensor(value)
        finally:
            value.__class__ = cls

    _register([cls], wrap_input)


def tracing_shards() -> bool:
    """Whether Dynamo has come across a sharded input of the graph that it is tracing."""
    return hasattr(InstructionTranslator.current_tx().output, _STAND_INS)


_was_tracing_shards = torch.compiler.assume_constant_result(tracing_shards)


def sees_shards(*values: Any) -> bool:
    """For traced code: whether ``values`` may be sharded."""
    # Reading `ndim` makes Dynamo look at an input, which it does lazily.
    ndim = sum([value.ndim for value in values if isinstance(value, Tensor)])
    return ndim > 0 and _was_tracing_shards()


def _adapted(output: Any, compiled: Any, graph: fx.GraphModule, inputs: list[Any]) -> Any:
    cls, adapt = getattr(output, _SUBCLASS, ((), compiled))
    flags = [isinstance(value, cls) for value in inputs]
    return adapt(compiled, graph, flags) if any(flags) else compiled


def _register(classes: Sequence[type], wrap_input: Callable[[Any, Tensor], Any]) -> None:
    for traces_numpy in (False, True):
        VariableBuilder._type_dispatch_impl(traces_numpy).update(dict.fromkeys(classes, wrap_input))
