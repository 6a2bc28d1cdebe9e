"""True gradients for the weights of plain code that runs on each rank's own tokens.

Note [Local work]
Between `to_local` and `from_local` no rule of ours sees the ops, so a replicated tensor that they
use gets only this rank's partial gradient. `from_local` therefore walks the autograd graph back,
and puts a hook on each edge to a replicated tensor, which all-reduces it.

A node that depends on a shard is local. Any other may be either: ``table[own_positions]`` differs
between ranks, while ``1 + weight`` does not, and may get true gradients from elsewhere too. So a
part is multiplied by W on its way into such a node, and what comes out at a replicated tensor is
averaged. That turns the parts into their sum, and leaves a true gradient as it is.
"""

import threading
from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from dtensor_cp import _compat
from dtensor_cp._compat import engine, functions
from dtensor_cp._core.collectives import Ranks, _AllReduce, _Reshard, all_reduce
from dtensor_cp._core.failures import collective
from dtensor_cp._core.seeds import derive_seed

_KEY = "dtensor_cp"  # in a node's metadata
_SHARDED_WORK = {
    "_AttachedNodeBackward",
    "_RewrapBackward",
    "_AllReduceGradBackward",
    "_HandOverBackward",
}
_UNLIKE_WEIGHTS = (
    "The ranks used different weights on their local tokens, or used them in another order, so "
    "the gradients cannot be summed. Run each weight on every rank, if need be on no tokens."
)


class GradKind(Enum):
    """The gradient that a tensor in the graph expects. The walk goes on through the first two."""

    UNKNOWN = auto()
    COMPUTED_LOCALLY = auto()
    LOCAL = auto()  # it takes this rank's gradient as it is
    REPLICATED = auto()  # it takes the true gradient
    AVERAGED = auto()  # it takes any gradient whose mean over the ranks is the true one


class _Trail(threading.local):
    """Whether the thread last called `to_local` or `from_local`.

    That tells whether a custom function's results differ between ranks.
    """

    is_local = False


trail = _Trail()


class GraphEdge(NamedTuple):
    node: Any
    output: int


KindOf = Callable[[GraphEdge], GradKind]
_OPEN = GradKind.UNKNOWN, GradKind.COMPUTED_LOCALLY


def mark(tensor: Tensor, kind: GradKind) -> None:
    """Records the tensor's kind on its autograd node."""
    with _compat.without_subclass_overrides():
        node: Any = tensor.grad_fn
        if node is not None:
            node.metadata[_KEY, tensor.output_nr] = kind


def known_kind(edge: GraphEdge, ranks: Ranks) -> GradKind:
    """A tensor's kind, as far as its mark or the class of its node tells."""
    node, function = edge.node, functions.function_of(edge.node)
    if (marked := node.metadata.get((_KEY, edge.output))) is not None:
        return marked
    if function is _AllReduce or function is _Reshard:
        return (
            GradKind.REPLICATED
            if function is _AllReduce or node.back[0] is None
            else GradKind.LOCAL
        )
    if (stock := functions.stock_to_local(node)) is not None:
        ours = set(dist.get_process_group_ranks(ranks.group))
        for group, placement in zip(stock[0].get_all_groups(), stock[1], strict=True):
            if ours <= (theirs := set(dist.get_process_group_ranks(group))):
                return (
                    GradKind.REPLICATED
                    if placement.is_replicate() or ours != theirs
                    else GradKind.LOCAL
                )
    return GradKind.LOCAL if node.name() in _SHARDED_WORK else GradKind.UNKNOWN


def leaf_of(edge: GraphEdge) -> Tensor | None:
    return edge.node.variable if edge.node.name().endswith("::AccumulateGrad") else None


def parameters_are_replicated(edge: GraphEdge, ranks: Ranks) -> GradKind:
    """Classifies a tensor in a graph whose leaves are local, unless they are parameters."""
    if (leaf := leaf_of(edge)) is None:
        return known_kind(edge, ranks)
    return GradKind.REPLICATED if isinstance(leaf, nn.Parameter) else GradKind.LOCAL


class Weights:
    """A digest of the weights that a rank will all-reduce gradients for, in their order."""

    def __init__(self, names: Sequence[object] = ()) -> None:
        self.digest = derive_seed(*names) if names else 0

    def check(self, digests: Sequence[int]) -> None:
        """Raises unless all ranks have the same digest."""
        if len(set(digests)) > 1:
            raise RuntimeError(_UNLIKE_WEIGHTS)

    def check_on_device(self, ranks: Ranks, device: torch.device) -> None:
        """Compares the digests with an all-reduce of their own. The host does not wait."""
        if not self.digest or device.type == "meta":
            return
        with _compat.outside_selective_checkpoint():
            bounds = torch.arange(-1, 2, 2, device=device) * self.digest
            with collective("checking the weights that were used on local tokens", ranks.group):
                dist.all_reduce(bounds, dist.ReduceOp.MAX, ranks.group)
            _compat.assert_on_device(bounds.sum() == 0, _UNLIKE_WEIGHTS)


NO_WEIGHTS = Weights()


class Region:
    """The autograd nodes from a local ``root`` back to the tensors whose kind is known."""

    def __init__(self, root: Any, kind_of: KindOf) -> None:
        self._edges: dict[Any, list[tuple[int, GraphEdge, GradKind]]] = {}
        self._is_local: dict[Any, bool] = {}
        self._sums: dict[GraphEdge, _GradientSum] = {}
        local, pending = {root}, [root]
        while pending:
            node = pending[-1]
            if node not in self._edges:
                edges = enumerate(map(GraphEdge._make, node.next_functions))
                found = [(i, edge, kind_of(edge)) for i, edge in edges if edge.node is not None]
                self._edges[node] = found
                local.update(
                    edge.node for _, edge, kind in found if kind is GradKind.COMPUTED_LOCALLY
                )
                pending += (e.node for _, e, k in found if k in _OPEN and e.node not in self._edges)
                continue
            pending.pop()
            self._is_local[node] = node in local or any(
                self._leads_to_local(edge, kind) for _, edge, kind in self._edges[node]
            )

    def _leads_to_local(self, edge: GraphEdge, kind: GradKind) -> bool:
        return self._is_local[edge.node] if kind in _OPEN else kind is GradKind.LOCAL

    def ends(self) -> list[GraphEdge]:
        return [e for edges in self._edges.values() for _, e, kind in edges if kind not in _OPEN]

    def add_hooks(
        self,
        ranks: Ranks,
        is_scaled: bool = False,
        times: Callable[[Tensor, float], Tensor] = torch.mul,
    ) -> list[Any]:
        """Hooks the edges that leave the region, and returns the handles.

        ``is_scaled`` says that the root gets W times its gradient.
        """
        handles = []
        for node in sorted(self._edges, key=engine.order_of, reverse=True):
            scale = ranks.size if is_scaled or not self._is_local[node] else 1
            for i, edge, kind in self._edges[node]:
                if kind is GradKind.REPLICATED:
                    # The last use of a tensor sends, so that is its place in the order.
                    summed = self._sums[edge] = self._sums.pop(edge, _GradientSum(ranks))
                    summed.uses += 1
                    handles.append(node.register_hook(partial(summed.add, i, 1 / scale)))
                    continue
                is_unscaled = (
                    kind is GradKind.LOCAL if is_scaled else self._leads_to_local(edge, kind)
                )
                if (factor := (1 if is_unscaled else ranks.size) / scale) != 1:
                    handles.append(node.register_hook(partial(_multiply, times, i, factor)))
        return handles

    def starter(self) -> Callable[..., None]:
        """A function to call in each backward, before the root runs. It holds no node."""
        return partial(_start, list(self._sums.values()))

    def kinds(self, is_scaled: bool = False) -> dict[Any, GradKind]:
        """The kind of each node for a later walk, once the hooks are in place."""
        return {
            node: GradKind.LOCAL if is_local and not is_scaled else GradKind.AVERAGED
            for node, is_local in self._is_local.items()
        }

    def mark_as_done(self) -> None:
        for node, kind in self.kinds().items():
            node.metadata[_KEY] = kind

    def weights(self, name_of: Callable[[Tensor], str | None]) -> Weights:
        leaves = map(leaf_of, self._sums)
        return Weights([None if w is None else (name_of(w), tuple(w.shape)) for w in leaves])


def done_kind(edge: GraphEdge) -> GradKind | None:
    """The kind that an earlier walk gave this tensor, if any."""
    return edge.node.metadata.get(_KEY)


class _GradientSum:
    """One all-reduce for all uses of a replicated tensor, whose number may depend on the rank."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self.uses = ranks, 0
        self._backward, self._left = -1, 0
        self._held: Tensor | None = None

    def start(self) -> None:
        self._backward, self._left, self._held = engine.backward_id(), self.uses, None

    def add(self, i: int, factor: float, grads: tuple[Any, ...], _: Any) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "create_graph=True cannot follow a weight that is used on local tokens. Apply the "
                "weight to the sharded tensor, and not to its `to_local()`."
            )
        grad = grads[i] if factor == 1 or grads[i] is None else grads[i] * factor
        # A backward that did not come through the root runs only some uses, so each one sends.
        if self._backward == engine.backward_id():
            if self._held is not None:
                grad = self._held if grad is None else self._held + grad
            self._left -= 1
            self._held, grad = (grad, None) if self._left else (None, grad)
        return (*grads[:i], None if grad is None else self._summed(grad), *grads[i + 1 :])

    def _summed(self, grad: Tensor) -> Tensor:
        if not isinstance(grad, DTensor):
            return all_reduce(grad.to_dense(), self._ranks)
        part, layout = all_reduce(grad.to_local(), self._ranks), (grad.device_mesh, grad.placements)
        return DTensor.from_local(part, *layout, shape=grad.shape, stride=grad.stride())


def _start(sums: list[_GradientSum], *_: Any) -> None:
    for summed in sums:
        summed.start()


def _multiply(times: Any, i: int, factor: float, grads: tuple[Any, ...], _: Any) -> tuple[Any, ...]:
    return (*grads[:i], None if grads[i] is None else times(grads[i], factor), *grads[i + 1 :])
