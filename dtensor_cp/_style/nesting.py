"""A style on a part of a styled module.

The part belongs to the call around it, which has checked the ranks and will sum the gradients. Its
own style only says how the part's sequence is split, and with what settings.
"""

from dataclasses import replace

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from dtensor_cp import _compat
from dtensor_cp._core.trees import map_tensors, tensors_in
from dtensor_cp._style.hints import Hints
from dtensor_cp._style.inputs import Inputs, configure
from dtensor_cp._style.options import StyleOptions
from dtensor_cp._style.outputs import once_each
from dtensor_cp._tensor.context import Context, running_context
from dtensor_cp._tensor.grids import GridTensor, as_grid
from dtensor_cp._tensor.sharded import Sharded
from dtensor_cp._tensor.views import resplit


def enclosing_context(inputs: Inputs, options: StyleOptions, mesh: DeviceMesh) -> Context | None:
    """The context of the styled call around this one, or None if the part is called by itself."""
    outer = running_context()
    if outer is None and _compat.in_backward():  # a checkpoint recomputes the part
        contexts = (x._context for x in tensors_in(inputs.values) if isinstance(x, Sharded))
        outer = next((context for context in contexts if context.call is not None), None)
    if outer is None:
        return None
    if outer.mesh != mesh:
        raise ValueError(
            f"A part has ContextParallel on {mesh}, inside a module that has it on {outer.mesh}. "
            "Give both the same mesh."
        )
    if options.input_layouts is not None or options.use_local_output:
        raise ValueError(
            "A styled part of a styled module takes and returns whole sequences. Set input_layouts "
            "and use_local_output only on the outermost style."
        )
    return outer


def keep_split(inputs: Inputs, main: Sharded, options: StyleOptions) -> Context:
    """Gives inputs that are sharded already the part's settings, and moves none of their tokens."""
    hints = Hints(inputs.by_name(), main.shape, main._split.dim, inputs.integrations)
    context = replace(main._context)
    configure(context, options, hints)
    inputs.drop_undeclared_plans()

    @once_each
    def moved_in(x: Tensor) -> Tensor:
        return resplit(x, x._split, context) if isinstance(x, Sharded) else x

    inputs.values = map_tensors(moved_in, inputs.values)
    return context


def keep_start(inputs: Inputs, main: GridTensor, options: StyleOptions) -> Context:
    """Gives a tower's input the part's settings. Its tokens begin where they would have."""
    origin, context = main._origin, replace(main._origin.start.context)
    configure(context, options, Hints({}, main.shape, 1, []))
    grid = as_grid(main, replace(origin, start=replace(origin.start, context=context)))
    inputs.values = map_tensors(lambda x: grid if x is main else x, inputs.values)
    return context


def join_call(context: Context, outer: Context) -> None:
    """Makes ``context`` one of the outer call, whose settings hold where the part has none."""
    context.call, context.gradients = outer.call, outer.gradients
    context.strict |= outer.strict
    context.profile = context.profile or outer.profile
    context.tile_tokens = context.tile_tokens or outer.tile_tokens
    context.strategy = outer.strategy if context.strategy == "auto" else context.strategy
    context.recurrence = outer.recurrence if context.recurrence == "auto" else context.recurrence
