"""Laying out a module's outputs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Replicate

from dtensor_cp._core.collectives import Split
from dtensor_cp._core.trees import map_tensors, tensors_in
from dtensor_cp._gradients.local_outputs import InputScale, local_output
from dtensor_cp._ops.factories import redistribute
from dtensor_cp._style.options import Options
from dtensor_cp._tensor.context import Context
from dtensor_cp._tensor.local import LocalTensor, enter
from dtensor_cp._tensor.placing import placed
from dtensor_cp._tensor.sharded import Sharded, replicate, shard_of
from dtensor_cp._tensor.views import resplit
from dtensor_cp.placements import _is_split, _OrderedShard


@dataclass
class Entry:
    """What the outputs need to know of how a call's inputs came in."""

    context: Context
    split: Split
    arrival: Split | None
    input_scale: InputScale


def lay_out(output: Any, options: Options, entry: Entry) -> Any:
    layouts = options.output_layouts
    if layouts is None or isinstance(layouts, Placement):
        output = _lay_out_all(output, layouts, options, entry)
    elif isinstance(layouts, Mapping):
        output = _lay_out_named(output, layouts, options, entry)
    else:
        is_sequence = isinstance(output, (list, tuple))
        items = list(output) if is_sequence else [output]
        if len(items) != len(layouts):
            raise ValueError(
                f"output_layouts has {len(layouts)} entries, but the module returned {len(items)} "
                "outputs. Give one for each, a dict by name, or a single placement for all."
            )
        items = [_lay_out_one(x, to, options, entry) for x, to in zip(items, layouts, strict=True)]
        output = _with_tensors(output, tensors_in(items))
    return _made_local(output, entry) if options.use_local_output else _outside(output)


def _with_tensors(tree: Any, tensors: list[Tensor]) -> Any:
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), tree)


def _lay_out_named(output: Any, layouts: Mapping[str, Any], options: Options, entry: Entry) -> Any:
    fields = output if isinstance(output, Mapping) else getattr(output, "__dict__", {})
    fields = output._asdict() if hasattr(output, "_asdict") else fields
    if unknown := [name for name in layouts if name not in fields and not hasattr(output, name)]:
        raise ValueError(
            f"output_layouts names {unknown[0]!r}, but the module's output has {list(fields)}."
        )
    items = [_lay_out_one(x, layouts.get(name), options, entry) for name, x in fields.items()]
    return _with_tensors(output, tensors_in(items))


def _lay_out_all(output: Any, layout: Placement | None, options: Options, entry: Entry) -> Any:
    """One layout for all: of the whole outputs, only those with the input's rows are meant."""

    def has_rows(x: Tensor) -> bool:
        to: Any = layout
        along = entry.arrival if entry.arrival and entry.arrival.dim == to.dim else entry.split
        return to.dim == along.dim < x.ndim and x.size(along.dim) == along.layout.length

    def one(x: Tensor) -> Tensor:
        is_meant = isinstance(x, Sharded) or (_is_split(layout) and has_rows(x))
        return _laid_out(x, layout, options, entry) if is_meant else x

    return map_tensors(one, output)


def _lay_out_one(output: Any, layout: Placement | None, options: Options, entry: Entry) -> Any:
    return map_tensors(lambda x: _laid_out(x, layout, options, entry), output)


def _laid_out(x: Tensor, layout: Any, options: Options, entry: Entry) -> Tensor:
    arrival, context = entry.arrival, entry.context
    if layout is None:
        # Local outputs must line up with the shards that the caller holds.
        moved = arrival is not None and arrival != entry.split and arrival.dim == entry.split.dim
        if (
            moved
            and options.use_local_output
            and isinstance(x, Sharded)
            and x._split == entry.split
        ):
            return resplit(x, arrival, context)  # type: ignore[arg-type]
        return x
    if isinstance(layout, Replicate):
        if options.use_local_output or not isinstance(x, Sharded):
            return replicate(x)
        return redistribute(x, placements=[layout])
    split, own = placed(layout, x.shape, context.mesh)
    same_rows = arrival and (arrival.dim, arrival.layout.length) == (split.dim, split.layout.length)
    if (
        arrival
        and same_rows
        and not isinstance(layout, _OrderedShard)
        and arrival.layout.is_consecutive
    ):
        split = arrival  # each rank gets its own rows back, however many it gave
    return resplit(x, split, replace(context, placement=own.placement, length=own.length))


def _outside(output: Any) -> Any:
    """Views of the sharded outputs that are no longer inside the module, even when recomputed."""
    contexts: dict[Context, Context] = {}

    def view(x: Tensor) -> Tensor:
        if not isinstance(x, Sharded) or x._context.call is None:
            return x
        if x._context not in contexts:
            contexts[x._context] = replace(x._context, call=None)
        return resplit(x, x._split, contexts[x._context])

    return map_tensors(once_each(view), output)


def _made_local(output: Any, entry: Entry) -> Any:
    """See Note [Each rank's own loss]."""
    ranks = entry.context.ranks
    if not any(isinstance(x, (Sharded, LocalTensor)) for x in tensors_in(output)):
        return output
    if ranks.size > 1:
        entry.input_scale.ranks = ranks
    module = None if entry.context.call is None else entry.context.call.module()
    is_frozen = module is not None and not any(p.requires_grad for p in module.parameters())

    def local(x: Tensor) -> Tensor:
        if isinstance(x, Sharded):
            return local_output(shard_of(x), True, ranks, is_frozen)
        if isinstance(x, DTensor):
            return x
        if isinstance(x, LocalTensor):  # a shard that the module took out by itself
            shard, weights = enter(x, ranks)
            weights.check_on_device(ranks, shard.device)
            return local_output(shard, True, ranks, is_frozen)
        return local_output(x, False, ranks, is_frozen)

    return map_tensors(local, output)


def once_each(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """A tensor that is passed twice stays one tensor."""
    results: dict[int, Tensor] = {}

    def apply(tensor: Tensor) -> Tensor:
        if id(tensor) not in results:
            results[id(tensor)] = function(tensor)
        return results[id(tensor)]

    return apply
