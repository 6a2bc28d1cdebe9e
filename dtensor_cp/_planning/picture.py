"""A plan as SVG: its mask, coloured by the rank that owns each query, and each rank's load."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import Placement
from torch.nn.attention.flex_attention import BlockMask

from dtensor_cp._core.drawing import MARGIN, Canvas, Lanes, colour
from dtensor_cp._core.layout import Layout
from dtensor_cp._core.runs import CPU, joined
from dtensor_cp._planning.layers import Layers, batch_size_of, layers_of
from dtensor_cp.masks._base import Everything, Mask

_TOP, _SIDE = 76, 224
_MOST_CELLS = 112


def draw_plan(
    mask: Any, placement: Placement, layout: Layout, work: Sequence[int], received: Sequence[int]
) -> str:
    """The SVG text for the fields of a `Plan`. ``received`` is each rank's count of remote keys."""
    length, ranks = layout.length, layout.world_size
    canvas = Canvas(824, _TOP + _SIDE + 26)
    canvas.text(MARGIN, 22, _name(mask), bold=True)
    sizes = f"{length:,} tokens on {ranks:,} rank{'s' * (ranks > 1)}"
    canvas.text(MARGIN, 40, f"{sizes}, placed by {type(placement).__name__.lstrip('_')}")
    _draw_mask(canvas, layers_of(mask, length), layout)
    lanes = Lanes(canvas, ranks, _TOP, min(_SIDE, 32 * ranks))
    lanes.numbers(284)
    lanes.positions(292, 160, layout, "positions held", f"{length:,}")
    lanes.bars(468, 100, work, "work", _imbalance(work))
    lanes.bars(584, 100, layout.sizes, "tokens", _imbalance(layout.sizes))
    lanes.bars(700, 100, received, "keys received", f"max {max(received):,}")
    return canvas.svg()


def _draw_mask(canvas: Canvas, layers: Layers, layout: Layout) -> None:
    """Draws the mask as a grid, in which one sampled pair stands for each cell."""
    cells = min(_MOST_CELLS, layout.length)
    notes = {
        "sampled": cells < layout.length,
        "any layer": len(layers) > 1,
        "batch row 0": batch_size_of(layers) > 1,
    }
    canvas.text(MARGIN, _TOP - 6, "queries (down) by keys (across)")
    canvas.text(MARGIN, _TOP + _SIDE + 12, ", ".join(note for note in notes if notes[note]))
    canvas.box(MARGIN, _TOP, _SIDE, _SIDE)
    if not cells:
        return
    at = [(2 * i + 1) * layout.length // (2 * cells) for i in range(cells)]
    owners, size = layout.locate(torch.tensor(at, device=CPU))[0].tolist(), _SIDE / cells
    for i, row in enumerate(_seen(layers, at).tolist()):
        seen = joined((j, j + 1) for j, is_seen in enumerate(row) if is_seen)
        canvas.cells(MARGIN, _TOP + i * size, (size, size), seen, colour(owners[i]))


def _seen(layers: Layers, at: Sequence[int]) -> Tensor:
    """The pairs of these positions that some layer and head sees, in the first batch row."""
    runs = tuple((position, position + 1) for position in at)
    seen = torch.zeros(len(at), len(at), dtype=torch.bool, device=CPU)
    for mask, _ in layers:
        if isinstance(mask, Everything):
            return seen.fill_(True)
        bias = mask.piece(runs, runs, CPU, 0 if mask.batch_size else None).bias
        visible = bias if bias.dtype == torch.bool else ~bias.isneginf()
        seen |= visible[(None,) * (4 - visible.ndim)][0].any(0).cpu()
    return seen


def _name(mask: Any) -> str:
    if isinstance(mask, tuple):
        return "; ".join(dict.fromkeys(map(_name, mask)))
    if isinstance(mask, BlockMask):
        return f"BlockMask of {_name(mask.mask_mod)}"
    if isinstance(mask, Tensor):
        return f"a mask of shape {tuple(mask.shape)}"
    if isinstance(mask, Mask):
        return repr(mask)
    return "no mask" if mask is None else getattr(mask, "__name__", type(mask).__name__)


def _imbalance(values: Sequence[int]) -> str:
    return f"max/mean {max(values) * len(values) / sum(values):.2f}" if any(values) else "none"
