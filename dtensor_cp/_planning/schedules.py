"""The strategies. Each says which keys travel, and in how many stages; one executor runs them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    max_stages: int
    """More stages hold less remote K/V at a time; fewer make larger messages and tiles."""

    def stages(self, world_size: int) -> list[range]:
        """For each stage, how many places before a reader the ranks lie that send to it."""
        size = -(-(world_size - 1) // self.max_stages) or 1
        return [range(first, min(first + size, world_size)) for first in range(1, world_size, size)]


_SPARSE = Schedule(max_stages=4)
_SCHEDULES = {"auto": _SPARSE, "sparse": _SPARSE}


def schedule_for(strategy: str) -> Schedule:
    if strategy not in _SCHEDULES:
        known = ", ".join(map(repr, _SCHEDULES))
        raise ValueError(f"Unknown strategy {strategy!r}. Choose one of {known}.")
    return _SCHEDULES[strategy]
