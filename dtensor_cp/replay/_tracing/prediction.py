"""The time and memory that the cost model predicts for a training step."""

from dtensor_cp._gradients import buckets
from dtensor_cp._planning.cost import Estimate
from dtensor_cp._planning.links import all_reduce_seconds
from dtensor_cp.replay._tracing.setup import BACKWARD, Setup


def step_seconds(setup: Setup, attention: Estimate) -> dict[str, float]:
    """Forward and backward, in parts that add up. ``attention`` is that of all layers."""
    tokens = max(setup.plan.tokens)
    parts = [setup.forward_seconds(part, tokens) for part in setup.parts]
    backward = BACKWARD * sum(parts)
    seconds = {"attention": attention.seconds, "other_layers": sum(parts) + backward}
    seconds["recomputation"] = setup.checkpointing * (attention.forward_seconds + sum(parts[1:-1]))
    # Attention's messages need the link, so only the other work hides the gradients' sums.
    seconds["gradients"] = _exposed_sums(setup, backward)
    return seconds


def _exposed_sums(setup: Setup, hiding: float) -> float:
    if setup.ranks == 1:
        return 0.0
    model, profile, itemsize = setup.model, setup.profile, setup.dtype.itemsize
    wide, bucket = max(itemsize, 4), buckets._BUCKET_BYTES // itemsize
    last = min(model.parameters, model.vocab * model.hidden + bucket // 2)
    early = model.parameters - last
    number = -(-early // bucket)
    on_wire = number and number * all_reduce_seconds(wide * early // number, setup.ranks, profile)
    handled = 4 * wide * early * (setup.ranks - 1) / setup.ranks
    return (
        wide * model.parameters / profile.memory_bandwidth
        + max(on_wire - hiding, handled * profile.transport_time)
        + all_reduce_seconds(wide * last, setup.ranks, profile)
    )


def step_bytes(setup: Setup, attention: Estimate) -> dict[str, int]:
    """On the fullest rank. Their sum bounds the peak, since not all are held at once."""
    model, itemsize = setup.model, setup.dtype.itemsize
    tokens, weights = setup.batch * max(setup.plan.tokens), model.parameters * itemsize
    saved = [part.saved_bytes for part in setup.parts]
    if setup.checkpointing:
        saved = [model.layers * model.hidden * itemsize, *saved[-3:]]
    return {
        "weights": weights,
        "gradients": weights,
        "optimizer": 2 * weights,  # AdamW's two moments
        "activations": tokens * sum(saved),
        "logits": tokens * model.vocab * (itemsize + 8),  # and two gradients in fp32
        "messages": attention.memory,
    }
