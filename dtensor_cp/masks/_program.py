"""A list of torch calls that can be compared, hashed and run again."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from dtensor_cp._core.calls import emit


@dataclass(frozen=True)
class Value:
    """Stands for a tensor: an input, then a captured one, then a result, by its number."""

    number: int


class RecordedCall(NamedTuple):
    func: Callable[..., Any]
    args: Any
    kwargs: dict[str, Any]
    results: int | None  # None for one tensor, else the length of a tuple of them


@dataclass(frozen=True)
class Program:
    text: str  # says all that the other fields do, and unlike them can be hashed
    inputs: int = field(compare=False, repr=False)
    steps: tuple[RecordedCall, ...] = field(compare=False, repr=False)
    result: Any = field(compare=False, repr=False)  # a `Value`, or a tuple of them and None

    @property
    def function(self) -> Callable[..., Any]:
        """The program as a function of its own arguments, and then of the captured tensors."""
        return _as_function(self)

    def __call__(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)

    def evaluate(
        self, indices: Sequence[Tensor], captured: Sequence[Tensor], scores: Tensor | None = None
    ) -> Tensor:
        """The value at every combination of the four 1-D ``indices``: batch, head, row and key."""

        def function(*inputs: Tensor) -> Tensor:
            return self.function(*inputs, *captured)

        leading = [] if scores is None else [scores]
        for axis in reversed(range(4)):
            in_dims = [0] * len(leading) + [0 if i == axis else None for i in range(4)]
            function = torch.vmap(function, tuple(in_dims))
        # Copies, since the function may change its arguments in place.
        return function(*(tensor.clone() for tensor in (*leading, *indices)))


@lru_cache(maxsize=64)
def _as_function(program: Program) -> Callable[..., Any]:
    graph = fx.Graph()
    values = [graph.placeholder(f"input_{i}") for i in range(program.inputs)]

    def filled(argument: Any) -> Any:
        return values[argument.number] if isinstance(argument, Value) else argument

    for func, args, kwargs, results in program.steps:
        node = emit(graph, func, *fx.node.map_aggregate((args, kwargs), filled))
        items = (graph.call_function(operator.getitem, (node, i)) for i in range(results or 0))
        values += [node] if results is None else items
    graph.output(fx.node.map_aggregate(program.result, filled))
    return fx.GraphModule(torch.nn.Module(), graph).forward


@dataclass(frozen=True)
class CustomFunction:
    """The step for a custom ``autograd.Function``. It gives a tuple of tensors."""

    forward: Program
    backward: Program  # takes the results' gradients first, and computes the forward again

    __name__ = "custom_function"  # for FX

    def __call__(self, *operands: Tensor) -> tuple[Tensor, ...]:
        return _Custom.apply(self, *operands)


class _Custom(torch.autograd.Function):
    """Runs a `CustomFunction` in the form that ``vmap`` and ``vjp`` need, as a user's may not."""

    generate_vmap_rule = True

    @staticmethod
    def forward(step: CustomFunction, *operands: Tensor) -> tuple[Tensor, ...]:
        return step.forward.function(*operands)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.step = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        found = ctx.step.backward.function(*grads, *(operands := ctx.saved_tensors))
        return None, *found, *[None] * (len(operands) - len(found))
