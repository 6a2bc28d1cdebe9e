"""A step's set-up in words, and what `dtensor-cp plan` predicts for it."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from dtensor_cp._cli.outputs import table
from dtensor_cp.replay._plan import in_units

if TYPE_CHECKING:
    from dtensor_cp.replay._tracing.setup import Setup

_MODEL_FIELDS = ("layers", "hidden", "heads", "kv_heads", "head_dim", "intermediate", "vocab")


def setup_document(setup: Setup) -> dict[str, Any]:
    sizes = asdict(setup.model)
    return {
        "model": {name: sizes[name] for name in _MODEL_FIELDS},
        "parameters": setup.model.parameters,
        "batch": setup.batch,
        "dtype": str(setup.dtype).removeprefix("torch."),
        "checkpointing": setup.checkpointing,
        "profile": setup.profile._document(),
    }


def described(setup: Setup) -> str:
    model, profile = setup.model, setup.profile
    dtype, node = setup_document(setup)["dtype"], profile.ranks_per_node
    if not profile.measured_ranks:
        kind = "CPU thread" if profile.device_type == "cpu" else "GPU"
        speeds = f"those of a typical {kind}; `dtensor-cp calibrate` measures yours"
    else:
        speeds = f"calibrated on {profile.measured_ranks:,} ranks ({profile.device_type})"
        if setup.ranks > node and profile.measured_nodes == 1:
            speeds += "; the link between nodes is assumed"
        if node > 1 and profile.measured_nodes == profile.measured_ranks:
            speeds += "; the link inside a node is assumed"
    return (
        f"Model: {model.layers:,} layers, hidden size {model.hidden:,}, {model.heads}/"
        f"{model.kv_heads} heads of {model.head_dim}, {model.parameters:,} parameters, {dtype}\n"
        f"Step: {setup.batch:,} x {setup.seq_len:,} tokens{', checkpointed' * setup.checkpointing}"
        f"; ranks: {setup.ranks:,}, up to {node:,} in a node\nSpeeds: {speeds}"
    )


def prediction(setup: Setup, fit: dict[str, Any] | None) -> dict[str, Any]:
    """``fit`` has the memory under the chosen strategy. Others add their larger messages."""
    from dtensor_cp.replay._tracing.setup import step_seconds

    plan, strategies = setup.plan, {}
    for name, attention in plan.estimates.items():
        seconds, memory = step_seconds(setup, attention), fit and dict(fit["memory"])
        if memory:
            memory["messages"] += max(attention.memory - plan.estimates[setup.strategy].memory, 0)
        strategies[name] = {
            "step_seconds": sum(seconds.values()),
            "memory_bytes": memory and sum(memory.values()),
            "seconds": seconds,
            "memory": memory,
            "message_bytes": attention.memory,
            "most_bytes_received": max(attention.bytes_received),
        }
    choices = plan._forecast.choices()
    auto = {
        "chosen": ", ".join(dict.fromkeys(one.schedule.name for one in choices)),
        "reason": " ".join(one.reason for one in choices),
    }
    names = {"Shard": "contiguous", "ZigZagShard": "zigzag", "LoadBalancedShard": "balanced"}
    asked = {"strategy": setup.strategy, "placement": names[type(plan.placement).__name__]}
    return setup_document(setup) | asked | {"auto": auto, "strategies": strategies}


def prediction_text(setup: Setup, document: dict[str, Any]) -> str:
    rows = [
        [
            name,
            _time(one["seconds"]["attention"]),
            _time(one["step_seconds"]),
            *map(in_units, (one["most_bytes_received"], one["message_bytes"])),
        ]
        for name, one in document["strategies"].items()
    ]
    headers = ["attention", "step", "most received\nin forward", "message\nbuffers"]
    asked, auto = document["strategies"][setup.strategy], document["auto"]
    parts = asked["seconds"].items()
    seconds = ", ".join(f"{name.replace('_', ' ')} {_time(n)}" for name, n in parts if n)
    return "\n\n".join(
        [
            f"A prediction, not a measurement: forward and backward, placed {document['placement']}"
            f"\n{described(setup)}",
            table(rows, ["strategy", *headers]),
            f'"auto" chooses {auto["chosen"]}. For one layer: {auto["reason"]}',
            f"Predicted step under {setup.strategy}: {_time(asked['step_seconds'])} ({seconds})",
        ]
    )


def _time(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{seconds * 1e3:.1f} ms"
