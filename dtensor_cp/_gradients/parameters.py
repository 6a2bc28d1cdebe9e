"""Chooses how each parameter's partial gradients are added up.

Note [Leaving the sum to a wrapper]
DDP or FSDP2 over a group that includes our W ranks adds up their gradients in any case. W copies
of the true gradient have the same sum as each rank's part times W. So we pass that on, and send
nothing, whatever the wrapper divides by. Only backward can tell whether the wrapper alone will see
it: for `autograd.grad`, if a parameter has a hook, or if DDP will not get all the gradients that it
waits for, the sum is ours as ever.
"""

from collections.abc import Hashable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dtensor_cp._compat import engine
from dtensor_cp._core.collectives import Ranks, all_reduce, gather_integers
from dtensor_cp._gradients.buckets import GradientBuckets, Handover, RecomputedBuckets, local_part
from dtensor_cp._gradients.wrappers import Ddp, Fsdp, Wrapper, fsdp_of


class ParameterGradients:
    """Routes the parameters' gradients of one forward pass and its recomputations."""

    def __init__(self, ranks: Ranks, ddp: Ddp | None) -> None:
        self._ranks, self._ddp = ranks, ddp
        self._members = frozenset(dist.get_process_group_ranks(ranks.group))
        self._choice = _HandoverChoice(ranks)
        self._recomputation: Hashable = None
        self._scopes: dict[Hashable, GradientBuckets | RecomputedBuckets] = {}

    def all_reduce_grad(self, parameter: Tensor, own: GradientBuckets | None) -> Tensor | None:
        """What to compute with in place of ``parameter``, or None if it is summed on its own.

        ``own`` are the buckets of the styled module, while it runs.
        """
        fsdp = fsdp_of(parameter)
        wrapper = self._ddp if self._ddp is not None and self._ddp.holds(parameter) else fsdp
        handover = None
        # W times a part might overflow in fp16.
        if wrapper and self._members <= wrapper.members and parameter.dtype != torch.float16:
            handover = partial(self._choice.hand_over, wrapper, id(parameter))
        # Waiting for a bucket would only delay the wrapper's own reduction.
        if handover is None or (wrapper and wrapper.was_hooked):
            shared = None if own is None else own.all_reduce_grad(parameter, handover)
            if shared is None and (scope := self._scope(fsdp, own is not None)) is not None:
                shared = scope.all_reduce_grad(parameter, handover)
            if shared is not None or handover is None:
                return shared
        return _HandOver.apply(local_part(parameter), handover, self._ranks)

    def note_hidden_use(self) -> None:
        """Records that a custom function uses a parameter, as a reentrant checkpoint does."""
        if self._ddp is not None:
            self._ddp.has_hidden_uses = True

    def _scope(
        self, fsdp: Fsdp | None, in_styled_module: bool
    ) -> GradientBuckets | RecomputedBuckets | None:
        """Buckets for a parameter that the styled module's own do not hold."""
        recomputation = engine.recomputation_id()
        if recomputation != self._recomputation:
            self._recomputation, self._scopes = recomputation, {}
        if fsdp is not None and (call := fsdp.group.call) is not None:
            # FSDP2 takes the gradients when backward leaves this call, so they wait within it.
            if recomputation is None and not in_styled_module:
                return None
            if (fsdp, call) not in self._scopes:
                trained = (p for p in fsdp.group.parameters() if p.requires_grad)
                self._scopes[fsdp, call] = GradientBuckets(trained, self._ranks)
            return self._scopes[fsdp, call]
        if recomputation is not None and None not in self._scopes:
            self._scopes[None] = RecomputedBuckets(self._ranks)
        return self._scopes.get(None)


class _HandoverChoice:
    """Decides in backward, alike on all ranks, whether DDP or FSDP2 sums a gradient for us.

    Nodes hold it, so it must hold no node.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._hooked: dict[Hashable, bool] = {}

    def hand_over(self, wrapper: Wrapper, parameter_id: int, node: Any, grad: Tensor) -> Any:
        """What to pass on for the partial gradient ``grad``, or None if we must sum it."""
        if torch.is_grad_enabled() or not engine.will_accumulate(node):
            return None
        if wrapper.key not in self._hooked:
            # One rank alone may have a hook, as for logging.
            own = (
                any(map(engine.has_gradient_hooks, wrapper.watched())) or not wrapper.will_finish()
            )
            everyone = gather_integers([own], self._ranks, grad.device)
            self._hooked[wrapper.key] = any(flag for (flag,) in everyone)
        wrapper.was_hooked = self._hooked[wrapper.key]
        if wrapper.claim(parameter_id) and not wrapper.was_hooked:
            return grad * self._ranks.size
        return None


class _HandOver(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor, handover: Handover, ranks: Ranks) -> Tensor:
        ctx.handover, ctx.ranks = handover, ranks
        return parameter.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        part = ctx.handover(ctx, grad)
        return all_reduce(grad, ctx.ranks) if part is None else part, None, None
