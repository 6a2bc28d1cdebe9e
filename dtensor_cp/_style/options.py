"""The settings of a style."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property

from torch.distributed.tensor import Placement

from dtensor_cp._planning.profile import Profile
from dtensor_cp._planning.schedules import check_strategy
from dtensor_cp.placements import LoadBalancedShard, _check_ranks, _Split

Layouts = Placement | Sequence[Placement | None] | Mapping[str, Placement | None] | None


@dataclass(frozen=True)
class StyleOptions:
    placement: _Split | None
    strategy: str
    seq_dim: int
    input_layouts: Layouts
    output_layouts: Layouts
    use_local_output: bool
    profile: Profile | None = None
    check_ranks: bool = True
    strict: bool = False
    recurrence: str = "auto"
    tile_tokens: int | None = None
    offload_checkpoints: bool = False

    @cached_property
    def as_texts(self) -> dict[str, str]:
        return {f"the style's {one.name}": repr(getattr(self, one.name)) for one in fields(self)}

    @property
    def returns_unlabelled_shards(self) -> bool:
        """Whether plain shards may leave in whatever placement the module ran under."""
        return self.use_local_output and not isinstance(self.output_layouts, Placement)

    def check_world_size(self, world_size: int) -> None:
        check_strategy(self.strategy, world_size)
        if isinstance(self.placement, LoadBalancedShard):
            _check_ranks(self.placement.assignment, world_size)
