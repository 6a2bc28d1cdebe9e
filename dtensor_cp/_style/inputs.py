"""Choosing the main input of a call, and sharding it."""

import inspect
import sys
import traceback
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate

from dtensor_cp._core.collectives import Split
from dtensor_cp._core.trees import map_tensors, tensors_in
from dtensor_cp._gradients.local_outputs import InputScale
from dtensor_cp._ops.factories import gather_shapes
from dtensor_cp._planning.plan import Plan, check_plan
from dtensor_cp._style.agreement import check_replicated_inputs
from dtensor_cp._style.hints import Hints, leaves
from dtensor_cp._style.integration import Integration
from dtensor_cp._style.numbers import guarded
from dtensor_cp._style.options import StyleOptions
from dtensor_cp._tensor.context import Context, LastOpCache, ranks_of
from dtensor_cp._tensor.local import as_plain, enter
from dtensor_cp._tensor.placing import dim_of, placed, placed_as_given
from dtensor_cp._tensor.sharded import Sharded, adopt, replicate, wrap
from dtensor_cp._tensor.views import resplit
from dtensor_cp.placements import ZigZagShard, _along, _is_split, _Split

_USUAL_MAIN_INPUTS = ("input_ids", "inputs_embeds", "hidden_states")
# Sharding one of these is exact too, but spreads no work if the sequence is beside it.
_SIDE_INPUT_WORDS = ("mask", "label", "position")


class Inputs:
    """The arguments of one call, keyed by position or keyword, in the order of the signature."""

    def __init__(
        self,
        module: nn.Module,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        integrations: list[Integration],
    ) -> None:
        self.integrations = integrations
        self._module, self._positional = module, len(args)
        self._declared = _parameter_names(module)
        self._keywords = list(kwargs)
        order = {name: i for i, name in enumerate(self._declared)}
        named = sorted(kwargs.items(), key=lambda item: order.get(item[0], len(order)))
        self.values: dict[int | str, Any] = {**dict(enumerate(args)), **dict(named)}
        for one in integrations:
            self.values = {key: one.convert_input(value) for key, value in self.values.items()}

    def as_call(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args = tuple(self.values[i] for i in range(self._positional))
        return args, {name: self.values[name] for name in self._keywords}

    def drop_undeclared_plans(self) -> None:
        """A plan under a keyword that ``forward`` does not name is meant for us alone."""
        for name in list(self._keywords):
            if isinstance(self.values[name], Plan) and name not in self._declared:
                self._keywords.remove(name)
                del self.values[name]

    def guard(self, differences: Mapping[str, str], scopes: ExitStack) -> None:
        """Until ``scopes`` close, computing with a number that differs between ranks raises."""
        for key, value in self.values.items() if differences else ():
            self.values[key] = guarded(self.name(key), value, differences, scopes)

    def name(self, key: int | str) -> str:
        if isinstance(key, str):
            return key
        return self._declared[key] if key < len(self._declared) else f"argument {key}"

    def by_name(self) -> dict[str, Any]:
        return {self.name(key): value for key, value in self.values.items()}

    def layout(self, key: int | str, layouts: Any) -> Placement | None:
        """The entry for an argument in a tuple or dict of layouts."""
        if isinstance(layouts, Mapping):
            return layouts.get(self.name(key))
        if isinstance(key, str):
            key = self._declared.index(key) if key in self._declared else len(layouts)
        return layouts[key] if key < len(layouts) else None

    def check_layouts(self, layouts: Any) -> None:
        if isinstance(layouts, Mapping):
            known = [*self._declared, *self._keywords]
            if unknown := [name for name in layouts if name not in known]:
                raise ValueError(
                    f"input_layouts names {unknown[0]!r}, which is not an argument of "
                    f"{type(self._module).__name__}.forward. Use one of {known}."
                )
        elif not self._positional <= len(layouts) <= max(self._positional, len(self._declared)):
            raise ValueError(
                f"input_layouts has {len(layouts)} entries, but the call has {self._positional} "
                "positional arguments. Give one entry for each, None for one that is whole."
            )

    def main(self, seq_dim: int) -> tuple[int | str, Tensor]:
        """The argument that holds the sequence, and the tensor in it."""
        named = next(filter(None, (one.main_input() for one in self.integrations)), None)
        preferred = (getattr(self._module, "main_input_name", None), *_USUAL_MAIN_INPUTS)
        found = [(key, t) for key, value in self.values.items() for t in tensors_in(value)]
        owner = type(self._module).__name__
        if not found:
            raise ValueError(
                f"No input of {owner} could be sharded: the call holds no tensor. Pass the "
                "sequence as a tensor, or apply ContextParallel to a submodule that gets it as one."
            )

        def rank(entry: tuple[int | str, Tensor]) -> tuple[bool, ...]:
            key, tensor = entry
            inside = leaves(self.name(key), self.values[key])
            name = next((name for name, leaf in inside if leaf is tensor), self.name(key))
            is_side_input = any(word in name for word in _SIDE_INPUT_WORDS)
            return name != named, name not in preferred, is_side_input

        found.sort(key=rank)
        fitting = [entry for entry in found if -entry[1].ndim <= seq_dim < entry[1].ndim]
        if not fitting or rank(fitting[0]) != rank(found[0]):
            key, tensor = found[0]
            raise ValueError(
                f"seq_dim={seq_dim} is out of range for {self.name(key)} of {owner}, which has "
                f"shape {tuple(tensor.shape)}. Set seq_dim to the dimension of the sequence."
            )
        return fitting[0]


def _parameter_names(module: nn.Module) -> list[str]:
    try:
        parameters = inspect.signature(module.forward).parameters.values()
    except (TypeError, ValueError):  # a scripted or builtin forward
        return []
    return [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def shard_inputs(
    inputs: Inputs,
    options: StyleOptions,
    mesh: DeviceMesh,
    last: LastOpCache,
    scale: InputScale,
    scopes: ExitStack,
) -> tuple[Sharded, Split | None, Hints]:
    """Shards the main input. Returns it, how it was split when it arrived, and the call's hints."""
    key, given = inputs.main(options.seq_dim)
    place = next(i for i, tensor in enumerate(tensors_in(inputs.values[key])) if tensor is given)
    takes_shards = _wrap_local_shards(inputs, given, options, mesh, scale)
    inputs.guard(check_replicated_inputs(inputs.by_name(), options, mesh, scopes), scopes)
    passes_gradients = takes_shards and given.requires_grad and mesh.size() > 1
    if passes_gradients and not options.use_local_output and _is_pipeline_stage():
        _refuse_shared_loss("lacks use_local_output=True")
    given = tensors_in(inputs.values[key])[place]

    main = _adopted(as_plain(given), mesh)
    arrival = main._split if isinstance(main, Sharded) else None
    hints = Hints(inputs.by_name(), main.shape, options.seq_dim % main.ndim, inputs.integrations)
    split, context = _choose_split(main, options, mesh, hints)
    configure(context, options, hints)
    last.pass_on(split, context)
    inputs.drop_undeclared_plans()
    sharded = resplit(main, split, context)

    def prepared(tensor: Tensor, is_main_argument: bool) -> Tensor:
        # Token ids often serve as the labels too, and those stay replicated.
        if tensor is given and (is_main_argument or tensor.is_floating_point()):
            return sharded
        return _aligned(_adopted(tensor, mesh), sharded) if _is_on(tensor, mesh) else tensor

    for name, value in inputs.values.items():
        inputs.values[name] = map_tensors(lambda t, name=name: prepared(t, name == key), value)  # type: ignore[misc]
    return sharded, arrival, hints


def configure(context: Context, options: StyleOptions, hints: Hints) -> None:
    """Gives a call's context the settings of the style, or of the call's plan."""
    planned = options.strategy == "auto" and hints.plan
    context.strategy = planned.strategy if planned else options.strategy
    context.profile = options.profile or (hints.plan.profile if hints.plan else None)
    context.recurrence = options.recurrence
    context.strict, context.tile_tokens = options.strict, options.tile_tokens


def _is_on(tensor: Tensor, mesh: DeviceMesh) -> bool:
    return isinstance(tensor, (Sharded, DTensor)) and tensor.device_mesh == mesh


def _adopted(tensor: Tensor, mesh: DeviceMesh) -> Tensor:
    """A stock DTensor as one of ours. Any other tensor stays as it is."""
    if isinstance(tensor, (Sharded, DTensor)) and tensor.device_mesh != mesh:
        raise NotImplementedError(
            f"The main input is a DTensor on {tensor.device_mesh}, but ContextParallel works on "
            f"{mesh}. Pass its `.full_tensor()` or `.to_local()`."
        )
    return (
        adopt(tensor) if isinstance(tensor, DTensor) and not isinstance(tensor, Sharded) else tensor
    )


def _choose_split(
    main: Tensor, options: StyleOptions, mesh: DeviceMesh, hints: Hints
) -> tuple[Split, Context]:
    dim, placement = options.seq_dim % main.ndim, options.placement
    if placement is not None and dim_of(placement, main.ndim) != dim:
        raise ValueError(
            f"placement={placement!r} and seq_dim={options.seq_dim} name different dimensions. "
            "Give both the dimension of the sequence."
        )
    if (plan := hints.plan) is not None:
        check_plan(plan, main.size(dim), mesh.size())
        planned = _along(plan.placement, dim)  # type: ignore[arg-type]
        if placement is not None and _along(placement, dim) != planned:
            raise ValueError(
                "The call holds a plan, but the style has another placement. Leave the style's "
                "`placement` out, or make the plan with it."
            )
        placement = planned
    if placement is None and isinstance(main, Sharded) and main._split.dim == dim:
        return main._split, Context(mesh, ranks_of(mesh), main._context.placement, main.size(dim))
    # Whoever gets bare shards back must be able to tell which tokens they hold.
    is_free = mesh.size() > 1 and not options.returns_unlabelled_shards
    placement = placement or (hints.placement(dim, mesh.size()) if is_free else ZigZagShard(dim))
    return placed(placement, main.shape, mesh)


def _aligned(tensor: Tensor, main: Sharded) -> Tensor:
    """Lines another sharded input up with the main one. Labels and masks are replicated."""
    if not isinstance(tensor, Sharded):
        return tensor
    dim = main._split.dim
    if not tensor.is_floating_point():
        return replicate(tensor)
    if tensor.shape[: dim + 1] == main.shape[: dim + 1]:
        return resplit(tensor, main._split, main._context)
    if tensor._split.dim < dim:  # by batch rows
        return replicate(tensor)
    return resplit(tensor, tensor._split, main._context)


def _wrap_local_shards(
    inputs: Inputs, main: Tensor, options: StyleOptions, mesh: DeviceMesh, scale: InputScale
) -> bool:
    """Replaces the inputs that ``input_layouts`` declares as shards by sharded tensors, if any."""
    layouts = options.input_layouts
    if layouts is None or isinstance(layouts, Replicate):
        return False
    for_all = isinstance(layouts, Placement)
    if not for_all:
        inputs.check_layouts(layouts)
    declared: list[tuple[int | str, Tensor, Any]] = [
        (key, tensor, layout)
        for key, value in inputs.values.items()
        if _is_split(layout := layouts if for_all else inputs.layout(key, layouts))
        for tensor in tensors_in(value)
        if not isinstance(tensor, (Sharded, DTensor))
    ]
    if not declared or (for_all and isinstance(main, (Sharded, DTensor))):
        return False
    shapes = gather_shapes([tensor for _, tensor, _ in declared], ranks_of(mesh), mesh)
    main_shapes = next((s for s, (_, t, _) in zip(shapes, declared, strict=True) if t is main), [])

    is_stage = options.use_local_output and main.requires_grad and _is_pipeline_stage()
    if_shared = partial(_refuse_shared_loss, "its loss is shared") if is_stage else None
    wrapped: dict[tuple[int, _Split], Tensor] = {}
    for (key, tensor, layout), own_shapes in zip(declared, shapes, strict=True):
        if for_all:
            dim = dim_of(layout, main.ndim)
            if not _is_split_alike(own_shapes, main_shapes, dim):
                continue
            layout = _along(layout, dim)
        if (id(tensor), layout) not in wrapped:
            split, context = placed_as_given(layout, own_shapes, mesh)
            shard, weights = enter(tensor, context.ranks, scale, if_shared)
            weights.check_on_device(context.ranks, shard.device)
            wrapped[id(tensor), layout] = wrap(shard, split, context)
        inputs.values[key] = _replaced(inputs.values[key], tensor, wrapped[id(tensor), layout])
    return True


def _replaced(tree: Any, old: Tensor, new: Tensor) -> Any:
    return map_tensors(lambda tensor: new if tensor is old else tensor, tree)


def _is_split_alike(
    shapes: Sequence[tuple[int, ...]], main_shapes: Sequence[tuple[int, ...]], dim: int
) -> bool:
    return all(
        len(shape) > dim
        and shape[dim] == main[dim]
        and all(size in (1, full) for size, full in zip(shape[:dim], main, strict=False))
        for shape, main in zip(shapes, main_shapes, strict=True)
    )


def _is_pipeline_stage() -> bool:
    """Whether torch's pipelining makes this call, which only the call stack shows."""
    package = "torch.distributed.pipelining"
    if package not in sys.modules:
        return False
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(caller.startswith(package) for caller in callers)


def _refuse_shared_loss(fault: str) -> None:
    """A stage cannot tell the others what kind its loss is. See Note [Each rank's own loss]."""
    raise ValueError(
        f"This pipeline stage takes local shards, but {fault}. The stages that made them would get "
        "only a part of their parameters' gradients. Set use_local_output=True on every stage, and "
        "let each rank compute the loss of its own tokens."
    )
