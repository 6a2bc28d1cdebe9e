"""Runs one forward and backward pass, and measures how far two such passes are apart."""

import copy
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from dtensor_cp._core.trees import tensors_in
from dtensor_cp._tensor.sharded import replicate

T = TypeVar("T")
LossFn = Callable[[Any], Tensor]

# Many models compute a norm, a softmax or the loss in fp32 whatever their dtype.
_TOLERANCES = {torch.float64: 1e-6, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
# A gradient that is zero in theory, as a key's bias has, is all rounding. So none counts as smaller
# than this share of the largest.
_GRADIENT_FLOOR = 1e-2
_MASKED = 1e4  # values from this size up that are the same in both runs stand in for infinity


@dataclass
class StepTensors:
    """A pass's results as plain tensors, by the names that the report gives them."""

    outputs: dict[str, Tensor]
    gradients: dict[str, Tensor]
    buffers: dict[str, Tensor]
    has_loss: bool

    def errors_from(self, expected: "StepTensors") -> dict[str, float]:
        floor = gradient_floor(expected.gradients.values())
        return {
            **errors_of(self.outputs, expected.outputs),
            **errors_of(self.gradients, expected.gradients, floor),
            **errors_of(self.buffers, expected.buffers),
        }


def copied(value: T, tensors: list[Tensor], mesh: DeviceMesh) -> T:
    """A deep copy, in which ``tensors`` are new leaves: `deepcopy` refuses a graph's results."""
    leaves = {id(t): t.detach().clone().requires_grad_(t.requires_grad) for t in tensors}
    return copy.deepcopy(value, {**leaves, id(mesh): mesh})


def run_step(
    model: nn.Module,
    call: tuple[tuple[Any, ...], dict[str, Any]],
    mesh: DeviceMesh,
    loss_fn: LossFn | None,
    after_forward: Callable[[], None] = lambda: None,
) -> StepTensors:
    args, kwargs = copied(call, tensors_in(call), mesh)
    leaves: dict[str, Tensor] = dict(model.named_parameters())
    leaves.update([*named_tensors("args", args), *named_tensors("kwargs", kwargs)])
    output = model(*args, **kwargs)
    after_forward()
    outputs = {name: replicate(tensor) for name, tensor in named_tensors("output", output)}
    if loss_fn is not None:
        outputs["loss"] = replicate(_checked(loss_fn(output)))
    if not outputs:
        raise ValueError(
            f"{type(model).__name__} returned no tensor, alone or in a list, tuple, dict or "
            "dataclass, so there is nothing to compare. Use Verifier(loss_fn=...) to take one out."
        )
    sources = [outputs["loss"]] if loss_fn else list(outputs.values())
    sources = [tensor for tensor in sources if tensor.requires_grad]
    losses = [tensor for tensor in sources if tensor.ndim == 0]
    sources = losses or sources
    gradients = {}
    if sources:
        torch.autograd.backward(sources, [_weights(x, seed) for seed, x in enumerate(sources)])
        gradients = {
            f"gradient of {name}": _gradient(leaf)
            for name, leaf in leaves.items()
            if leaf.requires_grad
        }
    buffers = {f"buffer {name}": replicate(b).detach() for name, b in model.named_buffers()}
    return StepTensors(
        {name: x.detach() for name, x in outputs.items()}, gradients, buffers, bool(losses)
    )


def named_tensors(name: str, tree: Any) -> Iterator[tuple[str, Tensor]]:
    """Each tensor in ``tree`` with its path. Numbers count too: they may come from ``item()``."""
    if isinstance(tree, Tensor):
        yield name, tree
    elif isinstance(tree, int | float):
        yield name, torch.tensor(tree, dtype=torch.float64 if isinstance(tree, float) else None)
    elif isinstance(tree, Mapping):
        for key, item in tree.items():
            yield from named_tensors(f"{name}[{key!r}]", item)
    elif isinstance(tree, list | tuple):
        for i, item in enumerate(tree):
            yield from named_tensors(f"{name}[{i}]", item)
    elif dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        for field in dataclasses.fields(tree):
            yield from named_tensors(f"{name}.{field.name}", getattr(tree, field.name, None))


def _checked(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor):
        raise TypeError(f"loss_fn must return a tensor, but returned a {type(loss).__name__}.")
    return loss


def _weights(source: Tensor, seed: int) -> Tensor:
    """The gradient that backward starts from."""
    # Random, since a plain sum has no gradient through a softmax, and hides tokens that swap.
    if source.ndim == 0:
        return torch.ones_like(source)
    return torch.randn(source.shape, generator=torch.Generator().manual_seed(seed)).to(source)


def _gradient(leaf: Tensor) -> Tensor:
    return torch.zeros_like(leaf) if leaf.grad is None else replicate(leaf.grad).to_dense()


def default_tolerance(tensors: Iterable[Tensor], device: str) -> float:
    """The tolerance of the coarsest arithmetic in use."""
    dtypes = {tensor.dtype.to_real() for tensor in tensors}
    if torch.is_autocast_enabled(device):
        dtypes.add(torch.get_autocast_dtype(device))
    uses_tf32 = device == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    if uses_tf32 and torch.float32 in dtypes:
        dtypes.add(torch.float16)  # which has as many digits
    known = (_TOLERANCES[dtype] for dtype in dtypes if dtype in _TOLERANCES)
    return max(known, default=_TOLERANCES[torch.float32])


def _largest(tensor: Tensor) -> float:
    """The largest finite magnitude."""
    if not tensor.numel():
        return 0.0
    return float(tensor.abs().nan_to_num(0, 0).max())


def gradient_floor(gradients: Iterable[Tensor]) -> float:
    return _GRADIENT_FLOOR * max(map(_largest, gradients), default=0)


def error_of(actual: Tensor | None, expected: Tensor | None, floor: float = 0) -> float:
    """The largest difference over the largest value. Integers and infinities must be equal."""
    if actual is None or expected is None:
        return 0.0 if actual is expected else math.inf
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return math.inf
    actual, expected = _widened(actual), _widened(expected)
    differs = (actual != expected) & ~(actual.isnan() & expected.isnan())
    if not differs.any():
        return 0.0
    if not (expected.is_floating_point() or expected.is_complex()):
        return math.inf
    scale = max(_largest(expected[differs | (expected.abs() < _MASKED)]), floor)
    if not scale:
        return math.inf
    error = float((actual[differs] - expected[differs]).abs().max()) / scale
    return math.inf if math.isnan(error) else error


def errors_of(
    actual: Mapping[str, Tensor], expected: Mapping[str, Tensor], floor: float = 0
) -> dict[str, float]:
    names = {**expected, **actual}
    return {name: error_of(actual.get(name), expected.get(name), floor) for name in names}


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor
