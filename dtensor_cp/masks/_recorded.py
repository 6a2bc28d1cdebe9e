"""A flex ``score_mod`` or ``mask_mod``, recorded once as a list of torch calls.

Backward evaluates the function again, when its closure may point elsewhere. A recording does not
change, and it shows which tensors the function captured, so that they can get gradients. Two
closures that differ only in those tensors give equal programs, which share compiled code.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from dtensor_cp import _compat
from dtensor_cp._graphs import emit
from dtensor_cp._trees import map_tensors, tensors_in

_TO_PYTHON = {"item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__"}


@dataclass(frozen=True)
class _Value:
    """Stands for a tensor: an input, then a captured one, then a result, by its number."""

    number: int


class _Step(NamedTuple):
    func: Callable[..., Any]
    args: Any
    kwargs: dict[str, Any]
    results: int | None  # None for one tensor, else the length of a tuple of them


@dataclass(frozen=True)
class Program:
    text: str  # says all that the other fields do, and unlike them can be hashed
    inputs: int = field(compare=False)
    steps: tuple[_Step, ...] = field(compare=False)
    result: int = field(compare=False)

    @property
    def function(self) -> Callable[..., Tensor]:
        """Takes the function's own arguments, then the captured tensors."""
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


class RecordedMod(NamedTuple):
    program: Program
    captured: list[Tensor]


def record(
    mod: Callable[..., Tensor],
    device: torch.device,
    resolve: Callable[[Tensor], Tensor],
    score_dtype: torch.dtype | None = None,
) -> RecordedMod:
    """Records ``mod(b, h, q_idx, kv_idx)``, or ``mod(score, ...)`` if given a ``score_dtype``.

    ``resolve`` turns each captured tensor into the plain one to use in its place.
    """
    inputs = [t.detach() for t in torch.zeros(4, dtype=torch.int64, device=device).unbind()]
    if score_dtype is not None:
        inputs.insert(0, torch.zeros((), dtype=score_dtype, device=device))
    # The trial run belongs to no graph: what it would save must not count in a checkpoint.
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):  # noqa: SIM117
        with _Recorder(inputs, resolve) as recorder:
            result = mod(*inputs)
    result = recorder.known(torch.as_tensor(result, device=device))
    if result.ndim:
        raise ValueError(
            "A score_mod or mask_mod gets scalars and must return one, but this one returned "
            f"shape {tuple(result.shape)}. Index each captured tensor in all of its dimensions."
        )

    captured = [resolved for _, resolved in recorder.captured.values()]
    numbers = {id(tensor): i for i, tensor in enumerate(inputs + captured)}
    made, steps = len(inputs) + len(captured), []
    for func, arguments, returned in recorder.calls:
        args, kwargs = map_tensors(lambda tensor: _Value(numbers[id(tensor)]), arguments)
        results = tensors_in(returned)
        numbers.update((id(tensor), made + i) for i, tensor in enumerate(results))
        made += len(results)
        steps.append(
            _Step(func, args, kwargs, None if isinstance(returned, Tensor) else len(results))
        )
    parts = len(inputs) + len(captured), tuple(steps), numbers[id(result)]
    return RecordedMod(Program(repr(parts), *parts), captured)


@lru_cache(maxsize=64)
def _as_function(program: Program) -> Callable[..., Tensor]:
    graph = fx.Graph()
    values = [graph.placeholder(f"input_{i}") for i in range(program.inputs)]

    def filled(argument: Any) -> Any:
        return values[argument.number] if isinstance(argument, _Value) else argument

    for func, args, kwargs, results in program.steps:
        node = emit(graph, func, *fx.node.map_aggregate((args, kwargs), filled))
        items = (graph.call_function(operator.getitem, (node, i)) for i in range(results or 0))
        values += [node] if results is None else items
    graph.output(values[program.result])
    return fx.GraphModule(torch.nn.Module(), graph).forward


class _Recorder(TorchFunctionMode):
    def __init__(self, inputs: list[Tensor], resolve: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.calls: list[tuple[Any, Any, Any]] = []
        self.captured: dict[int, tuple[Tensor, Tensor]] = {}
        self._resolve = resolve
        self._made = set(map(id, inputs))
        self._differentiable = inputs[0].is_floating_point() and torch.is_grad_enabled()
        self._varying = set(self._made)

    def known(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self._made:
            return tensor
        if id(tensor) not in self.captured:
            self.captured[id(tensor)] = tensor, self._resolve(tensor)
        return self.captured[id(tensor)][1]

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs = arguments = map_tensors(self.known, (args, kwargs or {}))
        varies = any(id(tensor) in self._varying for tensor in tensors_in(arguments))
        if (varies and func.__name__ in _TO_PYTHON) or _slices_by_tensors(args):
            raise ValueError(
                "A score_mod or mask_mod turned a score or an index into a Python value, as `if`, "
                "`and`, `or` and slices do. Use torch.where, & and | instead."
            )
        result = _tried(func, args, kwargs)
        results = tensors_in(result)
        if not varies and len(results) == 1 and not tensors_in(arguments):
            return result  # made from Python data, which may not print exactly: so it is captured
        if results or func is Tensor.__setitem__:
            self.calls.append((func, arguments, result))
            self._made.update(map(id, results))
            self._varying.update(map(id, results if varies else ()))
        if self._differentiable and results and not torch.is_grad_enabled():
            return map_tensors(lambda t: self._detached(t, varies), result)
        return result

    def _detached(self, tensor: Tensor, varies: bool) -> Tensor:
        """A program has no grad mode of its own."""
        if _compat.in_function_forward():
            raise NotImplementedError(
                "A score_mod cannot call a custom autograd.Function. Write it with torch ops."
            )
        result = tensor.detach()
        self.calls.append((Tensor.detach, ((tensor,), {}), result))
        self._made.add(id(result))
        self._varying.update([id(result)] * varies)
        return result


def _tried(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """torch reads a scalar index on the host, which would wait for a GPU. Any index will do."""

    def on_host(index: Tensor) -> Any:
        return index if index.is_cpu or index.ndim or index.dtype == torch.bool else 0

    if func is Tensor.__getitem__:
        return func(args[0], map_tensors(on_host, args[1]))
    return func(*args, **kwargs)


def _slices_by_tensors(args: Any) -> bool:
    if isinstance(args, slice):
        return bool(tensors_in([args.start, args.stop, args.step]))
    return isinstance(args, (list, tuple)) and any(map(_slices_by_tensors, args))
