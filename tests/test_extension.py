"""`token_wise` and `head_wise`, against the same code in one process."""

import copy
import ctypes
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from dtensor_cp import (
    ContextParallel,
    GatherWarning,
    ZigZagShard,
    distribute_tensor,
    head_wise,
    token_wise,
)
from tests.helpers.harness import (
    ProcessTest,
    assert_matches,
    assert_same_gradients,
    on_threads,
    placement_named,
    randint,
    randn,
    ranks,
    whole,
)
from tests.helpers.models import initialized

D, HEADS, VOCABULARY = 12, 3, 11


def loaded(tensor):
    """As a kernel sees it: through its address, with no history. No kernel takes an empty one."""
    tensor = tensor.contiguous()
    data = bytearray(ctypes.string_at(tensor.data_ptr(), tensor.nbytes))
    return torch.frombuffer(data, dtype=tensor.dtype).view(tensor.shape)


def fused(plain):
    """An autograd.Function that computes ``plain`` from its arguments' memory."""

    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *tensors):
            ctx.save_for_backward(*tensors)
            return plain(*map(loaded, tensors))

        @staticmethod
        def backward(ctx, *grads):
            tensors = [loaded(t).requires_grad_(t.is_floating_point()) for t in ctx.saved_tensors]
            with torch.enable_grad():
                torch.autograd.backward(plain(*tensors), list(map(loaded, grads)))
            return tuple(tensor.grad for tensor in tensors)

    return Fused.apply


def gated_scan(x, gate, decay):
    """``[batch, seq, heads, size]``, with a decay for each head. It gives the last state too."""
    states = [torch.zeros_like(x[:, 0])]
    for token, kept in zip(x.unbind(1), gate.sigmoid().unbind(1), strict=True):
        states.append(states[-1] * (kept * decay.sigmoid())[..., None] + token)
    return torch.stack(states[1:], 1), states[-1]


def summed_loss(x, weight, labels):
    return F.cross_entropy((x @ weight.T).mT, labels, reduction="sum")


PLAIN = {
    "norm": lambda x, weight: F.rms_norm(x, [D], weight, 1e-6),
    "swiglu": lambda gate, up: F.silu(gate) * up,
    "scan": gated_scan,
    "loss": summed_loss,
}
EXTENDED = {
    "norm": token_wise(fused(PLAIN["norm"])),
    "swiglu": token_wise(fused(PLAIN["swiglu"])),
    "scan": head_wise(fused(gated_scan), head_dim=2, in_dims={2: 0}, out_dims=(2, 1)),
    "loss": token_wise(fused(summed_loss), reduce="sum"),
}


class Model(nn.Module):
    def __init__(self, kernels=PLAIN, wrap=lambda layer: layer):
        super().__init__()
        self.kernels, self.wrap = kernels, wrap
        self.embedding, self.head = (
            nn.Embedding(VOCABULARY, D),
            nn.Linear(D, VOCABULARY, bias=False),
        )
        self.up, self.gate = nn.Linear(D, 2 * D), nn.Linear(D, HEADS)
        self.scale, self.decay = nn.Parameter(torch.ones(D)), nn.Parameter(torch.ones(HEADS))

    def layer(self, x):
        x = self.kernels["swiglu"](*self.up(self.kernels["norm"](x, self.scale)).chunk(2, -1))
        y, last = self.kernels["scan"](x.unflatten(-1, (HEADS, -1)), self.gate(x), self.decay)
        return (y + last[:, None]).flatten(2)

    def forward(self, ids, labels):
        x = self.wrap(self.layer)(self.embedding(ids))
        return self.kernels["loss"](x, self.head.weight, labels) / labels.numel()


def train(model, length):
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
    for step in range(3):
        optimizer.zero_grad()
        ids, labels = (randint(VOCABULARY, 2, length, seed=2 * step + i) for i in range(2))
        losses.append(model(ids, labels.where(labels > 1, -100)))
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).detach()


def pair(mesh, wrap=lambda layer: layer, **options):
    reference, model = initialized(Model()), Model(EXTENDED, wrap).double()
    model.load_state_dict(reference.state_dict())
    return parallelize_module(model, mesh, ContextParallel(strict=True, **options)), reference


@ranks(1, 2, 4)
@pytest.mark.parametrize("length", [1, 2, 3, D, 17])
@pytest.mark.parametrize("order", ["zigzag", "shuffled"])
def test_fused_kernels_train_exactly_and_gather_nothing(mesh, length, order):
    model, reference = pair(mesh, placement=placement_named(order, 1, length, mesh.size()))
    assert_matches(train(model, length), train(reference, length))
    assert_same_gradients(model, reference)


def test_with_no_sharded_argument_nothing_changes():
    reference = initialized(Model())
    model = copy.deepcopy(reference)
    model.kernels = EXTENDED
    assert_matches(train(model, 5), train(reference, 5))


@ranks(2)
def test_without_token_wise_the_error_names_it(mesh):
    with pytest.raises(NotImplementedError, match=r"Fused passes .* dtensor_cp\.token_wise"):
        fused(PLAIN["swiglu"])(*[sharded(mesh, randn(2, 5, D))] * 2)


def sharded(mesh, tensor, dim=1):
    return distribute_tensor(tensor, mesh, [ZigZagShard(dim)], src_data_rank=None)


def check(mesh, extend, function, x, *others, dim=1):
    """Results and all gradients, outside a styled module."""
    runs = []
    for call, first in ((extend(function), sharded(mesh, x, dim)), (function, x.clone())):
        leaves = [first, *map(copy.deepcopy, others)]
        learned = [t.requires_grad_() for t in leaves if t.is_floating_point()]
        results = call(*leaves)
        results = [whole(t) for t in (results if isinstance(results, tuple) else [results])]
        loss = sum(t.sin().sum() for t in results if t.requires_grad)
        runs.append([*results, *torch.autograd.grad(loss, learned)])
    for actual, expected in zip(*runs, strict=True):
        assert_matches(actual, expected)


@ranks(3)
@pytest.mark.parametrize("length", [2, 7])
@pytest.mark.parametrize("shape", [(3, None, 1), (1, None, D), (None, 1), (D,), ()])
def test_plain_arguments_are_cut_where_they_have_tokens(mesh, length, shape):
    other = randn(*(length if size is None else size for size in shape), seed=1)
    extend = partial(token_wise, in_dims={1: 0}) if shape == (None, 1) else token_wise
    check(mesh, extend, torch.mul, randn(3, length, D), other)


@ranks(2)
def test_a_shape_that_leaves_doubt_gathers_unless_in_dims_settles_it(mesh):
    x, scale, ids = randn(2, D, D), randn(D, seed=1), randint(5, 2 * D)

    def scaled(x, scale):
        return x * scale

    for function, other in (scaled, scale), (lambda x, ids: x * ids.view(2, -1, 1), ids):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", GatherWarning)
            check(mesh, token_wise, function, x, other)
    strict = sharded(mesh, x)
    strict._context.strict = True
    with pytest.raises(RuntimeError, match=r"token_wise\(scaled\), without in_dims .* \(12,\)"):
        token_wise(scaled)(strict, scale)


@ranks(2)
@pytest.mark.parametrize("in_dims", [(1, None), {"scale": None}, {1: None}])
def test_in_dims(mesh, in_dims):
    check(
        mesh,
        partial(token_wise, in_dims=in_dims),
        lambda x, scale: x * scale,
        randn(2, D, D),
        randn(D),
    )


@ranks(3)
def test_results_of_several_kinds(mesh):
    def function(x, weight):
        y = x @ weight
        return y.transpose(0, 1), y.square().sum((0, 1)), y.argmax(-1), (y > 0).sum()

    extend = partial(token_wise, reduce=(None, "sum", None, "sum"), out_dims=(0, None, 1, None))
    for length in (2, 7):
        check(mesh, extend, function, randn(3, length, D), randn(D, 5, seed=1))


@ranks(2)
def test_weights_that_the_function_finds_by_itself(mesh):
    x, weight = randn(2, 7, D), randn(D, seed=1).requires_grad_()
    function = lambda x: (x * weight.exp()).sin() * weight  # noqa: E731
    (expected,) = torch.autograd.grad(function(x).sum(), weight)
    (actual,) = torch.autograd.grad(token_wise(function)(sharded(mesh, x)).sum(), weight)
    assert_matches(actual, expected)


class Experts(nn.Module):
    """Each rank's tokens reach other experts."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(D, D) for _ in range(3))

    def forward(self, x, choices):
        out, self.calls = torch.zeros_like(x), getattr(self, "calls", 0) + 1
        for i in choices.unique().tolist():
            out[choices == i] = self.experts[i](x[choices == i])
        return out


@ranks(2, 4)
def test_a_module_keeps_its_state_dict_and_may_branch_on_its_tokens(mesh):
    reference, x, choices = initialized(Experts()), randn(1, 3, D), torch.tensor([[0, 1, 2]])
    module = copy.deepcopy(reference)
    assert token_wise(module) is module
    model = parallelize_module(copy.deepcopy(module), mesh, ContextParallel(strict=True))
    for one in (model, reference):
        one(x, choices).square().sum().backward()
    assert_same_gradients(model, reference)
    assert model.calls == 1 and list(model.state_dict()) == list(reference.state_dict())
    assert all(type(p) is nn.Parameter for p in model.parameters())


@ranks(2)
def test_a_change_in_place_reaches_the_sharded_argument(mesh):
    def function(x, weight, extend=lambda function: function):
        y = x.sin()
        return extend(torch.Tensor.mul_)(y, weight).mul_(2).cos() + y.sum() * 0

    def changed(x, weight, extend=lambda function: function):
        y = x.sin()
        extend(torch.Tensor.mul_)(y, weight)
        return y

    for one in (function, changed):
        check(mesh, lambda f: partial(f, extend=token_wise), one, randn(2, 7, D), randn(D))


@ranks(2)
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: token_wise(torch.sum)(x), 'or reduce="sum"'),
        (lambda x: token_wise(lambda x: x.mT)(x), "Set out_dims to its token dimension"),
        (lambda x: token_wise(torch.sum, reduce="mean"), "For a mean, sum the terms"),
        (lambda x: token_wise(torch.sum, reduce=("sum", None))(x), "Give one for each"),
        (lambda x: token_wise(lambda y: y, in_dims={"z": 0})(x), "in_dims names 'z'"),
        (lambda x: token_wise(torch.mul, in_dims=(1, 0))(x, randn(D)), "the sequence has 7"),
        (lambda x: token_wise(lambda x, n: x + n.add_(1))(x, randn(D)), "in place"),
        (lambda x: token_wise(lambda _: x)(x), "must return plain tensors"),
        (lambda x: token_wise(partial(checkpoint, torch.sin, use_reentrant=True))(x), "reentrant"),
        (lambda x: head_wise(torch.sin, head_dim=1)(x), "the sequence's dimension"),
        (lambda x: head_wise(lambda x: x.sum(1, True), head_dim=2)(x), "Set out_dims to the head"),
    ],
)
def test_refusals(mesh, call, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        call(sharded(mesh, randn(2, 7, D).requires_grad_()))


@ranks(2, 3)
@pytest.mark.parametrize("kv_heads", [1, 2, 4])
def test_grouped_heads_stay_together(mesh, kv_heads):
    def function(x, extend=lambda function: function):
        q, k = x.transpose(1, 2), x[:, :, :kv_heads].transpose(1, 2).cos()
        attend = partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
        return extend(attend)(q, k, k)

    extend = partial(head_wise, head_dim=1)
    check(mesh, lambda f: partial(f, extend=extend), function, randn(2, 7, 4, 5))


@ranks(3)
def test_channels_are_split_by_whole_heads(mesh):
    def function(x, bias):
        return (x + bias).unflatten(-1, (-1, 6)).softmax(-1).cumsum(1).flatten(2)

    check(mesh, partial(head_wise, head_dim=-1, heads=2), function, randn(2, 7, D), randn(D))


class Convolution(nn.Conv1d):
    def forward(self, x):
        return F.conv1d(F.pad(x.mT, (2, 0)), self.weight, self.bias, groups=x.size(-1)).mT


@ranks(2, 5)
def test_a_modules_weights_are_split_with_the_channels(mesh):
    reference, x = initialized(Convolution(4, 4, 3, groups=4)), randn(2, 7, 4)
    model = head_wise(copy.deepcopy(reference), head_dim=2, in_dims={"weight": 0})
    parallelize_module(model, mesh, ContextParallel(strict=True))
    actual, expected = model(x), reference(x)
    assert_matches(actual, expected)
    (actual.square().sum() + expected.square().sum()).backward()
    assert_same_gradients(model, reference)


def test_a_modules_gradients_travel_in_one_bucket():
    def run(mesh):
        layers = token_wise(nn.Sequential(nn.Linear(D, D), nn.Linear(D, D)).double())
        loss = parallelize_module(layers, mesh, ContextParallel())(randn(2, 7, D)).to_local().sum()
        dist.barrier()
        loss.backward()

    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as sums:
        on_threads(2, run)
    assert [call.args[0].numel() for call in sums.call_args_list] == [2 * (D * D + D)] * 2


class TestOnProcesses(ProcessTest):
    world_size = 2

    def check(self, model, reference, run=None):
        assert_matches(train(run or model, 9), train(reference, 9))
        assert_same_gradients(model, reference)

    def test_checkpoints(self):
        for reentrant in (False, True):
            wrap = partial(partial, checkpoint, use_reentrant=reentrant)
            self.check(*pair(self.mesh, wrap))

    def test_ddp_and_fsdp(self):
        model, reference = pair(self.mesh)
        self.check(model, reference, DistributedDataParallel(model))
        model, reference = pair(mesh := self.mesh)
        token_wise(fully_shard(model.up, mesh=mesh))
        model.gate = token_wise(nn.Sequential(fully_shard(model.gate, mesh=mesh)))
        self.check(fully_shard(model, mesh=mesh), reference)

    def test_compile(self):
        model, reference = pair(self.mesh, partial(torch.compile, backend="aot_eager"))
        self.check(model, reference)
        plain = torch.compile(token_wise(torch.sin), backend="eager", fullgraph=True)
        assert_matches(plain(randn(3)), randn(3).sin())

    def test_ranks_draw_their_own_numbers_and_stay_in_step(self):
        mesh, noise = self.mesh, token_wise(lambda x: x * torch.rand(x.shape))
        torch.manual_seed(0)
        x, start = sharded(mesh, torch.ones(1, 9, 4)).requires_grad_(), torch.get_rng_state()
        token_wise(torch.sin)(x)
        assert torch.equal(torch.get_rng_state(), start)
        first, second = checkpoint(noise, x, use_reentrant=False), noise(x)
        first.sum().backward()
        assert_matches(x.grad, first.full_tensor())
        assert len(torch.cat([first.full_tensor(), second.full_tensor()]).unique()) == 2 * 9 * 4
        dist.all_gather(draws := [torch.empty(()), torch.empty(())], torch.rand(()))
        assert draws[0] == draws[1]
