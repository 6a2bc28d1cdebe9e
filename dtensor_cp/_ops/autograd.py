"""Ops that concern the wrapper and not its values: metadata and autograd. See Note [Two graphs]."""

import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._core.calls import op_name, ops
from dtensor_cp._memory.deferred import DeferredLogits, always_passed, gradient_holder
from dtensor_cp._tensor.grids import PatchTensor, settled
from dtensor_cp._tensor.sharded import (
    HANDLERS,
    Sharded,
    ShardedDTensor,
    bypassing_shard,
    replicate,
    shard_as,
    shard_of,
    wrap,
)


def _on_wrapper(func: Any, *args: Any, **kwargs: Any) -> Any:
    with _compat.without_subclass_overrides():
        return func(*args, **kwargs)


def _on_shard(func: Any, x: Sharded, *args: Any, **kwargs: Any) -> Any:
    return func(x._shard, *args, **kwargs)


def _on_empty_tensors(func: Any, *args: Any) -> Any:
    """For questions that the dtypes and numbers of dimensions answer."""
    return func(*(a._shard.new_empty([0] * a.ndim) if isinstance(a, Sharded) else a for a in args))


def _running_function() -> str | None:
    """The name of the custom ``autograd.Function`` whose forward is running."""
    running = {frame.f_code for frame, _ in traceback.walk_stack(None)}
    classes: list[Any] = [torch.autograd.Function]
    for cls in classes:
        if getattr(cls.forward, "__code__", None) in running:
            return cls.__name__
        classes += cls.__subclasses__()
    return None


def _refused(func: Any, *args: Any, **kwargs: Any) -> Any:
    name = func.__self__.__name__ if func.__name__ == "__set__" else op_name(func)
    if name == "data_ptr" and (function := _running_function()) is not None:
        raise NotImplementedError(
            f"{function} passes a sharded tensor's `data_ptr` to a kernel of its own. If that "
            "treats each token alone, call it through dtensor_cp.token_wise; if each head, through "
            "dtensor_cp.head_wise."
        )
    raise NotImplementedError(
        f"`{name}` works on a tensor's memory or changes its shape in place, which a sharded "
        "tensor does not support. Use an out-of-place op, or `.to_local()` or `.full_tensor()`."
    )


def _as_gradient_of(x: Sharded, grad: Tensor | None, is_shard: bool) -> Tensor | None:
    """A gradient as users see it. See Note [Gradients are not DTensors]."""
    if grad is None:
        return None
    shard = grad if is_shard else shard_as(grad, x._split, x._context)
    if shard.requires_grad and torch.is_grad_enabled():
        return wrap(shard, x._split, x._context)
    return ShardedDTensor(shard, x._split, x._context, None)


def _retaining(x: Sharded, watch: bool = True) -> Tensor:
    shard = bypassing_shard(x)
    return x if shard is None else gradient_holder(shard, watch)


def _retain_grad(func: Any, x: Sharded) -> None:
    # On both, since an in-place op may change which of the two the gradient passes.
    _on_wrapper(func, x)
    _on_wrapper(func, _retaining(x))


def _get_grad(func: Any, x: Sharded) -> Tensor | None:
    holder = _retaining(x, watch=False)
    return _as_gradient_of(x, _on_wrapper(func, holder), holder is not x)


def _set_grad(func: Any, x: Tensor, grad: Tensor | None) -> None:
    if not isinstance(x, Sharded):
        return func(x, grad if grad is None else replicate(grad))
    holder = _retaining(x)
    if grad is not None:
        grad = shard_as(grad, x._split, x._context)
        grad = Sharded(grad, x._split, x._context, None) if holder is x else grad
    return _on_wrapper(func, holder, grad)


def _register_hook(func: Any, x: Sharded, hook: Callable[[Any], Any]) -> Any:
    # FSDP2 wants to know when backward arrives, and not with what.
    is_fsdp = str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp.")
    if is_fsdp and type(shard := bypassing_shard(x)) is DeferredLogits:
        return _on_wrapper(func, always_passed(shard), hook)
    holder = _retaining(x)
    is_shard = holder is not x
    # The hook must not keep the tensor alive, so it holds an empty one that is placed alike.
    like = Sharded(x._shard.new_empty([0] * x.ndim), x._split, x._context, None)

    def on_gradient(grad: Tensor | None) -> Tensor | None:
        changed = hook(_as_gradient_of(like, grad, is_shard))
        if changed is None:
            return None
        shard = shard_as(changed, like._split, like._context)
        return shard if is_shard else wrap(shard, like._split, like._context)

    return _on_wrapper(func, holder, on_gradient)


def _listed(values: Any) -> list[Any]:
    return list(values) if isinstance(values, Sequence) else [values]


def _roots(outputs: Any, grads: Any) -> tuple[list[Any], list[Any]]:
    """The shards that backward starts from, and their gradients."""
    outputs = [settled(x) if isinstance(x, PatchTensor) else x for x in _listed(outputs)]
    roots, root_grads = [], []
    for x, grad in zip(
        outputs, [None] * len(outputs) if grads is None else _listed(grads), strict=True
    ):
        if isinstance(x, Sharded):
            if grad is None and x.numel() != 1:
                raise RuntimeError(
                    "A tensor of several elements needs a gradient to start backward."
                )
            if grad is not None and grad.shape != x.shape:
                raise RuntimeError(
                    f"The gradient has shape {tuple(grad.shape)}, not {tuple(x.shape)}."
                )
            grad = shard_as(torch.ones_like(x) if grad is None else grad, x._split, x._context)
            with torch.enable_grad():  # a reentrant checkpoint calls backward without it
                x = shard_of(x)
        roots.append(x)
        root_grads.append(grad if grad is None else replicate(grad))
    return roots, root_grads


def _in_graph(inputs: Any) -> list[Any]:
    return [x.in_graph() if isinstance(x, PatchTensor) else x for x in _listed(inputs)]


def _holders(inputs: Any) -> list[Any]:
    return [_retaining(x) if isinstance(x, Sharded) else x for x in _in_graph(inputs)]


def _backward(
    func: Any, tensors: Any, grad_tensors: Any = None, inputs: Any = None, **options: Any
) -> None:
    holders = _holders(inputs) if inputs else None
    _compat.body_of(torch.autograd.backward)(
        *_roots(tensors, grad_tensors), inputs=holders, **options
    )


def _tensor_backward(func: Any, x: Tensor, gradient: Any = None, **options: Any) -> None:
    _backward(func, x, gradient, **options)


def _grad(func: Any, outputs: Any, inputs: Any, grad_outputs: Any = None, **options: Any) -> Any:
    if options.get("is_grads_batched"):
        raise NotImplementedError("is_grads_batched is not supported. Loop over the gradients.")
    roots, root_grads = _roots(outputs, grad_outputs)
    holders = _holders(inputs)
    grads = _compat.body_of(torch.autograd.grad)(roots, holders, root_grads, **options)
    grads = [
        _as_gradient_of(x, grad, holder is not x) if isinstance(x, Sharded) else grad
        for x, holder, grad in zip(_in_graph(inputs), holders, grads, strict=True)
    ]
    return tuple(
        grad.reshape(x.shape) if isinstance(x, PatchTensor) and grad is not None else grad
        for x, grad in zip(_listed(inputs), grads, strict=True)
    )


_OF_WRAPPER = """
    size dim ndimension numel nelement stride storage_offset element_size is_contiguous dim_order
    is_floating_point is_complex is_signed is_inference is_same_size get_device __len__ __hash__
    __dir__ requires_grad_ detach_ register_post_accumulate_grad_hook untyped_storage _is_view
"""  # A wrapper's storage is empty, and raises if it is read.
_OF_SHARD = "is_conj is_neg is_pinned is_shared record_stream"
_OF_MEMORY = """
    data_ptr storage set_ resize_ resize_as_ as_strided_ squeeze_ unsqueeze_ transpose_ t_ swapaxes_
    swapdims_ share_memory_ __dlpack__ as_subclass
"""
HANDLERS |= dict.fromkeys(ops(_OF_WRAPPER), _on_wrapper)
HANDLERS |= dict.fromkeys(ops(_OF_SHARD), _on_shard)
HANDLERS |= dict.fromkeys(ops(_OF_MEMORY), _refused)
HANDLERS |= {
    Tensor.retain_grad: _retain_grad,
    Tensor.data.__set__: _refused,  # type: ignore[attr-defined]
    Tensor.grad.__get__: _get_grad,  # type: ignore[union-attr]
    Tensor.grad.__set__: _set_grad,  # type: ignore[union-attr]
    Tensor.register_hook: _register_hook,
    Tensor.backward: _tensor_backward,
    torch.autograd.backward: _backward,
    torch.autograd.grad: _grad,
    torch.result_type: _on_empty_tensors,
}
