"""A remembered route gives what the rule would, and is never taken for another call."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import parallelize_module
from torch.overrides import TorchFunctionMode

from dtensor_cp import ContextParallel, ZigZagShard, attention, distribute_tensor, masks
from dtensor_cp._attention import dispatch as executor
from dtensor_cp._tensor import dispatch, meta
from tests.helpers.harness import (
    assert_matches,
    assert_same_gradients,
    on_threads,
    randint,
    randn,
    ranks,
    shuffled,
)
from tests.helpers.models import LanguageModel, causal_mask, dense_attention, initialized

WEIGHT, TABLE = randn(6, 6, seed=1), randn(7, 6, seed=2)
# Neighbours differ only in what a careless signature would leave out.
STEPS = [
    lambda x: x * x,
    lambda x: x * x.exp(),
    lambda x: x.exp() * x,
    lambda x: x.copysign(0.0),
    lambda x: x.copysign(-0.0),
    lambda x: x[None, 1],
    lambda x: x[1, None],
    lambda x: x.sum(0, True),
    lambda x: x.sum(0, False),
    lambda x: x.sum((0, 2)),
    lambda x: x - 2,
    lambda x: 2 - x,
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
    assert len(x._context.cache.routes) > len(STEPS) * 0.8


@ranks(1)
def test_a_remembered_view_is_a_view_and_asks_no_rule(mesh):
    x = distribute_tensor(torch.zeros(2, 7, 6), mesh, [ZigZagShard(1)])
    x.transpose(1, 2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dispatch, "find_route", None)
        view = x.transpose(1, 2)
    view.add_(1)
    assert_matches(x, torch.ones(2, 7, 6))


@ranks(2)
def test_a_remembered_op_refuses_a_stale_operand(mesh):
    x = distribute_tensor(torch.ones(2, 7, 6), mesh, [ZigZagShard(1)])
    x.sin()
    x[:, 0].add_(1)
    with pytest.raises(RuntimeError, match="changed in place"):
        x.sin()


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: -grad)


@ranks(2)
def test_a_remembered_op_follows_a_custom_function(mesh):
    plain = randn(2, 7, 6).requires_grad_()
    x = distribute_tensor(plain, mesh, [ZigZagShard(1)])
    for leaf in (x, plain) * 2:
        Reversed.apply(leaf.sin()).sin().sum().backward()
    assert_matches(x.grad, plain.grad)


@ranks(2)
def test_a_remembered_op_follows_the_dtype_of_autocast(mesh):
    plain, weight = randn(2, 7, 6).float(), WEIGHT.float()
    x = distribute_tensor(plain, mesh, [ZigZagShard(1)])
    for dtype in (torch.bfloat16, torch.float16, torch.bfloat16):
        with torch.autocast("cpu", dtype):
            actual, expected = F.linear(x, weight), F.linear(plain, weight)
        assert actual.dtype == actual.to_local().dtype == dtype
        assert_matches(actual, expected, 2**-6)


@ranks(1)
def test_a_mode_sees_a_remembered_method_on_the_whole_tensor(mesh):
    seen = []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append((func, args[0]))
            return func(*args, **(kwargs or {}))

    x = distribute_tensor(randn(2, 7, 6), mesh, [ZigZagShard(1)])
    x.pow(2)
    with Watch():
        x.pow(2)
    assert seen[0][0] is torch.Tensor.pow and seen[0][1] is x


@ranks(1)
def test_a_memo_is_bounded(mesh):
    x = distribute_tensor(torch.ones(1, 1, 2, 1), mesh, [ZigZagShard(2)])
    for n in range(1, meta._MOST + 20):
        assert x.expand(n, 1, 2, 1).shape == (n, 1, 2, 1)
    for n in range(40):
        attention(x, x, x, masks.sliding_window(n + 1))
    memo = x._context.cache
    assert max(len(memo._metas), len(memo.routes)) <= meta._MOST and len(memo.attention) < 20
    assert_matches(x.expand(3, 1, 2, 1), torch.ones(3, 1, 2, 1))


@pytest.mark.parametrize("order", ["zigzag", "shuffled"])
@ranks(2, 3)
def test_remembered_attention_is_never_taken_for_another_call(mesh, order):
    place = ZigZagShard(2) if order == "zigzag" else shuffled(2, 9, mesh.size())
    plain = randn(2, 4, 9, 4).requires_grad_()
    x, dense = distribute_tensor(plain, mesh, [place]), causal_mask(9)
    same = lambda x: (x, x.sin(), x.cos())  # noqa: E731
    calls = [
        (same, None, None, None),
        (same, masks.causal(), dense, None),
        (same, masks.causal(), dense, 0.3),
        (same, masks.sliding_window(2), dense.triu(-1), None),
        (same, masks.sliding_window(3), dense.triu(-2), None),
        (same, dense.T, dense.T, None),
        (lambda x: (x, x[:, :2].sin(), x[:, 2:].cos()), None, None, None),
        (lambda x: (x, x[:1].sin(), x[:1].cos()), None, None, None),
        (lambda x: (x, x[:, :, 1:].sin(), x[:, :, 1:].cos()), None, None, None),
        (lambda x: (x, x.sin(), x[..., :2].cos()), None, None, None),
    ]
    for inputs, mask, seen, scale in calls * 2:
        actual = attention(*inputs(x), mask, scale=scale)
        expected = dense_attention(*inputs(plain), seen, scale)[0]
        assert_matches(actual, expected)
        pairs = (actual, x), (expected, plain)
        assert_matches(*(torch.autograd.grad(y.square().sum(), leaf)[0] for y, leaf in pairs))
    assert_matches(attention(*same(x), return_lse=True)[1], dense_attention(*same(plain))[1])
    assert bool(x._context.cache.attention) or order == "shuffled"
    with pytest.raises(ValueError, match="strategy"):
        attention(*same(x), strategy="none such")


def check_step(model, reference, batch, length):
    ids = randint(23, batch, length, seed=length)
    results = [one(ids, ids) for one in (model, reference)]
    for loss, _ in results:
        loss.backward()
    for actual, expected in zip(*results, strict=True):
        assert_matches(actual, expected)
    assert_same_gradients(model, reference)


@ranks(2, 3)
def test_answers_pass_from_step_to_step_while_they_hold(mesh):
    reference = initialized(LanguageModel())
    model = parallelize_module(copy.deepcopy(reference), mesh, ContextParallel())
    for batch, length in [(2, 13), (2, 13), (3, 13), (2, 2), (2, 14), (2, 13)]:
        check_step(model, reference, batch, length)
    for one in (model, reference):
        one.blocks[0].requires_grad_(False)
    check_step(model, reference, 2, 13)
    for one in (model, reference):
        one.float().zero_grad()
    check_step(model, reference, 2, 13)


def test_the_second_step_plans_nothing_and_its_model_can_be_copied(monkeypatch):
    planned, plan_rank = [], executor.plan_rank
    monkeypatch.setattr(executor, "plan_rank", lambda *a: planned.append(a[3]) or plan_rank(*a))

    def run(mesh):
        reference = initialized(LanguageModel())
        model = parallelize_module(copy.deepcopy(reference), mesh, ContextParallel())
        for _ in range(2):
            check_step(model, reference, 2, 13)
        assert planned.count(mesh.get_local_rank()) == 1
        twin = copy.deepcopy(model, {id(mesh): mesh})
        twin.zero_grad(), reference.zero_grad()
        check_step(twin, reference, 2, 13)

    on_threads(2, run)
