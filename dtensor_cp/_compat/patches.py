"""Our patches to torch.

They are installed when the first sharded tensor is made, and have no effect on code that has none.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from dtensor_cp._compat import copy_of, fake_mode

# Set on a graph being traced that has sharded inputs. Dynamo itself holds their stand-ins weakly.
_STAND_INS = "_dtensor_cp_stand_ins"


def trace_as_plain(
    classes: Sequence[type],
    compile_graph: Callable[[torch.fx.GraphModule, Any], Any],
    untraceable_names: set[str],
) -> None:
    """Makes Dynamo trace instances of ``classes`` as plain tensors of their global shape.

    A graph with such an input goes to ``compile_graph(graph, backend)``, which returns what to run.
    Dynamo has no hook for either step. A frame runs uncompiled if that gives None, or if its code
    uses one of ``untraceable_names``.
    """
    from torch._dynamo.exc import SkipFrame
    from torch._dynamo.output_graph import OutputGraph
    from torch._dynamo.variables.builder import VariableBuilder

    def check_names(output: Any) -> None:
        if any(untraceable_names.intersection(code.co_names) for code in output.traced_code):
            raise SkipFrame("this frame must see that its tensors are sharded")

    def wrap_input(builder: Any, value: Tensor) -> Any:
        check_names(builder.tx.output)  # early too: older torch fails on a method that is missing
        with _disable_current_modes(), fake_mode():
            stand_in: Any = torch.empty_strided(
                value.shape, value.stride(), dtype=value.dtype, device=value.device
            ).requires_grad_(value.requires_grad)
        # The guard checks these two against the real input.
        stand_in.pytype, stand_in.dispatch_keys = type(value), torch._C._dispatch_keys(value)
        vars(builder.tx.output).setdefault(_STAND_INS, []).append(stand_in)
        return builder.wrap_tensor(stand_in)

    call_backend = OutputGraph.call_user_compiler

    @functools.wraps(call_backend)
    def call_user_compiler(output: Any, graph: torch.fx.GraphModule, *args: Any) -> Any:
        if not hasattr(output, _STAND_INS):
            return call_backend(output, graph, *args)
        check_names(output)
        compiled = compile_graph(graph, output.compiler_fn)
        if compiled is None:
            raise SkipFrame("this frame has an op that cannot run on shards inside a graph")
        return compiled

    for traces_numpy in (False, True):
        VariableBuilder._type_dispatch_impl(traces_numpy).update(dict.fromkeys(classes, wrap_input))
    OutputGraph.call_user_compiler = call_user_compiler  # type: ignore[method-assign,assignment]


def trace_without_class(cls: type, adapt: Callable[[Any, Any, list[bool]], Any]) -> None:
    """Makes Dynamo trace instances of ``cls``, which adds no data to a tensor, as plain ones.

    Compiled code fails on a subclass. For a graph with such an input, ``adapt(compiled, graph,
    flags)`` returns what to run; the flags say which inputs have the class.
    """
    from torch._dynamo.output_graph import OutputGraph
    from torch._dynamo.variables.builder import VariableBuilder

    def wrap_input(builder: Any, value: Tensor) -> Any:
        value.__class__ = Tensor  # the guards are built later, and see the class
        try:
            return builder.wrap_tensor(value)
        finally:
            value.__class__ = cls

    call_backend = OutputGraph.call_user_compiler

    @functools.wraps(call_backend)
    def call_user_compiler(output: Any, graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        flags = [isinstance(value, cls) for value in inputs]
        compiled = call_backend(output, graph, inputs)
        return adapt(compiled, graph, flags) if any(flags) else compiled

    for traces_numpy in (False, True):
        VariableBuilder._type_dispatch_impl(traces_numpy)[cls] = wrap_input
    OutputGraph.call_user_compiler = call_user_compiler  # type: ignore[method-assign,assignment]


def restore_subclass_dispatch(cls: Any) -> None:
    """Older torch sends a DTensor subclass to stock code, past its ``__torch_dispatch__``.

    That happens when autograd saves a tensor. Stock code has no cached answer for our placements,
    and the step that it takes then may return the op's result.
    """
    from torch.distributed.tensor._dispatch import OpDispatcher

    name = "_propagate_op_sharding_dispatch_slow_path"
    if torch.__version__ >= "2.13" or not hasattr(OpDispatcher, name):
        return
    propagate = getattr(OpDispatcher, name)

    @functools.wraps(propagate)
    def slow_path(self: Any, op: Any, args: Any, kwargs: Any, *rest: Any, **options: Any) -> Any:
        if any(isinstance(arg, cls) for arg in args):
            return cls.__torch_dispatch__(op, (cls,), args, kwargs)
        return propagate(self, op, args, kwargs, *rest, **options)

    setattr(OpDispatcher, name, slow_path)


def tracing_shards() -> bool:
    """Whether Dynamo has come across a sharded input of the graph that it is tracing."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return hasattr(InstructionTranslator.current_tx().output, _STAND_INS)


def route_flex_attention(sharded_type: type, on_shards: Callable[..., Any]) -> None:
    """Sends calls of flex_attention that may have sharded inputs to ``on_shards``.

    flex_attention has no override hook, and is often imported by name. So the function object stays
    and its code is replaced.
    """
    import inspect

    from torch.nn.attention import flex_attention as module

    function: Any = module.flex_attention
    original = copy_of(function, function.__globals__)
    has_sharded_inputs = torch.compiler.assume_constant_result(tracing_shards)

    def route(query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            # Reading `ndim` makes Dynamo look at the inputs, which it does lazily.
            ours = query.ndim + key.ndim + value.ndim and has_sharded_inputs()
        else:
            ours = any(isinstance(tensor, sharded_type) for tensor in (query, key, value))
        if ours:
            return on_shards(query, key, value, *args, **kwargs)
        return original(query, key, value, *args, **kwargs)

    def flex_attention(query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        return _dtensor_cp_route(query, key, value, *args, **kwargs)  # type: ignore[name-defined] # noqa: F821

    module._dtensor_cp_route = route  # type: ignore[attr-defined]
    function.__signature__ = inspect.signature(function)
    function.__code__ = flex_attention.__code__
    function.__defaults__ = function.__kwdefaults__ = None
