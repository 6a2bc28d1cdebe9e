"""Every private torch name that the library uses, and its patches to torch.

The patches are installed when the first sharded tensor is made, and have no effect on code that
has none: `route_flex_attention`, `trace_as_plain` and `restore_subclass_dispatch`.
"""

import functools
import types
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._C._dynamo import eval_frame
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack

_Function = TypeVar("_Function", bound=Callable[..., Any])
aten = torch.ops.aten

cpu_flash = aten._scaled_dot_product_flash_attention_for_cpu.default
cpu_flash_backward = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
cuda_flash = aten._scaled_dot_product_flash_attention.default
cuda_flash_backward = aten._scaled_dot_product_flash_attention_backward.default
cudnn_attention = aten._scaled_dot_product_cudnn_attention.default
cudnn_attention_backward = aten._scaled_dot_product_cudnn_attention_backward.default
efficient_attention = aten._scaled_dot_product_efficient_attention.default
efficient_attention_backward = aten._scaled_dot_product_efficient_attention_backward.default
is_any_true = aten._is_any_true.default
to_copy = aten._to_copy.default

without_subclass_overrides = torch._C.DisableTorchFunctionSubclass


def new_wrapper(
    cls: type, like: Tensor, shape: Sequence[int], strides: Sequence[int] | None
) -> Any:
    """An instance of a tensor subclass that has no storage of its own."""
    return Tensor._make_wrapper_subclass(  # type: ignore[attr-defined]
        cls, shape, strides=strides, dtype=like.dtype, device=like.device
    )


def dtensor_spec(mesh: DeviceMesh, placement: Placement, tensor: Tensor) -> DTensorSpec:
    return DTensorSpec(mesh, (placement,), TensorMeta(tensor.shape, tensor.stride(), tensor.dtype))


def local_data(stock: Any) -> Tensor:
    """A stock DTensor's local tensor, outside of autograd."""
    return stock._local_tensor


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def op_modes() -> tuple[bool, ...]:
    """The settings of this thread that an op's result depends on."""
    autocast = torch._C._is_any_autocast_enabled()
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast


def quick_apply(function: Any) -> Callable[..., Any]:
    """``function.apply``, less the microseconds that it spends on behalf of ``torch.func``."""
    direct = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    in_transform = torch._C._are_functorch_transforms_active
    return never_compiled(lambda *args: function.apply(*args) if in_transform() else direct(*args))


def in_function_forward() -> bool:
    """Unlike `no_grad`, a custom ``autograd.Function`` turns off forward-mode gradients too."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def is_view(tensor: Tensor) -> bool:
    """Whether autograd ties it to a base. A detached tensor shares memory, but is no view."""
    return tensor._is_view()


def version(tensor: Tensor) -> int:
    """Counts in-place changes. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def is_view_of(tensor: Tensor, base: Tensor) -> bool:
    return torch._C._is_alias_of(tensor, base)  # type: ignore[attr-defined]


def declared_writes(func: Any, args: Sequence[Any]) -> list[Any]:
    """The positional arguments that an operator's schema says it writes to."""
    declared = func._schema.arguments if isinstance(func, torch._ops.OpOverload) else ()
    return [arg for arg, formal in zip(args, declared, strict=False) if formal.is_write]


def mark_as_parameter(tensor: Any) -> None:
    """How an instance of a tensor subclass comes to count as an ``nn.Parameter``."""
    tensor._is_param = True


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def modules_within(root: nn.Module, skip: type | tuple[type, ...] = ()) -> list[nn.Module]:
    """As ``root.modules()``, less the subtrees of type ``skip``, and several times as fast."""
    found: dict[int, nn.Module] = {}
    pending: list[Any] = [root]
    while pending:
        module = pending.pop()
        if module is None or id(module) in found or (found and isinstance(module, skip)):
            continue
        found[id(module)] = module
        pending.extend(reversed(module._modules.values()))
    return list(found.values())


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks or module._forward_hooks)


def parameter_slots(module: nn.Module) -> dict[str, Any]:
    """A module's own parameters, in a dict that takes any tensor."""
    return module._parameters


def bookkeeping(function: _Function) -> _Function:
    """For a function whose tensors are cached: they outlive the modes of the first caller."""

    @functools.wraps(function)
    def wrapper(*args: Any) -> Any:
        with torch.inference_mode(False), _disable_current_modes():
            return function(*args)

    return wrapper  # type: ignore[return-value]


def outside_selective_checkpoint() -> AbstractContextManager[Any]:
    """For code that changes results in place: a selective checkpoint would keep and replay them."""
    modes = (type(mode).__module__ for mode in _get_current_dispatch_mode_stack())
    return _disable_current_modes() if "torch.utils.checkpoint" in modes else nullcontext()


def _copy_of(function: Any, namespace: dict[str, Any]) -> Any:
    code, defaults = function.__code__, function.__defaults__
    copy = types.FunctionType(code, namespace, None, defaults, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


@functools.cache
def body_of(function: Callable[..., Any]) -> Callable[..., Any]:
    """A Python function of torch's, less its first step of handing over to a subclass."""
    never = dict.fromkeys(("has_torch_function", "has_torch_function_variadic"), lambda *_: False)
    return _copy_of(function, {**function.__globals__, **never})


def never_compiled(function: _Function) -> _Function:
    """Keeps Dynamo from starting to trace in this function or below it. It costs nothing per call.

    Dynamo can still inline the function; what traced code may call needs `torch.compiler.disable`.
    """
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def fake_mode() -> FakeTensorMode:
    return FakeTensorMode()


def has_values(tensor: Tensor) -> bool:
    return not (tensor.is_meta or isinstance(tensor, FakeTensor))


def mark_size_dynamic(tensor: Tensor, dim: int) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


def is_higher_order(target: Any) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def is_checkpoint(target: Any) -> bool:
    return is_higher_order(target) and target.name() == "tag_activation_checkpoint"


def checkpoint_options(body: torch.fx.GraphModule) -> dict[str, Any]:
    """The arguments of a traced `checkpoint` that Dynamo keeps with its body."""
    context_fn = body.meta.get("_checkpoint_context_fn")
    return {} if context_fn is None else {"context_fn": context_fn}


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
    original = _copy_of(function, function.__globals__)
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
