"""What each strategy would cost a model's layers, and what ``"auto"`` chooses for them."""

from collections.abc import Iterable
from dataclasses import dataclass

from dtensor_cp._core.layout import Layout
from dtensor_cp._planning.choice import Choice, choose
from dtensor_cp._planning.cost import Estimate, Shape, estimate
from dtensor_cp._planning.demand import Layers
from dtensor_cp._planning.profile import Profile
from dtensor_cp._planning.schedules import Schedule, schedule_for
from dtensor_cp.masks._base import Tile


@dataclass(frozen=True)
class Forecast:
    layers: Layers
    layout: Layout
    shape: Shape
    profile: Profile

    def schedule(self, strategy: str) -> Schedule:
        return schedule_for(strategy, self.layout.world_size, self.profile.ranks_per_node)

    def choices(self) -> list[Choice]:
        """For each distinct mask."""
        return [choose(*call, self.profile) for call in self._calls()]

    def estimate(self, strategy: str) -> Estimate:
        if strategy == "auto":
            return self._summed(choice.estimate for choice in self.choices())
        return self.cost(self.schedule(strategy))

    def cost(self, schedule: Schedule) -> Estimate:
        return self._summed(estimate(*call, schedule, self.profile) for call in self._calls())

    def _calls(self) -> list[tuple[tuple[Tile, ...], Layout, Layout, Shape]]:
        layout, length = self.layout, self.layout.length
        return [(mask.tiles(length, length), layout, layout, self.shape) for mask, _ in self.layers]

    def _summed(self, by_mask: Iterable[Estimate]) -> Estimate:
        pairs = zip(by_mask, self.layers, strict=True)
        each = [one for one, (_, times) in pairs for _ in range(times)]
        return Estimate(
            sum(one.seconds for one in each),
            sum(one.forward_seconds for one in each),
            tuple(map(sum, zip(*(one.bytes_received for one in each), strict=True))),
            max(one.memory for one in each),
        )
