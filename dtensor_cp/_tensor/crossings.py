"""Where shards leave a sharded tensor as plain ones, and where they enter one again.

Inside a styled module, Note [Local work] applies to what lies between. Outside, the gradients are
the user's to reduce, unless the shards come from a style: see Note [Each rank's own loss].
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dtensor_cp._core.collectives import Ranks
from dtensor_cp._gradients import local_outputs
from dtensor_cp._gradients.local_work import NO_WEIGHTS, GradKind, Weights, mark
from dtensor_cp._tensor.context import Context, note_use, running_context
from dtensor_cp._tensor.local import LocalTensor, as_local, as_plain, sum_weights, trail
from dtensor_cp._tensor.sharded import Sharded, shard_of


def to_local(x: Sharded) -> Tensor:
    shard, context = shard_of(x), x._context
    if context.ranks.size == 1:
        return shard
    mark(shard, GradKind.LOCAL)
    trail.is_local = True
    if context.call is None:
        return local_outputs.note_exit(shard, context.ranks)
    note_use(context)
    return as_local(shard, context)


def enter(
    local: Tensor,
    ranks: Ranks,
    scale: local_outputs.InputScale | None = None,
    if_shared: Callable[[], None] | None = None,
) -> tuple[Tensor, Weights]:
    """The shard to wrap for ``local``, and the weights behind it, for the caller to check.

    The last two arguments are those of `local_outputs.note_entry`.
    """
    context = context_around(local, ranks)
    plain, trail.is_local = as_plain(local), False
    has_gradient = plain.requires_grad and torch.is_grad_enabled()
    is_hooked = has_gradient and (context is not None or local_outputs.are_in_use(ranks.group))
    shard = _Entry.apply(plain) if is_hooked else plain.view_as(plain)
    if context is not None and has_gradient:
        return shard, sum_weights(shard.grad_fn, context)
    if context is None and ranks.size > 1:
        local_outputs.note_entry(shard, ranks, scale, if_shared)
    return shard, NO_WEIGHTS


def context_around(local: Tensor, ranks: Ranks | None = None) -> Context | None:
    """That of the styled module inside which ``local`` is used, if it runs on ``ranks``."""
    if isinstance(local, LocalTensor) and ranks in (None, local._context.ranks):
        return local._context
    return running_context(ranks)


class _Entry(torch.autograd.Function):
    """A node for hooks. That of a view would drop out of the graph at an in-place op."""

    @staticmethod
    def forward(ctx: Any, local: Tensor) -> Tensor:
        return local.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad
