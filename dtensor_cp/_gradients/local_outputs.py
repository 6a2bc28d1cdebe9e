"""The gradients of a styled module whose outputs are plain shards.

Note [Each rank's own loss]
With ``use_local_output``, parameters get the gradient of the *mean* of the ranks' losses, as under
DDP. So a gradient shrinks by W where it enters the module, and grows by W where it leaves through
an input, which gets that of their sum.

The shards may instead become a sharded tensor again, for a loss that the ranks share. Only backward
can tell, by which it meets first: a place where shards *enter* a sharded tensor, or one where they
*exit*. For a shared loss each entry multiplies by W, to make up for the exits, and the work between
them gets the hooks of Note [Local work]. A loss with terms of both kinds is then right too.

Both need to see the graph. A reentrant checkpoint hides its part until it runs a backward of its
own, so a shared loss raises if an entry, a local output or the work between them lies in one.

In a second derivative, a gradient that is W times the true one is itself a factor in the products.
So there the scaling has the derivative 1, and entries keep the factors and hooks that they had.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._compat import engine, functions
from dtensor_cp._core.collectives import Ranks, all_reduce_grad
from dtensor_cp._gradients.local_work import (
    GradKind,
    GraphEdge,
    Region,
    done_kind,
    known_kind,
    mark,
    parameters_are_replicated,
    trail,
)

_FACTOR = "dtensor_cp factor"  # in the metadata of an entry
_HIDDEN = (
    "A loss that the ranks share cannot follow local outputs through a reentrant checkpoint, which "
    "hides its layers from backward. Pass use_reentrant=False, or leave use_local_output out."
)


class _Outputs:
    """What is known of the local outputs on one process group."""

    def __init__(self) -> None:
        self.nodes: weakref.WeakSet[Any] = weakref.WeakSet()
        self.is_any_frozen = False  # such outputs have no node, so any entry may follow them
        self._backward: _Backward | None = None

    def note_crossing(self, ranks: Ranks) -> None:
        if _compat.in_backward():  # a recomputation: the backward that follows is a part of this
            self.backward(ranks).note_recomputation()

    def backward(self, ranks: Ranks) -> "_Backward":
        if self._backward is None:
            has_outputs = self.is_any_frozen or any(map(engine.will_run, list(self.nodes)))
            self._backward = _Backward(ranks, has_outputs)
            _call_at_end(self._end_backward)
        return self._backward

    def _end_backward(self) -> None:
        if self._backward is not None:
            for handle in self._backward.handles:
                handle.remove()
        self._backward = None


_OUTPUTS: weakref.WeakKeyDictionary[Any, _Outputs] = weakref.WeakKeyDictionary()


class _Backward:
    """The state of one backward pass, and of those that are nested in it."""

    def __init__(self, ranks: Ranks, has_outputs: bool) -> None:
        self._ranks, self._has_outputs, self._id = ranks, has_outputs, engine.backward_id()
        self.is_shared: bool | None = None
        self.handles: list[Any] = []
        self._done: dict[Any, GradKind] = {}
        # Those of own losses that are still to be walked, by pass: a nested graph ends with it.
        self._exits: dict[int, list[Any]] = defaultdict(list)
        self._behind_exits: set[Any] = set()
        self._has_shared_term = False
        self._checkpoint: Any = None  # the node that runs the nested backward

    @property
    def _is_nested(self) -> bool:
        return engine.backward_id() != self._id

    def note_recomputation(self) -> None:
        if not self._is_nested:
            self._checkpoint = engine.running_node()

    def at_exit(self, node: Any) -> None:
        self.is_shared = bool(self.is_shared)
        if not self.is_shared:
            self._exits[engine.backward_id()].append(node)
            if self._is_nested and self._checkpoint is not None:
                self._exits[self._id] += (child for child, _ in self._checkpoint.next_functions)

    def at_local_output(self, node: Any) -> None:
        if self._has_shared_term and self._is_nested:
            raise NotImplementedError(_HIDDEN)
        self.at_exit(node)

    def at_entry(self, node: Any, device: torch.device) -> int:
        """The factor for a gradient where shards enter a sharded tensor."""
        if self.is_shared is None:
            self.is_shared = True
        factor = node.metadata.get(_FACTOR) or self._prepare_entry(node, device)
        if torch.is_grad_enabled():  # create_graph
            node.metadata[_FACTOR] = factor
        return factor

    def _prepare_entry(self, node: Any, device: torch.device) -> int:
        if not self.is_shared and self._leads_to_own_loss(node):
            return 1
        self._has_shared_term = True
        if not self._has_outputs:
            return 1
        if self._is_nested:
            raise NotImplementedError(_HIDDEN)
        if not self.is_shared:
            ends = Region(node, partial(known_kind, ranks=self._ranks)).ends()
            takes_outputs = any(functions.function_of(edge.node) is _LocalOutput for edge in ends)
            return self._ranks.size if takes_outputs else 1
        region = Region(node, self._kind_of)
        kinds = region.kinds(is_scaled=True)
        if any("checkpoint" in one.name().lower() for one in kinds):  # other libraries' too
            raise NotImplementedError(_HIDDEN)
        handles = region.add_hooks(self._ranks, True, partial(_scaled, self._ranks))
        self.handles += [] if torch.is_grad_enabled() else handles
        region.starter()()
        region.weights(lambda _: None).check_on_device(self._ranks, device)
        self._done.update(kinds)
        return self._ranks.size

    def _kind_of(self, edge: GraphEdge) -> GradKind:
        if functions.function_of(edge.node) is _LocalOutput:
            return GradKind.AVERAGED
        known = self._done.get(edge.node) or done_kind(edge)
        return known or parameters_are_replicated(edge, self._ranks)

    def _leads_to_own_loss(self, entry: Any) -> bool:
        behind = self._behind_exits
        pending = [*self._exits.pop(self._id, ()), *self._exits.pop(engine.backward_id(), ())]
        while pending:
            if (node := pending.pop()) is not None and node not in behind:
                behind.add(node)
                pending += (child for child, _ in node.next_functions)
        return entry in behind or (self._is_nested and self._checkpoint in behind)


def _call_at_end(function: Callable[[], None]) -> None:
    """Calls ``function`` when backward ends, or when a failed one drops its callbacks."""
    finalizers: list[Callable[[], None]] = []

    def callback() -> None:
        finalizers[0]()

    finalizers.append(weakref.finalize(callback, function))
    engine.at_end_of_backward(callback)


def expect(ranks: Ranks) -> _Outputs:
    """Records that a style gives local outputs on this group."""
    return _OUTPUTS.setdefault(ranks.group, _Outputs())


def are_in_use(group: Any = None) -> bool:
    """Whether a style gives local outputs on this process group, or on any."""
    return bool(_OUTPUTS) if group is None else group in _OUTPUTS


class InputScale:
    """Scales the gradients of a module's inputs, if its outputs turn out to be local."""

    ranks: Ranks | None = None  # set if there are local outputs

    def apply(self, tensor: Tensor) -> Tensor:
        return _Input.apply(tensor, self) if _has_gradient(tensor) else tensor


def local_output(tensor: Tensor, is_shard: bool, ranks: Ranks, is_frozen: bool) -> Tensor:
    """What the caller gets of a shard, or of a replicated output beside one.

    ``is_frozen`` says that the module has no parameter to train.
    """
    if ranks.size == 1:
        return tensor
    outputs = expect(ranks)
    outputs.note_crossing(ranks)
    trail.is_local = True
    if not _has_gradient(tensor):
        outputs.is_any_frozen |= is_frozen
        return tensor
    if is_shard:
        result = _LocalOutput.apply(tensor, ranks)
    else:
        result = _ReplicatedOutput.apply(all_reduce_grad(tensor, ranks), ranks)
    mark(result, GradKind.LOCAL if is_shard else GradKind.REPLICATED)
    outputs.nodes.add(result.grad_fn)
    return result


def note_exit(shard: Tensor, ranks: Ranks) -> Tensor:
    """Marks a `to_local` outside a styled module, which a rank's own loss may follow."""
    if not are_in_use(ranks.group):
        return shard
    _OUTPUTS[ranks.group].note_crossing(ranks)
    if not _has_gradient(shard):
        return shard
    view: Any = shard.view_as(shard)
    view.grad_fn.register_prehook(lambda _: _backward(ranks).at_exit(engine.running_node()))
    return view


def note_entry(
    shard: Tensor,
    ranks: Ranks,
    scale: InputScale | None = None,
    if_shared: Callable[[], None] | None = None,
) -> None:
    """Marks a shard, with a node of its own, that is about to become a sharded tensor.

    ``scale`` is that of the styled module that takes it.
    """
    if are_in_use(ranks.group):
        _OUTPUTS[ranks.group].note_crossing(ranks)
    if shard.grad_fn is not None:
        shard.grad_fn.register_prehook(partial(_on_entry, ranks, scale, if_shared))


def _on_entry(
    ranks: Ranks, scale: InputScale | None, if_shared: Callable[[], None] | None, grads: Any
) -> Any:
    if not are_in_use(ranks.group) or grads[0] is None:
        return None
    backward = _backward(ranks)
    if scale is not None and scale.ranks is not None and not backward.is_shared:
        return None  # the input's own node sees to it
    if if_shared is not None and backward.is_shared is not False:
        if_shared()
    factor = backward.at_entry(engine.running_node(), grads[0].device)
    return None if factor == 1 else (_scaled(ranks, grads[0], factor),)


def _backward(ranks: Ranks) -> _Backward:
    return _OUTPUTS[ranks.group].backward(ranks)


def _scaled(ranks: Ranks, grad: Tensor, factor: float) -> Tensor:
    return _Scaled.apply(grad, factor, ranks) if _has_gradient(grad) else grad * factor


def _has_gradient(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


class _LocalOutput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, ranks: Ranks) -> Tensor:
        ctx.ranks = ranks
        return shard.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        _backward(ctx.ranks).at_local_output(ctx)
        return _scaled(ctx.ranks, grad, 1 / ctx.ranks.size), None


class _ReplicatedOutput(_LocalOutput):
    """With `all_reduce_grad`, averages over the ranks, which is right for either kind of loss."""

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return _scaled(ctx.ranks, grad, 1 / ctx.ranks.size), None


class _Input(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, scale: InputScale) -> Tensor:
        ctx.scale = scale
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        ranks = ctx.scale.ranks
        if ranks is None or (backward := _backward(ranks)).is_shared:
            return grad, None
        backward.at_exit(ctx)
        return _scaled(ranks, grad, ranks.size), None


class _Scaled(torch.autograd.Function):
    """A gradient times a factor, under ``create_graph``. It hands on the kind of the loss."""

    @staticmethod
    def forward(ctx: Any, grad: Tensor, factor: float, ranks: Ranks) -> Tensor:
        ctx.ranks, ctx.is_shared = ranks, _backward(ranks).is_shared
        return grad * factor

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "Local outputs have no third derivative. Leave use_local_output out."
            )
        if (backward := _backward(ctx.ranks)).is_shared is None:
            backward.is_shared = ctx.is_shared
        return grad, None, None
