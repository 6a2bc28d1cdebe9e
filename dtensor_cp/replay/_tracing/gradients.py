"""The all-reduces of parameter gradients, as `GradientBuckets` would start and await them."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

from dtensor_cp._gradients import buckets
from dtensor_cp.replay._tracing.model import Part
from dtensor_cp.replay._tracing.rows import Rows

Key = tuple[int, str]  # a part's index, and a parameter's name in it

# A layer lists its parameters as attention's projections, these, the MLP's, and then its norms.
_HEAD_NORMS, _LAYER_NORMS = ("q_norm", "k_norm"), ("input_norm", "post_norm")


class Gradients:
    """See Note [Two nodes for a parameter]."""

    def __init__(self, parts: Sequence[Part], itemsize: int, rows: Rows) -> None:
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
        """Backward has passed the part."""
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
    """Parameters with equal places are listed in their order of use."""
    index, name = key
    layer = (index + 1) // 2
    if name in _HEAD_NORMS or name in _LAYER_NORMS:
        return layer, 1 if name in _HEAD_NORMS else 3
    return layer, 0 if index % 2 or name in ("o", "o_bias") else 2
