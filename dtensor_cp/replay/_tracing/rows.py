"""Collects the rows of a trace, among them those of attention and of the gradients' buckets."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from dtensor_cp._gradients import buckets
from dtensor_cp._planning import cost
from dtensor_cp._planning.choice import choose
from dtensor_cp._planning.outline import Act, Outline, Sizes, events, transposed
from dtensor_cp.masks._builtin import Builtin
from dtensor_cp.replay._row import Row, Splits
from dtensor_cp.replay._tracing.model import Part
from dtensor_cp.replay._tracing.setup import Setup

Key = tuple[int, str]  # a part's index, and a parameter's name in it

# A layer lists its parameters as attention's projections, these, the MLP's, and then its norms.
_HEAD_NORMS, _LAYER_NORMS = ("q_norm", "k_norm"), ("input_norm", "post_norm")


class TraceRows(list[Row]):
    """A growing list of rows on the cp group. With one rank, collectives are left out."""

    def __init__(self, ranks: int) -> None:
        super().__init__()
        self._ranks = ranks
        self._waited: set[int] = set()

    def compute(self, stage: str, seconds: Sequence[float], shapes: Any = None) -> None:
        """Adds a computation, given each rank's time."""
        if any(seconds):
            times = seconds[0] if len(set(seconds)) == 1 else seconds
            fields: dict[str, Any] = {"stage": stage, "group_size": self._ranks}
            self.append(Row("computation", "cp", seconds=times, shapes=shapes, **fields))

    def collective(self, operation: str, stage: str, size: int = 0, **fields: Any) -> int:
        """Adds a collective, and returns its index. It blocks unless `wait` is given that."""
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


def attention_rows(setup: Setup, mask: Builtin) -> tuple[TraceRows, TraceRows]:
    """The rows of one attention call's forward, and those of its backward."""
    forecast, tiles = setup.plan._forecast, mask.tiles(setup.seq_len, setup.seq_len)
    call = tiles, forecast.layout, forecast.layout, forecast.shape
    if setup.strategy == "auto":
        schedule = choose(*call, forecast.profile).schedule
    else:
        schedule = forecast.schedule(setup.strategy)
    outline = Outline(*call, schedule)
    by_shape = {one: cost.stage_work(outline, one, setup.profile) for one in set(outline.members)}
    work = [
        [seconds for group in zip(*members, strict=True) for seconds in group]
        for members in zip(*(by_shape[one] for one in outline.members), strict=True)
    ]
    forward, backward = (_pass(outline, work, setup.ranks, way) for way in (False, True))
    return forward, backward


def _pass(outline: Outline, work: list[list[float]], ranks: int, backward: bool) -> TraceRows:
    rows, started = TraceRows(ranks), {}
    label, scale = ("backward", cost.BACKWARD) if backward else ("forward", 1)
    swaps = list(map(transposed, reversed(outline.swaps))) if backward else outline.swaps
    for swap in swaps[:1]:
        rows.all_to_all(f"{label}.attention.to_heads", swap)
    returns = outline.token_bytes(max(outline.members), backward)[1] > 0
    for act, stage, returning in events(len(outline.stages), returns):
        if act is Act.WORK:
            rows.compute(f"{label}.attention", [scale * seconds for seconds in work[stage]])
        elif act is Act.START:
            name = f"{label}.attention.{'return' if returning else 'fetch'}"
            sizes = outline.rank_bytes(stage, backward, returning)
            started[stage, returning] = rows.all_to_all(name, sizes)
        else:
            rows.wait(started[stage, returning])
    for swap in swaps[1:]:
        rows.all_to_all(f"{label}.attention.to_tokens", swap)
    return rows


class GradientRows:
    """Adds all-reduces as the gradients' buckets do. See Note [Two nodes for a parameter]."""

    def __init__(self, parts: Sequence[Part], itemsize: int, rows: TraceRows) -> None:
        self._parts, self._itemsize, self._rows = parts, itemsize, rows
        self._open: dict[Key, int] = {}  # the elements of each gradient in the bucket being filled
        self._sent: dict[Key, int] = {}  # the row of each gradient's bucket
        used = {(i, name): n for i, part in enumerate(parts) for name, n in part.parameters.items()}
        listed = sorted(used, key=_place)
        starts = [0, *accumulate(itemsize * used[key] for key in listed)][:-1]
        ends = {
            key: start + itemsize * used[key] for key, start in zip(listed, starts, strict=True)
        }
        self._awaited: dict[Key, list[Key]] = {}
        created = 0
        for key in used:
            needed = max(created, bisect_right(starts, ends[key] + 2 * buckets._BUCKET_BYTES))
            self._awaited[key], created = listed[created:needed], needed

    def finish(self, index: int) -> None:
        """Adds the all-reduces and waits that are due once backward has passed a part."""
        for name, elements in reversed(self._parts[index].parameters.items()):
            self._open[index, name] = elements
            if self._itemsize * sum(self._open.values()) >= buckets._BUCKET_BYTES:
                self._send()
            for key in reversed(self._awaited[index, name]):
                if key in self._open:
                    self._send()
                self._rows.wait(self._sent[key])

    def _send(self) -> None:
        size = max(self._itemsize, 4) * sum(self._open.values())
        row = self._rows.collective("all_reduce", "backward.gradients", size)
        self._sent |= dict.fromkeys(self._open, row)
        self._open.clear()


def _place(key: Key) -> tuple[int, int]:
    """The sort key for the order of ``model.parameters()``. Ties keep their order of use."""
    index, name = key
    layer = (index + 1) // 2
    if name in _HEAD_NORMS or name in _LAYER_NORMS:
        return layer, 1 if name in _HEAD_NORMS else 3
    return layer, 0 if index % 2 or name in ("o", "o_bias") else 2
