"""Placing a styled module's outputs, by ``output_layouts`` and ``use_local_output``."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Replicate

from dtensor_cp._core.collectives import Split
from dtensor_cp._core.trees import map_tensors, tensors_in
from dtensor_cp._gradients.local_outputs import InputScale, local_output
from dtensor_cp._ops.factories import redistribute
from dtensor_cp._style.options import StyleOptions
from dtensor_cp._tensor.context import Context, inherited
from dtensor_cp._tensor.local import LocalTensor, enter
from dtensor_cp._tensor.placing import placed
from dtensor_cp._tensor.sharded import Sharded, replicate, shard_of, wrap
from dtensor_cp._tensor.views import resplit
from dtensor_cp.placements import _is_split, _OrderedShard


@dataclass
class OutputLayout:
    """Gives one call's outputs the placements that the style's options ask for."""

    options: StyleOptions
    context: Context
    split: Split  # of the main input, inside the module
    arrival: Split | None  # of the main input, as the caller passed it
    input_scale: InputScale
    outer: Context | None = None  # of the styled module that this one is a part of

    def apply(self, output: Any) -> Any:
        if self.context.ranks.size == 1:
            output = map_tensors(self._as_sharded, output)
        layouts = self.options.output_layouts
        if layouts is None or isinstance(layouts, Placement):
            output = map_tensors(partial(self._if_sequence, layouts), output)
        else:
            pairs = _paired(output, layouts)
            items = [map_tensors(partial(self._placed, layout), item) for item, layout in pairs]
            tensors = iter(tensors_in(items))
            output = map_tensors(lambda _: next(tensors), output)
        output = self._to_local(output) if self.options.use_local_output else output
        return _leaving(output, self.outer)

    def _is_towers(self, x: Sharded) -> bool:
        """Whether a tower made it. No layout of the style describes it, so it stays a DTensor."""
        is_main = x._split.dim == self.split.dim and x.size(self.split.dim) >= self.context.length
        return x._context.is_tower and not is_main  # a tower's tokens may lead the sequence

    def _as_sharded(self, tensor: Tensor) -> Tensor:
        """One rank runs the module on plain tensors, but its caller still expects DTensors."""
        dim, layout = self.split
        if type(tensor) is not Tensor or tensor.ndim <= dim or tensor.size(dim) != layout.length:
            return tensor
        in_order = Split(dim, layout.ascending)
        x = wrap(tensor, in_order, self.context)
        return x if in_order == self.split else resplit(x, self.split, self.context)

    def _if_sequence(self, layout: Any, x: Tensor) -> Tensor:
        """A single layout is meant for sharded outputs, and plain ones as long as the input."""
        if isinstance(x, Sharded):
            return x if self._is_towers(x) else self._placed(layout, x)
        if not _is_split(layout):
            return x
        along = self.arrival if self.arrival and self.arrival.dim == layout.dim else self.split
        fits = layout.dim == along.dim < x.ndim and x.size(along.dim) == along.layout.length
        return self._placed(layout, x) if fits else x

    def _placed(self, layout: Any, x: Tensor) -> Tensor:
        arrival, context, is_local = self.arrival, self.context, self.options.use_local_output
        if layout is None:
            # Local outputs must line up with the shards that the caller holds.
            moved = arrival is not None and arrival != self.split and arrival.dim == self.split.dim
            if moved and is_local and isinstance(x, Sharded) and x._split == self.split:
                return resplit(x, arrival, context)  # type: ignore[arg-type]
            return x
        if isinstance(layout, Replicate):
            if is_local or not isinstance(x, Sharded):
                return replicate(x)
            return redistribute(x, placements=[layout])
        split, own = placed(layout, x.shape, context.mesh)
        if arrival and (arrival.dim, arrival.layout.length) == (split.dim, split.layout.length):
            is_stock_shard = not isinstance(layout, _OrderedShard)
            if is_stock_shard and arrival.layout.is_consecutive:
                split = arrival  # each rank gets its own rows back, however many it gave
        return resplit(x, split, replace(context, placement=own.placement, length=own.length))

    def _to_local(self, output: Any) -> Any:
        """The outputs as plain local tensors. See Note [Each rank's own loss]."""
        ranks = self.context.ranks
        shards = (x for x in tensors_in(output) if isinstance(x, (Sharded, LocalTensor)))
        if all(isinstance(x, Sharded) and self._is_towers(x) for x in shards):
            return output
        if ranks.size > 1:
            self.input_scale.ranks = ranks
        module = None if self.context.call is None else self.context.call.module()
        is_frozen = module is not None and not any(p.requires_grad for p in module.parameters())

        def local(x: Tensor) -> Tensor:
            if isinstance(x, Sharded) and not self._is_towers(x):
                return local_output(shard_of(x), True, ranks, is_frozen)
            if isinstance(x, DTensor):
                return x
            if isinstance(x, LocalTensor):  # a shard that the module took out by itself
                shard, weights = enter(x, ranks)
                weights.check_on_device(ranks, shard.device)
                return local_output(shard, True, ranks, is_frozen)
            return local_output(x, False, ranks, is_frozen)

        return map_tensors(local, output)


def _paired(output: Any, layouts: Any) -> Iterable[tuple[Any, Placement | None]]:
    """Each output with its entry in a dict or a tuple of layouts."""
    if isinstance(layouts, Mapping):
        fields = output if isinstance(output, Mapping) else getattr(output, "__dict__", {})
        fields = output._asdict() if hasattr(output, "_asdict") else fields
        if unknown := [key for key in layouts if key not in fields and not hasattr(output, key)]:
            raise ValueError(
                f"output_layouts names {unknown[0]!r}, but the module's output has {list(fields)}."
            )
        return [(item, layouts.get(name)) for name, item in fields.items()]
    items = output if isinstance(output, (list, tuple)) else [output]
    if len(items) != len(layouts):
        raise ValueError(
            f"output_layouts has {len(layouts)} entries, but the module returned {len(items)} "
            "outputs. Give one for each, a dict by name, or a single placement for all."
        )
    return zip(items, layouts, strict=True)


def _leaving(output: Any, outer: Context | None) -> Any:
    """Views of the sharded outputs that are no longer inside the module, even when recomputed."""
    contexts: dict[Context, Context] = {}

    def outside(x: Sharded) -> Context:
        if outer is None:
            return replace(x._context, call=None)
        return replace(inherited(x._split, x._context, outer), is_tower=x._context.is_tower)

    def view(x: Tensor) -> Tensor:
        if not isinstance(x, Sharded) or x._context.call is None:
            return x
        if x._context not in contexts:
            contexts[x._context] = outside(x)
        return resplit(x, x._split, contexts[x._context])

    return map_tensors(once_each(view), output)


def once_each(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """``function``, remembering its results, so that a tensor passed twice stays one tensor."""
    results: dict[int, Tensor] = {}

    def apply(tensor: Tensor) -> Tensor:
        if id(tensor) not in results:
            results[id(tensor)] = function(tensor)
        return results[id(tensor)]

    return apply
