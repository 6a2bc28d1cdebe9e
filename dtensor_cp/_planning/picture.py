"""A plan as SVG: its mask, coloured by the rank that owns each query, and each rank's load."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from dtensor_cp._core.drawing import MARGIN, Canvas, Lanes, colour, runs_of_flags
from dtensor_cp._core.layout import Layout
from dtensor_cp._core.runs import CPU
from dtensor_cp._planning.demand import Layers, batch_size_of, layers_of
from dtensor_cp.masks._base import Everything, Mask
from dtensor_cp.placements import _layout_of

if TYPE_CHECKING:
    from dtensor_cp._planning.plan import Plan

_TOP, _SIDE = 76, 224
_MOST_CELLS = 112


def draw_plan(plan: "Plan") -> str:
    placement: Any = plan.placement
    layout = _layout_of(placement, plan.seq_len, plan.world_size)
    canvas = Canvas(824, _TOP + _SIDE + 26)
    canvas.text(MARGIN, 22, _name(plan.mask), bold=True)
    sizes = f"{plan.seq_len:,} tokens on {plan.world_size:,} rank{'s' * (plan.world_size > 1)}"
    canvas.text(MARGIN, 40, f"{sizes}, placed by {type(placement).__name__.lstrip('_')}")
    _draw_mask(canvas, layers_of(plan.mask, plan.seq_len), layout)
    lanes = Lanes(canvas, plan.world_size, _TOP, min(_SIDE, 32 * plan.world_size))
    lanes.numbers(284)
    lanes.positions(292, 160, layout, "positions held", f"{plan.seq_len:,}")
    lanes.bars(468, 100, plan.work, "work", _imbalance(plan.work))
    lanes.bars(584, 100, plan.tokens, "tokens", _imbalance(plan.tokens))
    lanes.bars(700, 100, plan.keys_received, "keys received", f"max {max(plan.keys_received):,}")
    return canvas.svg()


def _draw_mask(canvas: Canvas, layers: Layers, layout: Layout) -> None:
    """One pair stands for each cell."""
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
        canvas.cells(MARGIN, _TOP + i * size, (size, size), runs_of_flags(row), colour(owners[i]))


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
