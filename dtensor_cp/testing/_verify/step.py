"""One forward and backward pass on copies of a model and its inputs, and all that it gives."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from dtensor_cp._core.trees import tensors_in
from dtensor_cp._tensor.sharded import replicate
from dtensor_cp.testing._verify.errors import errors_of, gradient_floor

T = TypeVar("T")
LossFn = Callable[[Any], Tensor]


@dataclass
class Step:
    """Whole tensors, by the names that the report gives them."""

    outputs: dict[str, Tensor]
    gradients: dict[str, Tensor]
    buffers: dict[str, Tensor]
    has_loss: bool

    def errors_from(self, expected: "Step") -> dict[str, float]:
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
) -> Step:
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
    return Step({name: x.detach() for name, x in outputs.items()}, gradients, buffers, bool(losses))


def named_tensors(name: str, tree: Any) -> Iterator[tuple[str, Tensor]]:
    """A Python number counts too: it may come from ``item()``."""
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
    """Random, since a plain sum has no gradient through a softmax, and hides tokens that swap."""
    if source.ndim == 0:
        return torch.ones_like(source)
    return torch.randn(source.shape, generator=torch.Generator().manual_seed(seed)).to(source)


def _gradient(leaf: Tensor) -> Tensor:
    return torch.zeros_like(leaf) if leaf.grad is None else replicate(leaf.grad).to_dense()
