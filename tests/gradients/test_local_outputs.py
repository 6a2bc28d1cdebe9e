"""``use_local_output`` before a loss that the ranks share, their own losses, or both."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils.checkpoint import checkpoint

from dtensor_cp import ContextParallel, from_local
from tests.helpers.harness import assert_matches, assert_same_gradients, randn, ranks
from tests.helpers.models import Block, initialized

LENGTH, D, ORDER = 6, 4, Shard(1)  # torch's own from_local takes that placement too
X = randn(2, LENGTH, D)
reentrant = partial(checkpoint, use_reentrant=True)


class Pooling(nn.Linear):
    def forward(self, x):
        out = super().forward(x).tanh()
        return out, out.mean(1, keepdim=True)


class Parts(nn.Module):
    """One process holds all tokens as its shard, so each function here is the identity there."""

    def __init__(self):
        super().__init__()
        self.first, self.middle, self.last = (Block(D, head_dim=2) for _ in range(3))
        self.pooling, self.plain, self.mesh = Pooling(D, D), nn.Linear(D, D), None

    def split(self, mesh, takes_shards):
        self.mesh, local = mesh, {"placement": ORDER, "use_local_output": True}
        plan = {
            "first": ContextParallel(**local, input_layouts=ORDER if takes_shards else None),
            "middle": ContextParallel(**local, input_layouts=ORDER),
            "pooling": ContextParallel(**local, input_layouts=ORDER),
            "last": ContextParallel(input_layouts=ORDER),
        }
        return parallelize_module(self, mesh, plan)

    def joined(self, shard, function=from_local):
        return shard if self.mesh is None else function(shard, self.mesh, [ORDER])

    def local(self, x):
        return x if self.mesh is None else x.to_local()

    def total(self, part, how="sum"):
        if self.mesh is None:
            return part
        return DTensor.from_local(part, self.mesh, [Partial(how)]).full_tensor()

    def own(self, shard):
        """The mean of the ranks' losses is the loss of one process."""
        return shard.sin().sum() * (1 if self.mesh is None else self.mesh.size())


def shared(x):
    loss = x.cos().square().sum()
    return loss.full_tensor() if isinstance(loss, DTensor) else loss


def with_a_whole_output(m, x):
    out, pooled = m.pooling(m.first(x))
    return shared(m.joined(out * pooled)) + pooled.square().sum()


def with_several_entries(m, x):
    out = m.plain(m.first(x))
    return shared(m.joined(out) * m.joined(out.sin()) + m.last(out))


def run_in_checkpoints(is_reentrant, m, x):
    run = partial(checkpoint, use_reentrant=is_reentrant)
    return run(lambda t: shared(m.last(t)), run(m.middle, run(m.first, x)))


SHARED = {
    "from_local": lambda m, x: shared(m.joined(m.first(x))),
    "in place": lambda m, x: shared(m.joined(m.first(x) * 2).add_(1)),
    "torch's from_local": lambda m, x: shared(m.joined(m.first(x), DTensor.from_local)),
    "a partial sum": lambda m, x: m.total(m.first(x).square().sum()),
    "a second module": lambda m, x: shared(m.last(m.first(x))),
    "a chain": lambda m, x: shared(m.last(m.middle(m.first(x)))),
    "a layer between": lambda m, x: shared(m.last(m.plain(m.middle(m.plain(m.first(x)))))),
    "back and forth": lambda m, x: shared(m.last(m.local(m.joined(m.first(x)).softmax(1)))),
    "a whole output": with_a_whole_output,
    "several entries": with_several_entries,
    "checkpoints": partial(run_in_checkpoints, False),
    "a reentrant checkpoint after the joining": lambda m, x: shared(
        reentrant(torch.sin, m.joined(m.first(x)))
    ),
}
HIDDEN = {
    "reentrant checkpoints": partial(run_in_checkpoints, True),
    "a layer in a reentrant checkpoint": lambda m, x: shared(
        m.joined(reentrant(m.plain, m.first(x)))
    ),
    "a layer before a reentrant checkpoint": lambda m, x: reentrant(
        lambda t: shared(m.last(t)), m.plain(m.first(x))
    ),
    "a layer after a reentrant checkpoint": lambda m, x: shared(
        m.joined(m.plain(reentrant(m.first, x)))
    ),
    "a reentrant checkpoint first": lambda m, x: shared(
        m.joined(checkpoint(m.first, x, use_reentrant=True))
    ),
    "beside an own loss": lambda m, x: (
        shared(m.joined(out := reentrant(m.first, x))) + m.own(reentrant(m.middle, out))
    ),
    "joined in one beside an own loss": lambda m, x: (
        reentrant(lambda t: shared(m.last(t)), out := m.first(x)) + m.own(m.middle(out))
    ),
}


def with_a_metric(m, x):
    out = m.first(x)
    shared(m.joined(out))
    return m.own(out)


OWN = {
    "a chain": lambda m, x: m.own(m.middle(m.first(x))),
    "a metric": with_a_metric,
    "their mean by torch": lambda m, x: m.total(m.own(m.first(x)), "avg"),
    "back and forth": lambda m, x: m.own(m.local(m.joined(m.first(x)).softmax(1))),
    "a sharded input": lambda m, x: m.own(m.middle(m.joined(m.first(x)).softmax(1))),
    "reentrant checkpoints": lambda m, x: m.own(
        checkpoint(m.middle, checkpoint(m.first, x, use_reentrant=True), use_reentrant=True)
    ),
    "joined before a reentrant checkpoint": lambda m, x: m.own(
        reentrant(m.middle, m.joined(reentrant(m.first, x)).softmax(1))
    ),
    "joined in a reentrant checkpoint": lambda m, x: m.own(
        m.local(reentrant(lambda t: m.joined(t).softmax(1), reentrant(m.first, x)))
    ),
    "back and forth in a reentrant checkpoint": lambda m, x: m.own(
        reentrant(lambda t: m.local(m.joined(t).softmax(1)), m.first(x))
    ),
}
BOTH = {
    "one output": lambda m, x: m.own(out := m.first(x)) + shared(m.joined(out)),
    "own first": lambda m, x: shared(m.joined(out := m.first(x))) + m.own(m.middle(out)),
    "own last": lambda m, x: m.own(out := m.first(x)) + shared(m.last(m.middle(out))),
    "a reentrant checkpoint": lambda m, x: (
        shared(m.joined(out := m.first(x))) + m.own(reentrant(m.middle, out))
    ),
    "two calls": lambda m, x: shared(m.joined(m.first(x))) + m.own(m.first(2 * x)),
}


def check(mesh, loss_of, takes_shards, input_factor=None):
    reference = initialized(Parts())
    model = copy.deepcopy(reference).split(mesh, takes_shards)
    own = (
        (lambda t: t.chunk(mesh.size(), 1)[mesh.get_local_rank()]) if takes_shards else torch.clone
    )
    for _ in range(2):
        x, whole = own(X).clone().requires_grad_(), X.clone().requires_grad_()
        loss_of(model, x).backward()
        loss_of(reference, whole).backward()
        assert_same_gradients(model, reference)
        if input_factor is not None:
            assert_matches(x.grad, input_factor * own(whole.grad))


@ranks(3)
@pytest.mark.parametrize("name", SHARED)
def test_a_shared_loss_gives_the_gradients_of_one_device(mesh, name):
    for takes_shards in (False, True):
        check(mesh, SHARED[name], takes_shards, 1)


@ranks(2)
@pytest.mark.parametrize("name", HIDDEN)
def test_a_shared_loss_through_a_reentrant_checkpoint_raises(mesh, name):
    with pytest.raises(NotImplementedError, match="Pass use_reentrant=False"):
        check(mesh, HIDDEN[name], False)
    check(mesh, SHARED["a layer between"], False, 1)


@ranks(2)
def test_the_reentrant_checkpoints_of_other_code_stay_reentrant(mesh):
    check(mesh, OWN["a chain"], False)
    had_gradients = []

    def recording(x):
        had_gradients.append(torch.is_grad_enabled())
        return x.sin()

    reentrant(recording, X.clone().requires_grad_()).sum().backward()
    assert had_gradients == [False, True]


@ranks(3)
def test_a_residual_stream_of_local_shards(mesh):
    def loss_of(m, x):
        x = m.plain(x) + x
        x = x + m.first(x)
        return shared(m.joined(x + m.middle(x)))

    check(mesh, loss_of, True, 1)


@ranks(3)
@pytest.mark.parametrize("name", OWN)
def test_own_losses_give_the_mean_to_parameters_and_the_sum_to_inputs(mesh, name):
    for takes_shards in (False, True):
        check(mesh, OWN[name], takes_shards, 3)


@ranks(3)
@pytest.mark.parametrize("name", BOTH)
def test_a_loss_with_terms_of_both_kinds(mesh, name):
    check(mesh, BOTH[name], False)


@ranks(2)
def test_each_backward_decides_for_itself_even_after_a_failed_one(mesh):
    reference = initialized(Parts())
    results = []
    for m in (copy.deepcopy(reference).split(mesh, False), reference):
        x = X.clone().requires_grad_()
        out = m.first(x)
        losses = shared(m.joined(out)), m.own(out)
        with x.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
            torch.autograd.grad(losses[0], x, retain_graph=True)
        weight = m.first.up.weight
        results.append(
            [torch.autograd.grad(losses[i], weight, retain_graph=True) for i in (1, 0, 1)]
        )
    for (actual,), (expected,) in zip(*results, strict=True):
        assert_matches(actual, expected)


@ranks(2)
def test_second_derivatives_of_a_shared_loss(mesh):
    reference = initialized(nn.Linear(D, D))
    style = ContextParallel(placement=ORDER, use_local_output=True)
    model = parallelize_module(copy.deepcopy(reference), mesh, style)
    for m, join in [(model, lambda t: from_local(t, mesh, [ORDER])), (reference, torch.clone)]:
        (grad,) = torch.autograd.grad(shared(join(m(X).sin())), m.weight, create_graph=True)
        grad.square().sum().backward()
    assert_same_gradients(model, reference)


def curved(m, x):
    """Attention has no second derivative."""
    return m.pooling(x)[0].sin()


SECOND = {
    "shared": lambda m, x: shared(m.joined(curved(m, x))),
    "a partial sum": lambda m, x: m.total((curved(m, x) * x.cos()).sum()),
    "a whole output": lambda m, x: shared(m.joined((both := m.pooling(x))[0])) + shared(both[1]),
    "own": lambda m, x: m.own(curved(m, x)),
    "own, back and forth": lambda m, x: m.own(m.local(m.joined(curved(m, x)).square())),
    "own first": lambda m, x: shared(m.joined(out := curved(m, x))) + m.own(out),
    "own last": lambda m, x: m.own(out := curved(m, x)) + shared(m.joined(out)),
}


@ranks(3)
@pytest.mark.parametrize("name", SECOND)
def test_second_derivatives_of_each_kind_of_loss(mesh, name):
    def penalty(m, x):
        (grad,) = torch.autograd.grad(SECOND[name](m, x), m.pooling.weight, create_graph=True)
        return grad.square().sum()

    input_factor = {"shared": 1, "a partial sum": 1, "a whole output": 1, "own": 3}.get(name)
    check(mesh, penalty, True, input_factor)
    check(mesh, BOTH["own first"], False)


@ranks(3)
def test_each_ranks_own_penalty_on_its_inputs_gradient(mesh):
    def penalty(m, x):
        (grad,) = torch.autograd.grad(curved(m, x).sum(), x, create_graph=True)
        return m.own(grad)

    check(mesh, penalty, True, 3)


@ranks(3)
@pytest.mark.parametrize("grad", [True, False])
@pytest.mark.parametrize("join", ["joined", "last"])
def test_a_layer_between_frozen_outputs_and_a_shared_loss(mesh, grad, join):
    reference = initialized(Parts())
    reference.first.requires_grad_(False)
    model = copy.deepcopy(reference).split(mesh, False)
    for m in (model, reference):
        with torch.set_grad_enabled(grad):
            features = m.first(X).tanh()
        shared(getattr(m, join)(m.plain(features))).backward()
    assert_same_gradients(model, reference)
