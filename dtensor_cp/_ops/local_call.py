"""Runs a function that we have no rule for on each rank's part of its arguments, as plain tensors.

Note [Work that differs between ranks]
What the function does may depend on a rank's tokens, as in a mixture of experts, so the ranks'
graphs differ. No collective lies among those nodes: the operands are prepared before them. And one
node after them ties the results to every operand, so that backward reaches the same collectives on
each rank, in the same order. Weights that the function finds by itself follow Note [Local work].
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from dtensor_cp import _compat
from dtensor_cp._checks.generators import torch_generators
from dtensor_cp._core.collectives import Split, all_reduce
from dtensor_cp._core.layout import Layout, tiled
from dtensor_cp._core.seeds import derive_seed
from dtensor_cp._core.trees import map_tensors, tensors_in
from dtensor_cp._core.uploads import is_capturing
from dtensor_cp._gradients.local_work import GradKind, mark
from dtensor_cp._memory.deferred import computed
from dtensor_cp._tensor.context import Context, MixesTokens
from dtensor_cp._tensor.local import sum_weights
from dtensor_cp._tensor.meta import CONTIGUOUS, dense_strides, in_memory_order
from dtensor_cp._tensor.sharded import Sharded, replicate, shard_as, wrap
from dtensor_cp._tensor.views import check_writable, note_write


@dataclass
class LocalCall:
    """One call of a function on each rank's part of its arguments.

    ``layout`` deals out *units*: tokens, or groups of heads. A rank that gets none runs the
    function on a made-up one and drops the result, since kernels seldom take empty tensors.
    """

    name: str
    context: Context
    layout: Layout
    dims: Mapping[int, int]  # by the id of each operand that is split, the dimension of its units

    @property
    def units(self) -> int:
        """The number of units that the function gets on this rank."""
        return max(self.layout.sizes[self.context.ranks.rank], 1)

    @property
    def _is_idle(self) -> bool:
        return not self.layout.sizes[self.context.ranks.rank]

    def run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
        """Returns this rank's results, for `summed` or `joined` to combine."""
        operands = {id(tensor): tensor for tensor in tensors_in((args, kwargs))}
        slots = weight_slots([*args, *kwargs.values()])
        weights = {id(table[name]): table[name] for table, name in slots}
        # A module's other tensors are left in place, unless they are split.
        operands |= {
            key: weight
            for key, weight in weights.items()
            if key in self.dims or (type(weight) is nn.Parameter and weight.requires_grad)
        }
        parts = {key: self._part_of(tensor) for key, tensor in operands.items()}
        versions = list(map(_compat.version, parts.values()))
        args, kwargs = map_tensors(lambda tensor: parts[id(tensor)], (args, kwargs))
        device = next(parts[key].device for key in parts if key in self.dims)
        with ExitStack() as restore, self._own_random_numbers(device):
            for table, name in slots:
                if (part := parts.get(id(table[name]))) is not None:
                    restore.callback(table.__setitem__, name, table[name])
                    table[name] = part
            result = function(*args, **kwargs)
        for (key, part), version in zip(parts.items(), versions, strict=True):
            if _compat.version(part) != version:
                self._note_write(operands[key])
        return self._tied(result, list(parts.values()))

    def summed(self, result: Tensor) -> Tensor:
        """The sum of a result over the ranks."""
        if self.context.is_token_wise:
            raise MixesTokens
        return all_reduce(result[None][:0].sum(0) if self._is_idle else result, self.context.ranks)

    def joined(self, result: Tensor, dim: int, like: Sequence[Sharded]) -> Sharded:
        """A result as a sharded tensor, in the memory order of one of ``like`` with its shape."""
        split = self._split(dim, result.size(dim) // self.units)
        shape = split.resized(result.shape, split.layout.length)
        strides = next((x.stride() for x in like if x.shape == shape and 0 not in x.stride()), None)
        order = CONTIGUOUS if strides is None else dense_strides(shape, strides, shape)
        shard = result.narrow(dim, 0, 0).clone() if self._is_idle else result
        return wrap(in_memory_order(shard, order), split, self.context, order)

    def _split(self, dim: int, unit_size: int) -> Split:
        return Split(dim, tiled(self.layout, 1, unit_size))

    def _split_of(self, operand: Tensor) -> Split | None:
        dim = self.dims.get(id(operand))
        return None if dim is None else self._split(dim, operand.size(dim) // self.layout.length)

    def _part_of(self, operand: Tensor) -> Tensor:
        if (split := self._split_of(operand)) is None:
            if isinstance(operand, DTensor) and not isinstance(operand, Sharded):
                return operand  # on another mesh
            return self.context.all_reduce_grad(replicate(operand))
        part = computed(shard_as(operand, split, self.context, may_defer=True))
        mark(part, GradKind.LOCAL)
        if not self._is_idle:
            return part
        shape = split.resized(part.shape, split.layout.length // self.layout.length)
        # Ones give fewer NaNs than zeros do, and index 0 is always in range.
        return torch.cat([part, part.new_full(shape, part.is_floating_point())], split.dim)

    def _note_write(self, operand: Tensor) -> None:
        if not (isinstance(operand, Sharded) and operand._split == self._split_of(operand)):
            raise RuntimeError(
                f"{self.name} changed an argument in place, of which each rank has a copy. Return "
                "the new value instead, or clone the argument first."
            )
        check_writable(operand)
        note_write(operand)

    def _tied(self, result: Any, parts: list[Tensor]) -> Any:
        if any(isinstance(t, Sharded | DTensor) for t in tensors_in(result)):
            raise TypeError(
                f"{self.name} must return plain tensors. Pass each DTensor that it uses as an "
                "argument."
            )
        plain = [part for part in parts if not isinstance(part, DTensor)]
        # No wrapper would learn of a change through a result that shares an operand's memory.
        results = [
            t.clone() if any(_compat.is_view_of(t, part) for part in plain) else t
            for t in tensors_in(result)
        ]
        learned, sources = ([t for t in side if t.requires_grad] for side in (results, plain))
        if sources and not learned:  # the other ranks' results may well have a gradient
            learned = [t for t in results if t.is_floating_point()]
        if learned and torch.is_grad_enabled():
            tied = _Tied.apply(len(learned), *learned, *sources)
            weights = sum_weights(tied[0].grad_fn, self.context, refuses_checkpoints=True)
            weights.check_on_device(self.context.ranks, tied[0].device)
            replaced = dict(zip(map(id, learned), tied, strict=True))
            results = [replaced.get(id(t), t) for t in results]
        remaining = iter(results)
        return map_tensors(lambda _: next(remaining), result)

    @contextmanager
    def _own_random_numbers(self, device: torch.device) -> Iterator[None]:
        """Seeds each rank differently for a block. If it draws nothing, no state changes."""
        ranks, cache = self.context.ranks, self.context.cache
        if is_capturing() and cache.has_drawn:
            raise NotImplementedError(
                "A CUDA graph would replay the same random numbers, since each rank's seed is "
                "drawn on the host. Capture a step without dropout, or run it without a graph."
            )
        # Threaded ranks share the generators, and so differ already.
        if ranks.size == 1 or is_capturing() or dist.get_backend(ranks.group) == "threaded":
            yield
            return
        generators = torch_generators(device)
        digests = [generator.digest() for generator in generators]
        with ExitStack() as scopes:
            for generator, digest in zip(generators, digests, strict=True):
                scopes.enter_context(generator.seeded(derive_seed(digest, ranks.rank)))
            yield
        cache.has_drawn |= digests != [generator.digest() for generator in generators]


def weight_slots(arguments: Sequence[Any]) -> list[tuple[dict[str, Any], str]]:
    """Where the modules among ``arguments`` keep their tensors. FSDP2 swaps those of its own."""
    roots = (one for one in arguments if isinstance(one, nn.Module))
    return [
        (table, name)
        for root in roots
        for module in _compat.modules_within(root, skip=FSDPModule)
        for table in _compat.tensor_slots(module)
        for name, tensor in table.items()
        if tensor is not None
    ]


class _Tied(torch.autograd.Function):
    """See Note [Work that differs between ranks]. The first ``count`` tensors are the results."""

    @staticmethod
    def forward(ctx: Any, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(tensors[0].new_empty(0))
        return tuple(result.detach() for result in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        _ = ctx.saved_tensors  # so a checkpoint recomputes, with its collectives, here on each rank
        return None, *grads, *[None] * (len(ctx.needs_input_grad) - 1 - len(grads))
