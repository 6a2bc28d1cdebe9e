"""An autograd node with one input and one result, whose backward is a Python function."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from dtensor_cp import _compat

Backward = Callable[[Any, Any], Tensor | None]
_NOT_COMPILED = (
    "Compiled autograd cannot trace the backward of a context-parallel module. Turn it off; "
    "torch.compile still compiles the backward of what it traced in forward."
)


class _AttachedNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, given: list[Any]) -> Tensor:
        result, ctx.way, ctx.materialize_grads = given
        given.append(ctx)  # asking a sharded result for its node would cost more
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Any, ...]:
        if not isinstance(ctx, BackwardCFunction):
            raise NotImplementedError(_NOT_COMPILED)
        backward, state = ctx.way  # type: ignore[attr-defined]
        return backward(state, grad), None


_apply = _compat.direct_apply(_AttachedNode)


def attach(
    result: Tensor, source: Tensor, backward: Backward, state: Any, wants_zeros: bool
) -> Any:
    """Makes ``result``, which has no history yet, depend on ``source``, and returns the node.

    ``source`` gets ``backward(state, grad)``. A missing ``grad`` is None, or zeros if wanted.
    """
    given = [result, (backward, state), wants_zeros]
    (_AttachedNode.apply if _compat.in_transform() else _apply)(source, given)
    return given[3]
