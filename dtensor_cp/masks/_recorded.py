"""A flex ``score_mod`` or ``mask_mod``, recorded once as a list of torch calls.

Backward evaluates the function again, when its closure may point elsewhere. A recording does not
change, and it shows which tensors the function captured, so that they can get gradients. Two
closures that differ only in those tensors give equal programs, which share compiled code.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dtensor_cp._compat import functions
from dtensor_cp._core.trees import map_tensors, tensors_in
from dtensor_cp.masks._program import CustomFunction, Program, RecordedCall, Value

_TO_PYTHON = {"item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__"}
_OUTSIDE_TORCH = (
    "A score_mod or mask_mod computes outside torch's ops, as a kernel of its own does. Use "
    "torch's ops, or register the kernel with torch.library.custom_op."
)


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
    recorder = _ModRecorder(inputs, inputs, resolve)
    recorder.is_differentiable = score_dtype is not None and torch.is_grad_enabled()
    # The trial run belongs to no graph: what it would save must not count in a checkpoint.
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach), recorder.active():
        result = mod(*inputs)
    result = recorder.known(torch.as_tensor(result, device=device))
    if result.ndim:
        raise ValueError(
            "A score_mod or mask_mod gets scalars and must return one, but this one returned "
            f"shape {tuple(result.shape)}. Index each captured tensor in all of its dimensions."
        )
    return RecordedMod(recorder.program(inputs, recorder.calls, result), recorder.captured)


class _ModRecorder(TorchFunctionMode):
    def __init__(
        self, inputs: list[Tensor], varying: list[Tensor], resolve: Callable[[Tensor], Tensor]
    ) -> None:
        """``varying`` are the inputs that differ from one pair of tokens to the next."""
        super().__init__()
        self.calls: list[tuple[Any, Any, Any]] = []
        self.is_differentiable = self._is_paused = False
        self._captured: dict[tuple[int, bool], tuple[Tensor, Tensor]] = {}
        self._constants: list[Tensor] = []
        self._resolve = resolve
        self._made, self._varying = set(map(id, inputs)), set(map(id, varying))

    @property
    def captured(self) -> list[Tensor]:
        return [resolved for _, resolved in self._captured.values()]

    def known(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self._made:
            return tensor
        key = id(tensor), torch.is_grad_enabled()  # what is resolved without grad has no history
        if key not in self._captured:
            self._captured[key] = tensor, self._resolve(tensor)
        return self._captured[key][1]

    def program(self, inputs: list[Tensor], calls: list[Any], result: Any) -> Program:
        given = inputs + self.captured
        numbers = {id(tensor): i for i, tensor in enumerate(given)}

        def numbered(tree: Any) -> Any:
            return map_tensors(lambda tensor: Value(numbers[id(tensor)]), tree)

        made, steps = len(given), []
        for func, arguments, returned in calls:
            (args, kwargs), results = numbered(arguments), tensors_in(returned)
            numbers.update((id(tensor), made + i) for i, tensor in enumerate(results))
            made += len(results)
            count = None if isinstance(returned, Tensor) else len(results)
            steps.append(RecordedCall(func, args, kwargs, count))
        parts = len(given), tuple(steps), numbered(result)
        return Program(repr(parts), *parts)

    @contextmanager
    def active(self) -> Iterator[None]:
        with self, functions.applied_by(self._apply):
            yield

    @contextmanager
    def _paused(self) -> Iterator[None]:
        self._is_paused = True
        with functions.applied_by(None):
            try:
                yield
            finally:
                self._is_paused = False

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if self._is_paused:
            return func(*args, **kwargs or {})
        with self._paused():
            return self._call(func, *map_tensors(self.known, (args, kwargs or {})))

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        operands = tensors_in((args, kwargs))
        varies = self._varies(operands)
        if (varies and func.__name__ in _TO_PYTHON) or _slices_by_tensors(args):
            raise ValueError(
                "A score_mod or mask_mod turned a score or an index into a Python value, as `if`, "
                "`and`, `or` and slices do. Use torch.where, & and | instead."
            )
        if varies and func.__name__ == "data_ptr":
            raise NotImplementedError(_OUTSIDE_TORCH)
        result = _tried(func, args, kwargs)
        results = tensors_in(result)
        if len(results) == 1 and not operands:
            self._constants += results
            return result  # made from Python data, which may not print exactly: so it is captured
        # An op that returns nothing writes to an argument.
        writes = varies and result is None and func.__name__ not in ("__get__", "__set__")
        if results or writes or func is Tensor.__setitem__:
            self._note(func, args, kwargs, result)
        if self.is_differentiable and not torch.is_grad_enabled():  # a program has no grad mode
            return map_tensors(self._detached, result)
        return result

    def _varies(self, tensors: Sequence[Tensor]) -> bool:
        return any(id(tensor) in self._varying for tensor in tensors)

    def _note(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
        self.calls.append((func, (args, kwargs), result))
        self._made.update(results := list(map(id, tensors_in(result))))
        self._varying.update(results if self._varies(tensors_in((args, kwargs))) else ())
        return result

    def _detached(self, tensor: Tensor) -> Tensor:
        return self._note(Tensor.detach, (tensor,), {}, tensor.detach())

    def _apply(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Records a custom ``autograd.Function`` as one step, with a program for each pass."""
        ctx, given = _FunctionContext(args), [arg for arg in args if isinstance(arg, Tensor)]
        if not (self.is_differentiable and torch.is_grad_enabled()):
            with torch.no_grad():
                return self._from_torch(_run_forward(function, ctx, args, kwargs), given)
        copies = self._copies(given)  # the step saves them, and the caller may change its own
        with self._paused():
            operands = list(map(self.known, copies))
            inputs = [tensor.detach() for tensor in operands]
            varying = [
                new for new, old in zip(inputs, operands, strict=True) if self._varies([old])
            ]
            inner = _ModRecorder(inputs, varying, self.known)
            with torch.no_grad():
                step, result = inner._both_passes(function, ctx, inputs, args, kwargs)
            outputs = tensors_in(result)
            made = tuple(tensor.detach() for tensor in outputs)
            self._note(step, (*operands, *inner.captured), {}, made)
        # These calls are recorded as the caller's own would be.
        replaced = {id(old): new for old, new in zip(outputs, made, strict=True)}
        for old in ctx._constant:
            replaced[id(old)] = replaced[id(old)].detach()
        for arg, own in zip(given, ctx._inputs, strict=True):
            if any(own is tensor for tensor in ctx._dirty):
                replaced[id(own)] = arg.copy_(replaced[id(own)])
        return map_tensors(lambda tensor: replaced[id(tensor)], result)

    def _both_passes(
        self, function: Any, ctx: "_FunctionContext", inputs: list[Tensor], args: Any, kwargs: Any
    ) -> tuple[CustomFunction, Any]:
        with self.active():
            ctx._inputs = self._copies(inputs)  # either pass may change its arguments in place
            rest = iter(ctx._inputs)
            args = [next(rest) if isinstance(arg, Tensor) else arg for arg in args]
            result = self._from_torch(_run_forward(function, ctx, args, kwargs))
            # Copies again: torch takes a result that is an input for a view.
            outputs = tuple(tensor.clone() for tensor in tensors_in(result))
        forward, grads = list(self.calls), [torch.zeros_like(tensor) for tensor in outputs]
        self._made.update(map(id, grads))
        self._varying.update(map(id, grads))
        with self.active():
            rest = (grad.clone() for grad in grads)
            items = result if isinstance(result, tuple) else (result,)
            upstream = [next(rest) if isinstance(item, Tensor) else None for item in items]
            found = self._from_torch(function.backward(ctx, *upstream))
        found = found if isinstance(found, tuple) else (found,)
        if len(found) < len(args):
            raise RuntimeError(
                f"{function.__name__}.backward returned {len(found)} gradients for {len(args)} "
                "arguments. Return one for each, or None."
            )
        by_argument = zip(args, found, strict=False)
        found = tuple(grad for arg, grad in by_argument if isinstance(arg, Tensor))
        found = map_tensors(self.known, found)
        programs = (inputs, forward, outputs), (grads + inputs, self.calls, found)
        return CustomFunction(*(self.program(*parts) for parts in programs)), result

    def _copies(self, tensors: list[Tensor]) -> list[Tensor]:
        return [tensor.clone() if self._varies([tensor]) else tensor for tensor in tensors]

    def _from_torch(self, result: Any, given: Sequence[Tensor] = ()) -> Any:
        """Returns ``result``, or raises if no torch call made it: it would pass for a constant."""
        explained = self._made.union(map(id, [*given, *self._constants]))
        if not explained.issuperset(map(id, tensors_in(result))):
            raise NotImplementedError(_OUTSIDE_TORCH)
        return result


class _FunctionContext:
    """Stands for the ``ctx`` of a custom function."""

    def __init__(self, args: Sequence[Any]) -> None:
        self.needs_input_grad = tuple(isinstance(a, Tensor) and a.is_floating_point() for a in args)
        self.saved_tensors: tuple[Any, ...] = ()
        # Private, since the function stores what it likes here.
        self._inputs: list[Tensor] = []
        self._dirty: tuple[Tensor, ...] = ()
        self._constant: tuple[Tensor, ...] = ()

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.saved_tensors = tensors

    def mark_dirty(self, *tensors: Tensor) -> None:
        self._dirty = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self._constant = tensors

    def save_for_forward(self, *tensors: Tensor | None) -> None:
        """Attention has no forward-mode derivative."""

    def set_materialize_grads(self, value: bool) -> None:
        """Zeros stand for None in any case."""


def _run_forward(function: Any, ctx: _FunctionContext, args: Sequence[Any], kwargs: Any) -> Any:
    if function.setup_context is torch.autograd.Function.setup_context:
        return function.forward(ctx, *args, **kwargs)
    result = function.forward(*args, **kwargs)
    function.setup_context(ctx, tuple(args), result)
    return result


def _tried(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Makes a trial call. Scalar GPU indices become 0, since torch would wait to read them."""

    def on_host(index: Tensor) -> Any:
        return index if index.is_cpu or index.ndim or index.dtype == torch.bool else 0

    if func is Tensor.__getitem__:
        return func(args[0], map_tensors(on_host, args[1]))
    return func(*args, **kwargs)


def _slices_by_tensors(args: Any) -> bool:
    if isinstance(args, slice):
        return bool(tensors_in([args.start, args.stop, args.step]))
    return isinstance(args, (list, tuple)) and any(map(_slices_by_tensors, args))
