"""One stage's steps in order: when each is waited for, and where its message lies in memory.

Note [Batches]
Adjacent sends and receives are posted together, and then waited for. A 1F1B pipeline has stages
that both send first, which would deadlock if the rows ran one at a time.
"""

import heapq
from array import array
from collections.abc import Sequence
from itertools import accumulate, pairwise

from dtensor_cp.replay._row import TRANSFERS, Row
from dtensor_cp.replay._steps import ELEMENT_BYTES, Step

_ALIGNMENT = 256  # elements


def aligned(elements: int) -> int:
    return -(-elements // _ALIGNMENT) * _ALIGNMENT


class Schedule:
    def __init__(self, rows: Sequence[Row], resolved: Sequence[Step | None]) -> None:
        self.steps = [step for step in resolved if step is not None]
        self.indices = array("I", (i for i, step in enumerate(resolved) if step is not None))
        self.waits: dict[int, list[int]] = {}  # after a step, the steps to wait for
        self._place_waits(rows, resolved)
        self.lanes = array("I")  # steps that are in flight together use different lanes
        self.lane_sizes: list[int] = []
        self._assign_lanes()
        gemms = [step.gemm for step in set(self.steps) if step.gemm]
        self.gemm_sizes = [max(sizes) for sizes in zip(*gemms, strict=True)]
        ends = [i + 1 for i, step in enumerate(self.steps) if step.row.operation == "epoch_end"]
        self.initialisation = range(ends[0] if ends else 0)
        bounds = sorted({self.initialisation.stop, *ends, len(self.steps)})
        self.iterations = [range(a, b) for a, b in pairwise(bounds)]

    @property
    def message_bytes(self) -> int:
        return ELEMENT_BYTES * sum(self.lane_sizes)

    @property
    def buffer_bytes(self) -> int:
        return self.message_bytes + 4 * sum(self.gemm_sizes)

    def _place_waits(self, rows: Sequence[Row], resolved: Sequence[Step | None]) -> None:
        """Goes backwards, to know where the current batch, computation and iteration end."""
        done = array("I", accumulate(step is not None for step in resolved))
        batch_end = computation_end = iteration_end = len(rows) - 1
        for i in reversed(range(len(rows))):
            row, last = rows[i], None
            if row.operation in TRANSFERS:
                last = batch_end
            elif row.overlap:
                later = row.wait_after
                last = computation_end if later is None else min(i + later, iteration_end)
            if last is not None and resolved[i] is not None:
                self.waits.setdefault(done[last] - 1, []).append(done[i] - 1)
            if row.operation not in TRANSFERS:
                batch_end = i - 1
            if row.operation != "computation":
                computation_end = i - 1
            if row.operation == "epoch_end":
                iteration_end = i - 1
        for waited in self.waits.values():  # a batch first: it is posted only when it is waited for
            waited.sort(key=lambda i: (self.steps[i].row.overlap, i))

    def _assign_lanes(self) -> None:
        free: list[int] = []
        for i, step in enumerate(self.steps):
            if not free:
                free.append(len(self.lane_sizes))
                self.lane_sizes.append(0)
            held = step.row.overlap or step.row.operation in TRANSFERS
            lane = heapq.heappop(free) if held else free[0]
            self.lanes.append(lane)
            needed = aligned(step.inputs) + aligned(step.outputs)
            self.lane_sizes[lane] = max(self.lane_sizes[lane], needed)
            for waited in self.waits.get(i, ()):
                heapq.heappush(free, self.lanes[waited])
