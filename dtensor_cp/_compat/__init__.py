"""The private torch names that many modules use. The others lie in files beside this one."""

import functools
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._C._dynamo import eval_frame
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.autograd.function import _SingleLevelFunction
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack

_Function = TypeVar("_Function", bound=Callable[..., Any])
aten = torch.ops.aten

cpu_flash = aten._scaled_dot_product_flash_attention_for_cpu.default
cpu_flash_backward = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
cuda_flash = aten._scaled_dot_product_flash_attention.default
cudnn_attention = aten._scaled_dot_product_cudnn_attention.default
cudnn_attention_backward = aten._scaled_dot_product_cudnn_attention_backward.default
efficient_attention = aten._scaled_dot_product_efficient_attention.default
efficient_attention_backward = aten._scaled_dot_product_efficient_attention_backward.default
is_any_true = aten._is_any_true.default
pad_sequence = torch._C._nn.pad_sequence
to_copy = aten._to_copy.default

without_subclass_overrides = torch._C.DisableTorchFunctionSubclass
are_overrides_on = torch._C._is_torch_function_enabled
has_function_modes = torch._C._is_torch_function_mode_enabled
in_transform = torch._C._are_functorch_transforms_active
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
assert_on_device = torch._assert_async
has_dispatch_modes = torch._C._len_torch_dispatch_stack
without_modes = _disable_current_modes
make_wrapper: Any = Tensor._make_wrapper_subclass
_STRIDED = torch.strided
_NOTHING = nullcontext()


def new_wrapper(
    cls: type,
    shape: Sequence[int],
    strides: Sequence[int] | None,
    dtype: torch.dtype,
    device: torch.device,
) -> Any:
    """An instance of a tensor subclass that has no storage of its own."""
    return make_wrapper(cls, shape, strides, None, None, dtype, _STRIDED, device)


def dtensor_spec(mesh: DeviceMesh, placement: Placement, tensor: Tensor) -> DTensorSpec:
    return DTensorSpec(mesh, (placement,), TensorMeta(tensor.shape, tensor.stride(), tensor.dtype))


def local_data(stock: Any) -> Tensor:
    """A stock DTensor's local tensor, outside of autograd."""
    return stock._local_tensor


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def direct_apply(function: Any) -> Callable[..., Any]:
    """``function.apply`` with no Python in between. It must not be called `in_transform`."""
    return super(_SingleLevelFunction, function).apply  # type: ignore[misc]


def quick_apply(function: Any) -> Callable[..., Any]:
    """``function.apply``, less the microseconds that it spends on behalf of ``torch.func``."""
    direct = direct_apply(function)
    return never_compiled(lambda *args: function.apply(*args) if in_transform() else direct(*args))


def in_function_forward() -> bool:
    """Whether a custom ``autograd.Function`` is running its forward pass.

    Unlike `no_grad`, a custom ``autograd.Function`` turns off forward-mode gradients too.
    """
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def is_view(tensor: Tensor) -> bool:
    """Whether autograd ties it to a base. A detached tensor shares memory, but is no view."""
    return tensor._base is not None


def base_of(tensor: Tensor) -> Tensor:
    """The tensor whose history changes when this one is changed in place."""
    return tensor if tensor._base is None else tensor._base


def version(tensor: Tensor) -> int:
    """Counts in-place changes. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def is_view_of(tensor: Tensor, base: Tensor) -> bool:
    return torch._C._is_alias_of(tensor, base)  # type: ignore[attr-defined]


def is_unused(storage: torch.UntypedStorage) -> bool:
    """Whether no tensor uses this storage."""
    return torch._C._storage_Use_Count(storage._cdata) == 1


def declared_writes(func: Any, args: Sequence[Any]) -> list[Any]:
    """The positional arguments that an operator's schema says it writes to."""
    declared = func._schema.arguments if isinstance(func, torch._ops.OpOverload) else ()
    return [arg for arg, formal in zip(args, declared, strict=False) if formal.is_write]


def mark_as_parameter(tensor: Any) -> None:
    """Makes an instance of a tensor subclass count as an ``nn.Parameter``."""
    tensor._is_param = True


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def modules_within(root: nn.Module, skip: type | tuple[type, ...] = ()) -> list[nn.Module]:
    """As ``root.modules()``, less the subtrees of type ``skip``, and several times as fast."""
    found: dict[int, nn.Module] = {}
    pending: list[Any] = [root]
    while pending:
        module = pending.pop()
        if module is None or id(module) in found or (skip and found and isinstance(module, skip)):
            continue
        found[id(module)] = module
        if children := module._modules:
            pending += reversed(children.values())
    return list(found.values())


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks or module._forward_hooks)


def parameter_slots(module: nn.Module) -> dict[str, Any]:
    """A module's own parameters, in a dict that takes any tensor."""
    return module._parameters


def tensor_slots(module: nn.Module) -> tuple[dict[str, Any], ...]:
    return module._parameters, module._buffers


def outside_modes(function: _Function) -> _Function:
    """Runs a function outside dispatch and inference modes, since its tensors are cached."""

    @functools.wraps(function)
    def wrapper(*args: Any) -> Any:
        with torch.inference_mode(False), _disable_current_modes():
            return function(*args)

    return wrapper  # type: ignore[return-value]


def outside_selective_checkpoint() -> AbstractContextManager[Any]:
    """Hides a block from a selective checkpoint, which would replay what it changes in place."""
    if not has_dispatch_modes():
        return _NOTHING
    modes = (type(mode).__module__ for mode in _get_current_dispatch_mode_stack())
    return _disable_current_modes() if "torch.utils.checkpoint" in modes else _NOTHING


def has_saved_tensor_hooks() -> bool:
    return current_saved_tensor_hooks() is not None


def current_saved_tensor_hooks() -> tuple[Any, Any] | None:
    """The pack and unpack hooks that are in force."""
    autograd: Any = torch._C._autograd
    return autograd._top_saved_tensors_default_hooks(True)


@contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    autograd: Any = torch._C._autograd
    with ExitStack() as restore:
        while hooks := autograd._top_saved_tensors_default_hooks(True):
            autograd._pop_saved_tensors_default_hooks()
            restore.callback(autograd._push_saved_tensors_default_hooks, *hooks)
        yield


def copy_of(function: Any, namespace: dict[str, Any]) -> Any:
    """A copy of a Python function, with other globals."""
    code, defaults = function.__code__, function.__defaults__
    copy = types.FunctionType(code, namespace, None, defaults, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


@functools.cache
def body_of(function: Callable[..., Any]) -> Callable[..., Any]:
    """A Python function of torch's, less its first step of handing over to a subclass."""
    checks = "has_torch_function", "has_torch_function_unary", "has_torch_function_variadic"
    never = dict.fromkeys(checks, lambda *_: False)
    return copy_of(function, {**function.__globals__, **never})


def never_compiled(function: _Function) -> _Function:
    """Keeps Dynamo from starting to trace in this function or below it. It costs nothing per call.

    Dynamo can still inline the function; what traced code may call needs `torch.compiler.disable`.
    """
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def skipped_by_dynamo(function: _Function) -> _Function:
    """As `never_compiled`, but what the function calls is compiled as ever."""
    actions = eval_frame._FrameAction.SKIP, eval_frame._FrameAction.DEFAULT
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(*actions))
    return function


def fake_mode() -> FakeTensorMode:
    return FakeTensorMode()


def has_values(tensor: Tensor) -> bool:
    return not (tensor.is_meta or isinstance(tensor, FakeTensor))


def simulated_device(tensor: Tensor) -> str | None:
    """The type of device that a fake tensor stands for, if it belongs to a `Simulation`."""
    is_fake = type(tensor) is FakeTensor
    return getattr(tensor.fake_mode, "_dtensor_cp_stands_for", None) if is_fake else None  # type: ignore[attr-defined]


def is_ordinary(tensor: Tensor) -> bool:
    """Whether it is dense, and of no class with ops of its own, as a quantized weight is."""
    return type(tensor) in (Tensor, nn.Parameter, FakeTensor) and tensor.layout is _STRIDED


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
