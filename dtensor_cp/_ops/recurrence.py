"""Runs a linear recurrence on each rank's own tokens, and passes its state between the ranks.

Note [Passing the state]
A run of consecutive tokens turns the state ``s`` before it into ``transition @ s + state``. That
pair is the run's *summary*, and its size does not depend on the run's length. Every rank works out
those of its runs at once. One all-to-all deals them out by head, a prefix scan gives the state
before each run, and a second all-to-all brings that back. So no rank waits for its predecessor.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtensor_cp._core.collectives import Ranks, Split, reshard
from dtensor_cp._core.layout import Layout, chunked
from dtensor_cp._core.nodes import ranks_per_node
from dtensor_cp._core.runs import Run
from dtensor_cp._core.states import acc_dtype
from dtensor_cp._core.trees import map_tensors, tensors_in
from dtensor_cp._gradients.local_work import GradKind, mark
from dtensor_cp._ops.local_call import LocalCall
from dtensor_cp._planning.profile import Profile
from dtensor_cp._tensor.sharded import Sharded
from dtensor_cp._tensor.views import resplit

_MOST_RUNS = 4  # on a rank; each costs a call of the kernel
# What forward and backward spend on a token and an element of the state, in FLOP of the attention
# kernel. It is a round figure: chunked scans run far below that kernel's rate.
_WORK = 150


class Summary(NamedTuple):
    """What a run of tokens does. See Note [Passing the state]."""

    state: Tensor  # after the run, if it is zero before: [batch, heads, ...]
    transition: Tensor  # a matrix for each head, or a factor that broadcasts to the state
    output: Callable[[Tensor], Tensor]  # the run's output, from the state before it


def pass_state(
    name: str,
    summarize: Callable[..., Summary],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    dims: Mapping[int, int],
    *,
    initial_state: Tensor | None,
    is_matrix: bool,
    wants_state: bool,
) -> tuple[Sharded, Tensor | None]:
    """The recurrence's output, sharded like its first sharded argument, and its final state.

    ``summarize(run, *args, **kwargs)`` gets plain tensors, cut to the positions in ``run``. By
    their ids, ``dims`` has the token dimension of each argument that has one.
    """
    operands = tensors_in((args, kwargs))
    anchor = next(x for x in operands if isinstance(x, Sharded) and id(x) in dims)
    context, dim = anchor._context, dims[id(anchor)]
    ranks, layout = context.ranks, anchor._split.layout
    if anchor._split.dim != dim or max(map(len, layout.runs)) > _MOST_RUNS:
        layout = chunked(anchor.size(dim), ranks.size)
    token_dims = [dims.get(id(operand)) for operand in operands]
    runs = layout.runs[ranks.rank] or ((0, 1),)  # an idle rank is given a made-up token
    scan = _StateScan(_run_layout(layout), ranks, is_matrix)

    def on_own_runs(initial: Tensor | None, /, *args: Any, **kwargs: Any) -> Any:
        cut = _cut_into_runs((args, kwargs), token_dims, runs)
        summaries = [summarize(run, *a, **k) for run, (a, k) in zip(runs, cut, strict=True)]
        incoming, final = scan.run(summaries, initial)
        outputs = [one.output(state) for one, state in zip(summaries, incoming, strict=True)]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim), final

    local = LocalCall(name, context, layout, dims)
    out, final = local.run(on_own_runs, (initial_state, *args), kwargs)
    if out.ndim <= dim or out.size(dim) != local.units:
        raise ValueError(
            f"The output of {name} must have its tokens along dimension {dim}, as its first "
            "sharded argument has."
        )
    joined = local.joined(out, dim, ())
    if anchor._split != joined._split and anchor._split.dim == dim:
        joined = resplit(joined, anchor._split, context)
    return joined, scan.replicated(final) if wants_state else None


def prefers_state(x: Sharded, heads: int, state_size: int, nbytes: int, overhead: float) -> bool:
    """Whether to pass the state of a recurrence over ``x``, and not to split its heads.

    ``state_size`` counts the state's elements. ``nbytes`` is the size of all inputs and outputs.
    ``overhead`` is the kernel's time when the state is passed, over its usual time.
    """
    context, size = x._context, x._context.ranks.size
    if context.recurrence != "auto":
        return context.recurrence == "state"
    if heads < size:  # some ranks would idle, and the others would hold more than their share
        return True
    profile = context.profile or Profile.typical(x.device.type)
    is_one_node = ranks_per_node(context.ranks, x.device) >= size
    bandwidth = profile.bandwidth if is_one_node else profile.cross_bandwidth
    work = x._split.layout.length / size * state_size * _WORK / profile.attention_flops
    runs = max(map(len, x._split.layout.runs))
    moving = 2 * nbytes / size * (size - 1) / size / bandwidth  # in forward and in backward
    # Two all-to-alls and their transposes carry fp32, and a transition may be as large as a state.
    summaries = min(runs, _MOST_RUNS) * (24 * state_size / bandwidth + 10 * profile.call_time)
    by_state = work * overhead + summaries + (moving if runs > _MOST_RUNS else 0)
    return by_state < work * math.ceil(heads / size) * size / heads + moving


def _cut_into_runs(tree: Any, token_dims: list[int | None], runs: Sequence[Run]) -> list[Any]:
    """``tree`` once for each run. ``token_dims`` has an entry for each of its tensors."""
    if len(runs) == 1:
        return [tree]
    sizes = [stop - start for start, stop in runs]
    pieces = [
        [tensor] * len(runs) if dim is None else tensor.split(sizes, dim)
        for tensor, dim in zip(tensors_in(tree), token_dims, strict=True)
    ]
    by_run = map(iter, zip(*pieces, strict=True))
    return [map_tensors(lambda _, own=own: next(own), tree) for own in by_run]  # type: ignore[misc]


@lru_cache(maxsize=64)
def _run_layout(layout: Layout) -> Layout:
    """Who owns each run, if the runs are numbered in their order in the sequence."""
    numbers = {run: i for i, run in enumerate(sorted(run for own in layout.runs for run in own))}
    return Layout([(numbers[run], numbers[run] + 1) for run in own] for own in layout.runs)


class _StateScan:
    """The prefix scan over all ranks' summaries. Each rank does it for some rows and heads."""

    def __init__(self, layout: Layout, ranks: Ranks, is_matrix: bool) -> None:
        self._by_run, self._ranks, self._is_matrix = Split(0, layout), ranks, is_matrix

    def run(self, summaries: list[Summary], initial: Tensor | None) -> tuple[Any, Tensor]:
        """The state before each of this rank's runs, and this rank's heads of the final state."""
        like, factor, rank = summaries[0].state, summaries[0].transition, self._ranks.rank
        self._shape, self._dtype, dtype = like.shape, like.dtype, acc_dtype(like.dtype)
        lead = like.ndim - 2 if self._is_matrix else min(like.ndim, 2)
        shapes, heads = (like.shape[lead:], factor.shape[lead:]), like.shape[:lead].numel()
        self._by_head = Split(1, chunked(heads, self._ranks.size))
        sent = torch.stack(
            [
                torch.cat([t.to(dtype).reshape(heads, -1) for t in (one.state, one.transition)], 1)
                for one in summaries
            ]
        )
        own_runs = self._by_run.layout.sizes[rank]
        received = self._moved(sent[:own_runs], self._by_run, self._by_head)
        # The initial state goes first, as a run that forgets all before it.
        first = received.new_zeros(1, *received.shape[1:])
        if initial is not None:
            start = sum(self._by_head.layout.sizes[:rank])
            own = initial.expand(like.shape).reshape(heads, -1)[start : start + first.size(1)]
            first[0, :, : shapes[0].numel()] = own
        parts = torch.cat([first, received]).split([shape.numel() for shape in shapes], 2)
        states, transitions = (
            part.reshape(*part.shape[:2], *shape) for part, shape in zip(parts, shapes, strict=True)
        )
        states = _prefix_states(states, transitions, self._is_matrix)
        incoming = self._moved(states[:-1], self._by_head, self._by_run)
        incoming = incoming if own_runs else incoming.sum(0, keepdim=True)
        return incoming.reshape(-1, *like.shape).unbind(), states[-1]

    def replicated(self, final: Tensor) -> Tensor:
        whole = reshard(final, Split(0, self._by_head.layout), None, self._ranks)
        return whole.view(self._shape).to(self._dtype)

    def _moved(self, part: Tensor, source: Split, target: Split) -> Tensor:
        moved = reshard(part, source, target, self._ranks)
        mark(moved, GradKind.COMPUTED_LOCALLY)  # so the walk of Note [Local work] goes on past it
        return moved


def _prefix_states(states: Tensor, transitions: Tensor, is_matrix: bool) -> Tensor:
    """The state after each run, in a number of steps that is the logarithm of theirs."""
    apply, step = torch.matmul if is_matrix else torch.mul, 1
    with torch.autocast(states.device.type, enabled=False):
        while step < len(states):
            later = transitions[step:]
            states = torch.cat([states[:step], apply(later, states[:-step]) + states[step:]])
            transitions = torch.cat([transitions[:step], apply(later, transitions[:-step])])
            step *= 2
    return states
