"""torch's ``register_sharding`` and ``local_map`` on our tensors, against one process."""

import copy

import pytest
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.experimental import local_map, register_sharding
from torch.distributed.tensor.parallel import parallelize_module

from dtensor_cp import ContextParallel, GatherWarning, ZigZagShard, distribute_tensor
from tests.helpers.harness import (
    assert_matches,
    assert_same_gradients,
    on_threads,
    placement_named,
    randn,
    ranks,
)
from tests.helpers.models import initialized


@torch.library.custom_op("dtensor_cp_tests::scaled", mutates_args=())
def scaled(x: Tensor, weight: Tensor, shift: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return (x * weight + shift).cumsum(dim), (x * weight).sum()


def _backward(ctx, grad, grad_sum):
    (x, weight), grad = ctx.saved_tensors, grad.flip(ctx.dim).cumsum(ctx.dim).flip(ctx.dim)
    return (grad + grad_sum) * weight, ((grad + grad_sum) * x).sum((0, 1)), grad, None


def _setup(ctx, inputs, output):
    ctx.save_for_backward(*inputs[:2])
    ctx.dim = inputs[3]


scaled.register_fake(lambda x, weight, shift, dim: (torch.empty_like(x), x.new_empty(())))
scaled.register_autograd(_backward, setup_context=_setup)


@register_sharding(torch.ops.dtensor_cp_tests.scaled.default)
def _shardings(x, weight, shift, dim):
    split = [Shard(d) for d in range(x.ndim - 1) if d != dim]
    replicated = [Replicate()] * 2, [*[Replicate()] * 3, None]
    return [replicated, *(([one, Partial()], [one, Replicate(), one, None]) for one in split)]


class Layer(nn.LayerNorm):
    def forward(self, x, function):
        return function(x.sin(), self.weight) * x


def check(mesh, function, length, order="zigzag", strict=True):
    reference, x = initialized(Layer(4, bias=False)), randn(2, length, 4)
    style = ContextParallel(placement=placement_named(order, 1, length, mesh.size()), strict=strict)
    model = parallelize_module(copy.deepcopy(reference), mesh, style)
    leaves = [x.clone().requires_grad_() for _ in range(2)]
    actual, expected = model(leaves[0], function), reference(leaves[1], function)
    assert_matches(actual, expected)
    (actual.square().sum() + expected.square().sum()).backward()
    assert_matches(leaves[0].grad, leaves[1].grad)
    assert_same_gradients(model, reference)


@ranks(3)
@pytest.mark.parametrize("length", [2, 7])
@pytest.mark.parametrize("op", [scaled, torch.ops.dtensor_cp_tests.scaled], ids=["op", "packet"])
def test_a_registered_rule_keeps_the_tokens_on_their_ranks(mesh, length, op):
    shift = randn(2, length, 4, seed=1)
    check(mesh, lambda x, weight: torch.add(*op(x, weight, shift, dim=2)), length, "shuffled")


def test_a_call_that_no_rule_splits_is_gathered():
    def function(x, weight):
        return scaled(x, weight, randn(2, 7, 4, seed=1), 1)[0]

    with pytest.warns(GatherWarning, match="scaled"):
        on_threads(2, lambda mesh: check(mesh, function, 7, strict=False))


def test_a_rule_for_one_of_atens_ops_holds_for_its_function(monkeypatch):
    propagator = DTensor._op_dispatcher.sharding_propagator
    for table in ("op_strategy_funcs", "op_to_schema_info"):
        monkeypatch.setattr(propagator, table, dict(getattr(propagator, table)))

    @register_sharding(torch.ops.aten.renorm.default)
    def _(x, p, dim, maxnorm):
        return [([Shard(dim)], [Shard(dim), None, None, None])]

    on_threads(2, lambda mesh: check(mesh, lambda x, weight: (x * weight).renorm(2, 1, 0.5), 7))


@ranks(3)
@pytest.mark.parametrize("length", [2, 7])
@pytest.mark.parametrize("placement", [Shard(1), ZigZagShard(1), None])
def test_local_map(mesh, length, placement):
    def function(x, weight):
        own = [placement] if placement else list(getattr(x, "placements", ()))
        work = lambda x, weight: (x * weight, (x * weight).sum())  # noqa: E731
        y, total = local_map(work, (own, [Partial()]), (own, None), redistribute_inputs=True)(
            x, weight
        )
        return y + total

    check(mesh, function, length, "shuffled")


@ranks(2)
def test_local_map_outside_a_styled_module(mesh):
    x = distribute_tensor(randn(2, 7, 4), mesh, [ZigZagShard(1)])
    assert_matches(local_map(torch.sin, [ZigZagShard(1)])(x), randn(2, 7, 4).sin())
    with pytest.raises(ValueError, match=r"got tokens placed as ZigZagShard.*token_wise"):
        local_map(torch.sin, [Shard(1)])(x)
