"""Runs TRL's fused heads on each rank's own tokens.

A head turns a token's hidden state into a few numbers, which take no more room than its label.
They are replicated, so that a trainer's losses, metrics and stored rollouts are plain tensors.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from dtensor_cp._core.collectives import Split
from dtensor_cp._core.layout import Layout
from dtensor_cp._core.runs import Run
from dtensor_cp._core.trees import map_tensors
from dtensor_cp._integrations.fused import FusedCall
from dtensor_cp._tensor.sharded import Sharded, replicate
from dtensor_cp._tensor.views import resplit

_TOLERATED_LOAD = 1.05  # of the busiest rank, over the mean


def route(function: type, args: Any, kwargs: Any) -> Any:
    run = _FUNCTIONS.get(function.__name__)
    return NotImplemented if run is None else run(FusedCall(function, args, kwargs))


def _head(call: FusedCall, rows: tuple[str, ...]) -> Any:
    """The arguments ``rows`` have a row for each token, and the first holds the hidden states."""
    dims = {name: 0 for name in rows if name in call}
    if isinstance(hidden := call[0], Sharded) and call.fits(dims):
        # On a GPU only the tokens with a label get here, and completions lie on few ranks.
        call[0] = resplit(hidden, Split(0, evened(hidden._split.layout)), hidden._context)
    return map_tensors(replicate, call.on_tokens(dims))


def evened(layout: Layout) -> Layout:
    """A layout with equal shares, to which as few tokens as possible have to move."""
    share = -(-layout.length // layout.world_size)
    if max(layout.sizes) <= max(share, _TOLERATED_LOAD * layout.length / layout.world_size):
        return layout
    kept, spare = [], []
    for own in layout.runs:
        first, rest = _split_after(list(own), share)
        kept.append(first)
        spare += rest
    for runs, size in zip(kept, layout.sizes, strict=True):
        added, spare = _split_after(spare, max(share - size, 0))
        runs += added
    return Layout(kept)


def _split_after(runs: list[Run], count: int) -> tuple[list[Run], list[Run]]:
    for i, (start, stop) in enumerate(runs):
        if count < stop - start:
            return [*runs[:i], (start, start + count)], [(start + count, stop), *runs[i + 1 :]]
        count -= stop - start
    return runs, []


def _on_logits(call: FusedCall) -> Any:
    """Log-probabilities and entropies from logits. They stay sharded, as on TRL's plain path."""
    dim = call.token_dim("logits", "index")
    if dim is None or dim == call["logits"].ndim - 1:
        return call.gathered()
    return call.on_tokens(dict.fromkeys(("logits", "index", "row_mask"), dim))


_FUNCTIONS: dict[str, Callable[[FusedCall], Any]] = {
    "ChunkedLogProbFunction": partial(
        _head, rows=("hidden", "targets", "support_ids", "score_ids")
    ),
    "ChunkedDivergenceFunction": partial(_head, rows=("student_hidden", "teacher_hidden")),
    "_LogProbEntropyFunction": _on_logits,
}
