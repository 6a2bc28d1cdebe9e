"""Images, video and sound beside the main sequence, which a tower of the model encodes.

Note [Towers]
A tower's input is a grid, as in Note [Where tokens begin], and its tokens are a sequence of their
own, with their own layout. Nothing else knows of towers: the op that joins their result to the main
sequence, such as ``masked_scatter``, sends each token straight to its new owner.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor
from torch.distributed.tensor import Shard

from dtensor_cp._core.layout import Layout, even_layout, tiled
from dtensor_cp._core.trees import map_tensors
from dtensor_cp._planning.plan import placement_for
from dtensor_cp._style.grids import may_be_grid
from dtensor_cp._style.hints import leaves
from dtensor_cp._style.inputs import Inputs
from dtensor_cp._tensor.context import Context
from dtensor_cp._tensor.grids import GridTensor, Origin, TokenStart, as_grid
from dtensor_cp._tensor.meta import OpCache
from dtensor_cp.masks._documents import documents
from dtensor_cp.placements import _layout_of

_FEWEST_PLANNED = 10  # tokens a rank; below that, the planner does not promise to even them out


def mark_towers(inputs: Inputs, context: Context, is_running: Callable[[], bool]) -> None:
    """Lets the inputs of the model's towers become tokens."""
    grids: dict[int, Tensor] = {}
    for name, x in leaves("", inputs.by_name()):
        is_media = may_be_grid(x) and not isinstance(x, GridTensor) and x.numel()
        if is_media and any(one.is_tower_input(name) for one in inputs.integrations):
            own = replace(context, placement=Shard(1), length=0, cache=OpCache(), is_tower=True)
            own.cache.vocabulary = context.cache.vocabulary
            choose_layout = partial(even_layout, world_size=context.ranks.size)
            start = TokenStart(own, choose_layout, is_running, len(x), keeps_images_whole=True)
            grids[id(x)] = as_grid(x, Origin(start))
    if grids:
        inputs.values = map_tensors(lambda x: grids.get(id(x), x), inputs.values)


def packed_layout(lengths: Sequence[int], unit: int, world_size: int) -> Layout:
    """A layout for images of these lengths that cuts few of them, and no ``unit`` of patches."""
    units = [length // unit for length in lengths]
    if len(units) == 1 or sum(units) < _FEWEST_PLANNED * world_size:
        return tiled(even_layout(sum(units), world_size), 1, unit)
    placement = placement_for(documents(units, causal=False), sum(units), world_size)
    return tiled(_layout_of(placement, sum(units), world_size), 1, unit)  # type: ignore[arg-type]
