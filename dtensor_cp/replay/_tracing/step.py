"""The workload of a training step or a decoding step, as a styled Transformers model takes it."""

from functools import cache
from itertools import product

from dtensor_cp._decode.schedule import decoding_collectives
from dtensor_cp._planning.cost import forward_seconds
from dtensor_cp._planning.layers import work_above
from dtensor_cp._planning.outline import Load, Shape
from dtensor_cp.masks._builtin import Builtin
from dtensor_cp.replay._row import Row
from dtensor_cp.replay._topology import divided
from dtensor_cp.replay._tracing.model import Part
from dtensor_cp.replay._tracing.rows import GradientRows, TraceRows, attention_rows
from dtensor_cp.replay._tracing.setup import BACKWARD, Setup
from dtensor_cp.replay._workload import Workload

# The small collectives of each step are all in the next three functions.
_CALL_CHECK_INTEGERS = 5  # a digest of the call, and one of each global generator


def _before_forward(rows: TraceRows, setup: Setup) -> None:
    rows.gather_integers("forward.check_ranks", _CALL_CHECK_INTEGERS)
    if setup.profile.device_type == "cpu":
        rows.gather_integers("forward.check_tokens", 1)


def _after_forward(rows: TraceRows, setup: Setup) -> None:
    if setup.profile.device_type == "cpu":
        rows.gather_integers("forward.check_labels", 1)
    rows.collective("all_reduce", "forward.loss", 4)


def _after_decoding(rows: TraceRows, setup: Setup) -> None:
    rows.collective("broadcast", "forward.scores", 4 * setup.batch * setup.model.vocab)
    rows.collective("all_reduce", "forward.stopping", 4 * setup.batch)


def workload_of(step: list[Row], iterations: int) -> Workload:
    end = Row("epoch_end")
    return Workload([end, *[*step, end] * iterations])


def training_step(setup: Setup) -> list[Row]:
    """The rows of a forward with the model's own loss, and of its backward."""
    rows, parts, tokens = TraceRows(setup.ranks), setup.parts, setup.plan.tokens
    by_mask = {mask: attention_rows(setup, mask) for mask in set(setup.masks)}
    attention = {1 + 2 * layer: by_mask[mask] for layer, mask in enumerate(setup.masks)}

    def forward(index: int, label: str) -> None:
        _compute(rows, setup, parts[index], label, tokens)
        if index in attention:
            rows.extend(attention[index][0])

    _before_forward(rows, setup)
    for index in range(len(parts)):
        forward(index, "forward")
    _after_forward(rows, setup)
    gradients = GradientRows(parts, setup.dtype.itemsize, rows)
    for index in reversed(range(len(parts))):
        if setup.checkpointing and index - 1 in attention:
            forward(index - 1, "backward.recompute")
            forward(index, "backward.recompute")
        if index in attention:
            rows.extend(attention[index][1])
        _compute(rows, setup, parts[index], "backward", tokens, BACKWARD)
        gradients.finish(index)
    return rows


def decoding_step(setup: Setup) -> list[Row]:
    """The rows for one more token from ``generate``, with ``seq_len`` in the cache."""
    rows, model, ranks = TraceRows(setup.ranks), setup.model, setup.ranks
    node = setup.profile.ranks_per_node
    node = node if ranks >= 4 and ranks % node == 0 else ranks
    state = setup.batch, model.heads, 1, model.head_dim, setup.dtype
    merging = TraceRows(ranks)
    for one in decoding_collectives(*state, node, ranks // node):
        groups = divided(tuple(range(ranks)), f"stride:{node}" if one.level else f"block:{node}")
        sizes = {pair: one.block.nbytes for group in groups for pair in product(group, group)}
        merging.all_to_all(f"forward.attention.{one.move.value}", sizes)

    @cache
    def local_seconds(mask: Builtin) -> float:
        length, size = setup.seq_len, model.head_dim
        above, all_rows = work_above(((mask, 1),), length, [length - 1, length], exact=False)
        keys = -(-(all_rows - above) * setup.batch // (mask.batch_size or 1) // ranks)
        shape = Shape(setup.batch, model.heads, model.kv_heads, size, size, setup.dtype.itemsize)
        return forward_seconds(Load(keys, setup.batch, keys, 1), shape, setup.profile)

    masks = {1 + 2 * layer: mask for layer, mask in enumerate(setup.masks)}
    for index, part in enumerate(setup.parts):
        _compute(rows, setup, part, "forward", (1,))
        if index in masks:
            rows.compute("forward.attention", [local_seconds(masks[index])])
            rows.extend(merging)
    _after_decoding(rows, setup)
    return rows


def _compute(
    rows: TraceRows, setup: Setup, part: Part, label: str, tokens: tuple[int, ...], scale: int = 1
) -> None:
    """Adds a part's computation: its times, and a GEMM with its FLOPs on the fullest rank."""
    hidden, shapes = setup.model.hidden, None
    if part.multiplied:
        shapes = (scale * setup.batch * max(tokens), hidden), (hidden, part.multiplied // hidden)
    seconds = {n: scale * setup.forward_seconds(part, n) for n in set(tokens)}
    rows.compute(f"{label}.{part.name}", [seconds[n] for n in tokens], shapes)
