"""A model's step and the ranks that take it, with the choices that the style would make."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch.distributed.tensor import Shard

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

    @cached_property
    def plan(self) -> Plan:
        """Of all layers."""
        node, model = self.profile.ranks_per_node, self.model
        node = self.ranks if self.ranks <= node else math.gcd(node, self.ranks)  # as a job finds it
        return plan(
            list(self.masks),
            self.seq_len,
            self.ranks,
            placement=self._placement(),
            strategy=self.strategy,
            profile=replace(self.profile, ranks_per_node=node),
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
        """For so many tokens of each batch row. Reading the weights costs half of a copy."""
        profile, rows = self.profile, self.batch * tokens
        copied = _COPIES * rows * part.saved_bytes + part.multiplied * self.dtype.itemsize / 2
        return (
            2 * rows * part.multiplied / profile.gemm_flops
            + copied / profile.memory_bandwidth
            + _OPS_IN_PART * profile.call_time
        )
