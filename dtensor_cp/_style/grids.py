"""Calls whose main input is pixels, latents or sound. See Note [Where tokens begin]."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

from dtensor_cp._core.collectives import Split
from dtensor_cp._core.layout import Layout, even_layout
from dtensor_cp._core.trees import map_tensors
from dtensor_cp._planning.plan import check_plan
from dtensor_cp._style.hints import Hints
from dtensor_cp._style.inputs import Inputs, configure
from dtensor_cp._style.options import StyleOptions
from dtensor_cp._style.outputs import OutputLayout, once_each
from dtensor_cp._tensor.context import Context, GatherWarning, LastOpCache
from dtensor_cp._tensor.grids import GridTensor, Origin, TokenStart, as_grid, settled
from dtensor_cp._tensor.placing import placed
from dtensor_cp._tensor.sharded import Sharded, replicate
from dtensor_cp._tensor.views import resplit
from dtensor_cp.placements import LoadBalancedShard, ZigZagShard, _along, _layout_of

_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d


def may_be_grid(x: Any) -> bool:
    """Pixels may be bytes that the model scales itself, and latents a parameter that is trained."""
    if type(x) not in (Tensor, nn.Parameter, GridTensor) or x.ndim < 2:
        return False
    return x.is_floating_point() or (x.dtype == torch.uint8 and x.ndim > 3)


def takes_grid(module: nn.Module, inputs: Inputs, options: StyleOptions) -> bool:
    """Whether the main input has yet to become a sequence. Either answer gives exact results."""
    if options.seq_dim != 1 or options.input_layouts is not None:
        return False
    key, x = inputs.main(1)
    if not may_be_grid(x):
        return False
    answers = (one.is_grid(inputs.name(key), x) for one in inputs.integrations)
    if (answer := next((one for one in answers if one is not None), None)) is not None:
        return answer
    if x.ndim == 2 or (x.ndim > 4 and _describes_frames(module, inputs, options)):
        return False
    if x.ndim > 3 and inputs.name(key).startswith("pixel_values"):
        return True
    kinds = (*_CONVOLUTIONS, nn.Linear, nn.Embedding)
    layers = (part for part in module.modules() if isinstance(part, kinds))
    first = next(layers, None)
    if x.ndim == 3:  # sound: [batch, channels, time], or a spectrogram that is taken as an image
        if isinstance(first, nn.Conv1d):
            return first.in_channels == x.size(1) != x.size(2)
        return isinstance(first, nn.Conv2d) and first.in_channels == 1
    channels = x.shape[1 : x.ndim - 2]  # a video's frames may come before them
    if any(isinstance(one, _CONVOLUTIONS[1:]) and one.in_channels in channels for one in layers):
        return True
    if isinstance(first, nn.Linear):  # it takes whole patches, and not the last dimensions
        width = first.in_features
        return width not in (x.size(-1), x.shape[2:].numel()) and not width % max(x.size(1), 1)
    return isinstance(first, _CONVOLUTIONS[1:]) and first.in_channels in channels


def _describes_frames(module: nn.Module, inputs: Inputs, options: StyleOptions) -> bool:
    """Whether the input is ``[batch, frames, *image]``, and the caller relies on split frames."""
    x = inputs.main(1)[1]
    first = next((part for part in module.modules() if isinstance(part, _CONVOLUTIONS)), None)
    if not isinstance(first, nn.Conv2d) or first.in_channels != x.size(-3):
        return False
    plan = Hints(inputs.by_name(), x.shape, 1, inputs.integrations).plan
    table = options.placement
    if isinstance(table, LoadBalancedShard):
        return sum(map(len, table.assignment)) == -(-x.size(1) // table.block_size)
    return options.returns_unlabelled_shards if plan is None else plan.seq_len == x.size(1)


def start_tokens(
    inputs: Inputs,
    options: StyleOptions,
    mesh: DeviceMesh,
    last: LastOpCache,
    is_running: Callable[[], bool],
) -> tuple[TokenStart, Hints]:
    """What will shard the call's sequences as they appear, and the call's hints."""
    named, batch = inputs.by_name(), inputs.main(1)[1].size(0)
    hints = Hints(named, torch.Size([batch, 0]), 1, inputs.integrations)
    context = placed(Shard(1), (batch, 0), mesh)[1]
    configure(context, options, hints)
    inputs.drop_undeclared_plans()

    def choose_layout(length: int) -> Layout:
        if start.layouts:  # the placement and the masks describe the first sequence
            return even_layout(length, mesh.size())
        placement: Any = options.placement
        if hints.plan is not None and hints.plan.seq_len == length:
            check_plan(hints.plan, length, mesh.size())
            placement = hints.plan.placement
        own_hints = Hints(named, torch.Size([batch, length]), 1, inputs.integrations)
        if placement is None and own_hints.given_masks and mesh.size() > 1:
            placement = own_hints.placement(1, mesh.size())
        layout = even_layout(length, mesh.size())
        if placement is not None:
            layout = _layout_of(placement, length, mesh.size())
            context.placement = _along(placement, 1)
        context.length = length
        if context.call is not None and not context.call.layout.length:  # not a styled part's
            context.call.layout = layout
        last.pass_on(Split(1, layout), context)
        return layout

    start = TokenStart(context, choose_layout, is_running, batch)
    return start, hints


def mark_grids(inputs: Inputs, start: TokenStart) -> None:
    """Lets the main input, and the grids beside it such as control frames, become tokens."""
    main, origin = inputs.main(1)[1], Origin(start)

    @once_each
    def marked(x: Tensor) -> Tensor:
        is_grid = may_be_grid(x) and x.ndim > 3 and x.size(-1) > 1
        return as_grid(x, origin) if x is main or is_grid else x

    key = inputs.main(1)[0]
    for name, value in inputs.values.items():
        # A list or a dict would become a copy, and the model may keep its cache in one.
        if name == key or (isinstance(value, Tensor) and "mask" not in inputs.name(name)):
            inputs.values[name] = map_tensors(marked, value)


def mark_per_token_inputs(inputs: Inputs, start: TokenStart) -> None:
    """Lets ``[batch, tokens]`` inputs, such as timesteps, be embedded only for a rank's tokens."""
    names = {name for one in inputs.integrations for name in one.per_token_inputs()}
    for key, x in inputs.values.items() if names else ():
        if inputs.name(key) not in names or type(x) is not Tensor:
            continue
        entries = x.size(min(x.ndim - 1, 1)) if x.ndim else 0
        # A row may have an entry for each sample, and features may be those of a short text.
        fits = {1: entries > (start.batch or entries), 2: entries > 1, 3: entries in start.layouts}
        if fits.get(x.ndim):
            inputs.values[key] = as_grid(x, Origin(start, entries=entries))


@dataclass
class GridOutputs:
    """Ends a call's tokens: sequences stay sharded, and grids are replicated like the input."""

    start: TokenStart
    layout: OutputLayout

    def apply(self, output: Any) -> Any:
        if not self.start.layouts and self.start.context.ranks.size > 1:
            _report_no_tokens(self.start.context)
        return self.layout.apply(map_tensors(once_each(self._ended), output))

    def _ended(self, x: Tensor) -> Tensor:
        x, options = settled(x), self.layout.options
        if not isinstance(x, Sharded):
            return x
        dim, layout = x._split
        if x.ndim > 3 or dim > 1:
            return replicate(x)
        if not options.returns_unlabelled_shards:
            return x
        # Whoever gets bare shards back must be able to tell which tokens they hold.
        placement = options.placement or ZigZagShard(dim)
        layout = _layout_of(placement, layout.length, layout.world_size)
        return resplit(x, Split(dim, layout), x._context)


def _report_no_tokens(context: Context) -> None:
    message = (
        "Nothing was split: the main input was taken for pixels, latents or sound, and the module "
        "never made a sequence of it. Apply the style to the submodule that gets the tokens, or "
        "name their dimension in seq_dim."
    )
    if context.strict:
        raise RuntimeError(message)
    if (message, "", 0) not in context.warned:
        warnings.warn(message, GatherWarning, stacklevel=2)
        context.warned.add((message, "", 0))
