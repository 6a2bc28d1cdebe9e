"""A remembered route gives what the rule would, and is never taken for another call."""

import pytest
import torch
import torch.nn.functional as F
from harness import assert_matches, randn, ranks, shuffled
from torch.distributed.tensor import DTensor

from dtensor_cp import ZigZagShard, distribute_tensor
from dtensor_cp._tensor import dispatch

WEIGHT, TABLE = randn(6, 6, seed=1), randn(7, 6, seed=2)
# Neighbours differ only in what a careless signature would leave out.
STEPS = [
    lambda x: x * x,
    lambda x: x * x.exp(),
    lambda x: x.exp() * x,
    lambda x: x.copysign(0.0),
    lambda x: x.copysign(-0.0),
    lambda x: x + TABLE,
    lambda x: x + TABLE[:1],
    lambda x: x.float() + TABLE,
    lambda x: x.sum(0, keepdim=True),
    lambda x: x.sum(2, keepdim=True),
    lambda x: x.sum(dim=0),
    lambda x: x.add(x.sin(), alpha=2),
    lambda x: x.add(x.sin(), alpha=3),
    lambda x: x[..., :3],
    lambda x: x[..., 3:],
    lambda x: x[..., ::3],
    lambda x: x[0],
    lambda x: x[1],
    lambda x: x[:, 1:].cos(),
    lambda x: x[:, :-1].cos(),
    lambda x: x.transpose(0, 1).cos(),
    lambda x: x.transpose(1, 2).contiguous(),
    lambda x: x.contiguous(),
    lambda x: x.view(2, 7, 2, 3).transpose(1, 2).reshape(2, 2, 7, 3),
    lambda x: x.flatten(0, 1),
    lambda x: torch.cat([x.sin(), x.cos()], -1),
    lambda x: torch.cat([x.sin(), x.cos()], 0),
    lambda x: F.linear(x, WEIGHT),
    lambda x: F.linear(x, WEIGHT, WEIGHT[0]),
    lambda x: F.layer_norm(x, (6,), WEIGHT[0]),
    lambda x: x.softmax(-1),
    lambda x: x.detach() * x,
]


@pytest.mark.parametrize("order", ["zigzag", "shuffled"])
@ranks(2, 8)
def test_the_second_time_is_as_the_first(mesh, order):
    place = ZigZagShard(1) if order == "zigzag" else shuffled(1, 7, mesh.size())
    plain = randn(2, 7, 6).requires_grad_()
    x = distribute_tensor(plain, mesh, [place])
    for step in STEPS * 2:
        actual, expected = step(x), step(plain)
        assert isinstance(actual, DTensor)
        assert_matches(actual, expected)
        assert actual.is_contiguous() == expected.is_contiguous()
        pairs = (actual, x), (expected, plain)
        assert_matches(*(torch.autograd.grad(y.square().sum(), leaf)[0] for y, leaf in pairs))
    assert len(x._context.memo.shortcuts) > len(STEPS) * 0.8


@ranks(1)
def test_a_remembered_view_is_a_view_and_asks_no_rule(mesh):
    x = distribute_tensor(torch.zeros(2, 7, 6), mesh, [ZigZagShard(1)])
    x.transpose(1, 2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dispatch, "find_route", None)
        view = x.transpose(1, 2)
    view.add_(1)
    assert_matches(x, torch.ones(2, 7, 6))
