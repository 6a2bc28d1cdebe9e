"""A flex ``score_mod`` or ``mask_mod``, recorded once as a list of torch calls.

Backward evaluates the function again, when its closure may point elsewhere. A recording does not
change, and it shows which tensors the function captured, so that they can get gradients.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dtensor_cp._runs import Runs, as_index
from dtensor_cp._trees import map_tensors, tensors_in

_TO_PYTHON = {"item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__"}


@dataclass
class _Call:
    func: Callable[..., Any]
    arguments: tuple[Any, Any]
    results: list[Tensor]


class RecordedMod:
    """Records ``mod(b, h, q_idx, kv_idx)``, or ``mod(score, ...)`` if given a ``score_dtype``.

    ``resolve`` turns each captured tensor into the plain one to use in its place.
    """

    def __init__(
        self,
        mod: Callable[..., Tensor],
        device: torch.device,
        resolve: Callable[[Tensor], Tensor],
        score_dtype: torch.dtype | None = None,
    ) -> None:
        self._inputs = [torch.zeros((), dtype=torch.int64, device=device) for _ in range(4)]
        if score_dtype is not None:
            self._inputs.insert(0, torch.zeros((), dtype=score_dtype, device=device))
        with _Recorder(self._inputs, resolve) as recorder:
            result = mod(*self._inputs)
        self._result = recorder.known(torch.as_tensor(result, device=device))
        self._calls = recorder.calls
        self.captured = [resolved for _, resolved in recorder.captured.values()]

    def evaluate(
        self,
        batch: int,
        heads: int,
        rows: Runs,
        keys: Runs,
        scores: Tensor | None = None,
        captured: Sequence[Tensor] | None = None,
        first_batch: int = 0,
    ) -> Tensor:
        """The value at every ``[batch, heads, rows, keys]``; ``captured`` stands in for ours."""
        device = self._inputs[0].device
        batches = ((first_batch, first_batch + batch),)
        indices = [as_index(runs, device) for runs in (batches, ((0, heads),), rows, keys)]

        def function(*inputs: Tensor) -> Tensor:
            return self._replay([*inputs, *(self.captured if captured is None else captured)])

        leading = [] if scores is None else [scores]
        for axis in reversed(range(4)):
            in_dims = [0] * len(leading) + [0 if i == axis else None for i in range(4)]
            function = torch.vmap(function, tuple(in_dims))
        return function(*leading, *indices)

    def _replay(self, inputs: list[Tensor]) -> Tensor:
        values = dict(zip(map(id, self._inputs + self.captured), inputs, strict=True))
        for call in self._calls:
            args, kwargs = map_tensors(lambda tensor: values[id(tensor)], call.arguments)
            results = tensors_in(call.func(*args, **kwargs))
            values.update(zip(map(id, call.results), results, strict=True))
        return values[id(self._result)]


class _Recorder(TorchFunctionMode):
    def __init__(self, inputs: list[Tensor], resolve: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self.captured: dict[int, tuple[Tensor, Tensor]] = {}
        self._resolve = resolve
        self._made = set(map(id, inputs))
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
        if varies and func.__name__ in _TO_PYTHON:
            raise ValueError(
                "A score_mod or mask_mod turned a score or an index into a Python value, as `if`, "
                "`and` and `or` do. Use torch.where, & and | instead."
            )
        result = func(*args, **kwargs)
        results = tensors_in(result)
        if results or func is Tensor.__setitem__:
            self.calls.append(_Call(func, arguments, results))
            self._made.update(map(id, results))
            self._varying.update(map(id, results if varies else ()))
        return result
