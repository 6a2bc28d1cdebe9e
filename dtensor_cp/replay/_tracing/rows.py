"""Collects the rows of a trace, and works out where each wait stands."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dtensor_cp._planning.outline import Sizes
from dtensor_cp.replay._row import Row
from dtensor_cp.replay._splits import Splits


class Rows(list[Row]):
    """Every row is on the cp group. One rank alone communicates nothing."""

    def __init__(self, ranks: int) -> None:
        super().__init__()
        self._ranks = ranks
        self._waited: set[int] = set()

    def compute(self, stage: str, seconds: Sequence[float], shapes: Any = None) -> None:
        """``seconds`` has a time for each rank."""
        if any(seconds):
            times = seconds[0] if len(set(seconds)) == 1 else seconds
            fields: dict[str, Any] = {"stage": stage, "group_size": self._ranks}
            self.append(Row("computation", "cp", seconds=times, shapes=shapes, **fields))

    def collective(self, operation: str, stage: str, size: int = 0, **fields: Any) -> int:
        """It blocks, unless `wait` is later given what this returns."""
        if self._ranks > 1:
            self.append(Row(operation, "cp", size, stage=stage, group_size=self._ranks, **fields))
        return len(self) - 1

    def all_to_all(self, stage: str, sizes: Sizes, **fields: Any) -> int:
        return self.collective("all_to_all", stage, splits=Splits.of(sizes, self._ranks), **fields)

    def gather_integers(self, stage: str, count: int) -> None:
        line = (8 * count,) * self._ranks
        self.collective("all_to_all", stage, splits=[line] * self._ranks)

    def wait(self, index: int) -> None:
        if self._ranks > 1 and index not in self._waited:
            self._waited.add(index)
            self[index] = replace(self[index], wait_after=len(self) - 1 - index)
