"""Finds the summaries for `state_wise`, by running the user's recurrence from chosen states."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._checks.generators import torch_generators
from dtensor_cp._core.failures import collective
from dtensor_cp._core.runs import Run
from dtensor_cp._core.states import acc_dtype
from dtensor_cp._core.trees import tensors_in
from dtensor_cp._core.uploads import is_capturing
from dtensor_cp._ops.recurrence import Summary, pass_state
from dtensor_cp._ops.user_functions import UserCall, token_dims
from dtensor_cp._tensor.sharded import replicate


def on_runs(is_matrix: bool, keyword: str, call: UserCall, declared: Any) -> Any:
    """Runs a call of `state_wise`, whose function takes its initial state by ``keyword``."""
    args, kwargs = _with_state_by_name(call, keyword)
    initial = kwargs.pop(keyword, None)
    dims = token_dims(call, declared | {id(initial): None})
    if not isinstance(dims, dict):
        return call.gathered(dims)
    errors: list[Tensor] = []
    generators = [] if is_capturing() else torch_generators(call.anchor.device)

    def summarize(tokens: Run, /, *args: Any, **kwargs: Any) -> Summary:
        saved = [generator.get_state() for generator in generators]

        def run(state: Tensor | None) -> tuple[Tensor, Tensor]:
            for generator, start in zip(generators, saved, strict=True):
                generator.set_state(start)  # so that dropout drops the same each time
            result = call.function(*args, **kwargs, **{keyword: state})
            if len(tensors_in(result)) != 2 or result[1].ndim < 1 + is_matrix:
                raise TypeError(f"{call.name} must return its output and its final state.")
            return result

        state = run(None)[1]
        transition = _probe(run, state, is_matrix)
        return Summary(state, transition, partial(output, tokens, run, state, transition))

    def output(
        tokens: Run, run: Callable[..., Any], state: Tensor, transition: Tensor, before: Tensor
    ) -> Tensor:
        out, after = run(before.to(state.dtype))
        with torch.no_grad():
            expected = state + (transition @ before if is_matrix else transition * before)
            size = expected.abs().amax() + before.abs().amax()
            tolerance = _tolerance(out, state, tokens[1] - tokens[0])
            errors.append((after - expected).abs().amax() > tolerance * size)
        return out

    result = pass_state(
        *(call.name, summarize, args, kwargs, dims),
        initial_state=initial if initial is None else replicate(initial),
        is_matrix=is_matrix,
        wants_state=True,
    )
    _check_linear(call, errors, is_matrix)
    return result


def _with_state_by_name(call: UserCall, keyword: str) -> tuple[Any, dict[str, Any]]:
    """The call's arguments. If the state came by position, it and those after it get names."""
    try:
        parameters = inspect.signature(call.function).parameters.values()
    except (TypeError, ValueError):  # a scripted or builtin function
        return call.args, dict(call.kwargs)
    names = [one.name for one in parameters if one.kind <= one.POSITIONAL_OR_KEYWORD]
    place = names.index(keyword) if keyword in names else len(call.args)
    if not place < len(call.args) <= len(names):
        return call.args, dict(call.kwargs)
    named = zip(names[place:], call.args[place:], strict=False)
    return call.args[:place], dict(named, **call.kwargs)


def _probe(run: Callable[..., Any], state: Tensor, is_matrix: bool) -> Tensor:
    """The transition: how the final state changes with the initial one."""
    dtype = acc_dtype(state.dtype)
    # A probe as large as the state loses no digits in the difference.
    scale = state.detach().abs().amax().clamp(min=1)

    def response(probe: Tensor) -> Tensor:
        after = run((probe * scale).expand_as(state).contiguous())[1]
        return (after.to(dtype) - state) / scale

    if not is_matrix:
        return response(state.new_ones(()))
    rows, columns = state.shape[-2:]
    identity = torch.eye(rows, rows + -rows % columns, dtype=state.dtype, device=state.device)
    return torch.cat(list(map(response, identity.split(columns, 1))), -1)[..., :rows]


def _tolerance(out: Tensor, state: Tensor, length: int) -> float:
    """Well above rounding, which adds up over a run. A GPU kernel may multiply in TF32."""
    is_autocast = not state.is_meta and torch.is_autocast_enabled(state.device.type)
    if is_autocast or min(out.element_size(), state.element_size()) < 4:
        return 0.1
    return min(max(1e-4 if state.is_cpu else 1e-2, length * torch.finfo(state.dtype).eps), 0.1)


def _check_linear(call: UserCall, errors: list[Tensor], is_matrix: bool) -> None:
    """Raises on every rank if a run did not end in the state that its summary gives."""
    group = call.anchor._context.ranks.group
    if not _compat.has_values(errors[0]):
        return
    with _compat.outside_selective_checkpoint():
        count = torch.stack(errors).sum()
        with collective("checking a recurrence", group):
            dist.all_reduce(count, group=group)
        advice = "Use head_wise." if is_matrix else 'Use transition="matrix", or head_wise.'
        message = f"The state of {call.name} does not change linearly, as declared. {advice}"
        _compat.assert_on_device(count == 0, message)
