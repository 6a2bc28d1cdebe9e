"""Private names of the autograd engine."""

import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from dtensor_cp import _compat

_RESERVED = 2048
_thread = threading.local()


running_node = torch._C._current_autograd_node


def backward_id() -> int:
    return torch._C._current_graph_task_id()


def recomputation_id() -> Hashable:
    """In backward, a key for the running node, which may be recomputing. Otherwise None."""
    node = running_node()
    return None if node is None else (backward_id(), node._sequence_nr())


def has_gradient_hooks(leaf: Tensor) -> bool:
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks)


def will_reach(leaf: Tensor) -> bool:
    """Whether this backward adds to its ``.grad``."""
    return leaf.requires_grad and will_accumulate(torch.autograd.graph.get_gradient_edge(leaf).node)


def will_accumulate(node: Any) -> bool:
    """Whether this backward adds to ``.grad`` of the leaf that a chain of nodes starts from."""
    while node.next_functions:
        node = node.next_functions[0][0]
    return will_run(node)


def will_run(node: Any) -> bool:
    try:
        return torch._C._will_engine_execute_node(node)  # type: ignore[attr-defined]
    except RuntimeError:  # its answer for a leaf that `autograd.grad` was asked for
        return False


def order_of(node: Any) -> int:
    """A node's sequence number. Among one thread's nodes, higher numbers run first."""
    return node._sequence_nr()


def at_end_of_backward(callback: Callable[[], Any]) -> None:
    """Calls ``callback`` when the running backward ends, unless it fails."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def postpone(node: Any, place: int) -> None:
    """Makes ``node`` run after all nodes that are made from now on; ``place`` 0 runs last.

    The engine runs nodes with higher numbers first. Equal numbers would leave the order to chance,
    so each thread sets a range aside, by making nodes that it throws away.
    """
    if not hasattr(_thread, "first"):
        with _compat.outside_selective_checkpoint():
            leaf = torch.empty(0, device="cpu", requires_grad=True)
            nodes: list[Any] = [leaf.view(0).grad_fn for _ in range(_RESERVED)]
        _thread.first = nodes[0]._sequence_nr()
    if place < _RESERVED:
        node._set_sequence_nr(_thread.first + place)
