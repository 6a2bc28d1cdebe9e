"""A model's step on some ranks: the choices that the style would make, and its time."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch.distributed.tensor import Shard

from dtensor_cp._gradients import buckets
from dtensor_cp._planning.cost import Estimate, all_reduce_seconds
from dtensor_cp._planning.plan import Plan, plan
from dtensor_cp._planning.profile import Profile
from dtensor_cp.masks._builtin import Builtin
from dtensor_cp.placements import LoadBalancedShard, ZigZagShard
from dtensor_cp.replay._tracing.model import Model, Part

_OPS_IN_PART = 8  # in units of a kernel call's fixed cost
_COPIES = 2  # pointwise ops pass over what a part saves about this often
BACKWARD = 2  # two matrix products, for the forward's one


@dataclass(frozen=True, kw_only=True)
class Setup:
    model: Model
    masks: tuple[Builtin, ...]  # for each layer
    seq_len: int
    ranks: int
    batch: int
    dtype: torch.dtype
    profile: Profile
    strategy: str = "auto"
    placement: str = "auto"
    checkpointing: bool = False
    # These bear only on memory.
    config: dict[str, Any] | None = None  # for Transformers to build the model from
    fsdp: bool = False
    mixed_precision: bool = False
    tile_tokens: int | None = None
    offload_checkpoints: bool = False

    @property
    def ranks_per_node(self) -> int:
        """As a job finds it."""
        node = self.profile.ranks_per_node
        return self.ranks if self.ranks <= node else math.gcd(node, self.ranks)

    @cached_property
    def plan(self) -> Plan:
        """The plan for all layers together."""
        model = self.model
        return plan(
            list(self.masks),
            self.seq_len,
            self.ranks,
            placement=self._placement(),
            strategy=self.strategy,
            profile=replace(self.profile, ranks_per_node=self.ranks_per_node),
            batch=self.batch,
            heads=model.heads,
            kv_heads=model.kv_heads,
            head_dim=model.head_dim,
            dtype=self.dtype,
        )

    def _placement(self) -> Any:
        masks = list(self.masks if len(set(self.masks)) > 1 else self.masks[:1])
        if self.placement == "auto":
            return plan(masks, self.seq_len, self.ranks).placement
        if self.placement == "balanced":
            return LoadBalancedShard.for_mask(1, masks, self.seq_len, self.ranks)
        return ZigZagShard(1) if self.placement == "zigzag" else Shard(1)

    @property
    def parts(self) -> list[Part]:
        return self.model.parts(self.dtype.itemsize)

    def forward_seconds(self, part: Part, tokens: int) -> float:
        """A part's time for so many tokens a batch row. Reading weights costs half of a copy."""
        profile, rows = self.profile, self.batch * tokens
        copied = _COPIES * rows * part.saved_bytes + part.multiplied * self.dtype.itemsize / 2
        return (
            2 * rows * part.multiplied / profile.gemm_flops
            + copied / profile.memory_bandwidth
            + _OPS_IN_PART * profile.call_time
        )


def step_seconds(setup: Setup, attention: Estimate) -> dict[str, float]:
    """A training step's time, in parts that add up. ``attention`` is that of all layers."""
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
    acc_itemsize, bucket = max(itemsize, 4), buckets._BUCKET_BYTES // itemsize
    last = min(model.parameters, model.vocab * model.hidden + bucket // 2)
    early = model.parameters - last
    number = -(-early // bucket)
    on_wire = number and number * all_reduce_seconds(
        acc_itemsize * early // number, setup.ranks, profile
    )
    handled = 4 * acc_itemsize * early * (setup.ranks - 1) / setup.ranks
    return (
        acc_itemsize * model.parameters / profile.memory_bandwidth
        + max(on_wire - hiding, handled * profile.transport_time)
        + all_reduce_seconds(acc_itemsize * last, setup.ranks, profile)
    )
