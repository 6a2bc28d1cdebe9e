"""Plain code on a rank's own tokens, inside a styled module, against one process."""

import copy
import pickle
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from dtensor_cp import (
    ContextParallel,
    GatherWarning,
    ZigZagShard,
    attention,
    distribute_tensor,
    from_local,
)
from tests.helpers.harness import (
    ProcessTest,
    assert_matches,
    assert_same_gradients,
    on_threads,
    randn,
    ranks,
    shuffled,
)
from tests.helpers.models import initialized

D = 4
CASES = {}


def case(function):
    """``function(module, x, gain)`` is a forward pass, for sharded and for plain ``x``."""
    CASES[function.__name__] = function
    return function


def local(x):
    return x.to_local() if isinstance(x, DTensor) else x


def like(x, shard, **options):
    if not isinstance(x, DTensor):
        return shard
    return from_local(shard, x.device_mesh, x.placements, **options)


def summed(x, part):
    if not isinstance(x, DTensor):
        return part
    return DTensor.from_local(part, x.device_mesh, [Partial()]).full_tensor()


class Kernel(torch.autograd.Function):
    """As a fused kernel: it reads pointers, and fills a tensor that no op has made."""

    @staticmethod
    def forward(ctx, x, weight):
        x.data_ptr()
        ctx.save_for_backward(x, weight)
        return torch.empty(x.shape, dtype=x.dtype).copy_(x * weight)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad * weight, (grad * x).sum((0, 1))


class Pooled(torch.autograd.Function):
    """Takes the sharded tensor, and gives a whole one."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return (x * weight).sum((0, 1))

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return torch.ones_like(x) * grad * weight, grad * x.sum((0, 1))


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.first, self.a, self.b = (nn.Linear(D, D) for _ in range(3))
        self.w, self.table = nn.Parameter(torch.ones(D)), nn.Parameter(torch.ones(16, D))

    def forward(self, x, gain):
        return self.function(self, self.first(x), gain)


@case
def weights_and_layers(m, x, gain):
    return like(x, m.b(m.a(local(x) * m.w).tanh()) + m.a(local(x)))


@case
def tokens_that_need_no_gradient(m, x, gain):
    return like(x, m.a(local(x.detach())) * m.w) + x


@case
def a_weight_that_is_also_used_on_the_sharded_tensor(m, x, gain):
    return m.a(like(x, m.a(local(x * m.w)) * m.w))


@case
def a_tensor_that_gets_true_gradients_too(m, x, gain):
    tokens, scale = local(x), 1 + m.w.exp()
    return like(x, tokens * scale) * scale + scale.square().sum()


@case
def rows_that_differ_between_ranks(m, x, gain):
    positions = local(torch.zeros_like(x[:1, :, 0], dtype=torch.int64) + torch.arange(x.size(1)))
    rows = m.table[torch.tensor(positions.tolist(), dtype=torch.int64)]
    return like(x, local(x) * rows) + like(x, rows.expand(2, -1, -1).sin())


@case
def whole_inputs_and_activations(m, x, gain):
    pooled = m.a(x.mean(1, keepdim=True)) + x[:, :1].amax(1, keepdim=True) + x[:, 0, None]
    return like(x, local(x) * pooled * gain * Pooled.apply(x, m.w)) + pooled * gain


@case
def a_kernel(m, x, gain):
    return like(x, Kernel.apply(Kernel.apply(local(x), m.w), m.w.cos()), shape=x.shape)


@case
def several_results_of_one_piece_of_work(m, x, gain):
    hidden = m.a(local(x))
    like(x, hidden * m.w)  # unused
    return like(x, m.b(hidden)) * like(x, hidden.sin() * m.w)


@case
def a_loop_as_long_as_the_ranks_tokens(m, x, gain):
    return like(x, torch.cat([m.a(piece) for piece in local(x).split(2, 1)], 1))


@case
def a_buffer_and_changes_in_place(m, x, gain):
    tokens = local(x)
    buffer = torch.zeros(tokens.shape, dtype=x.dtype)
    buffer[..., :2] = (tokens * m.w)[..., 2:]
    return like(x, m.a(buffer)).add_(x).mul_(m.w)


@case
def a_change_of_the_shard_itself(m, x, gain):
    y = x * m.w
    local(y).add_(m.w.sin()).add_(m.a(local(x)))
    return y * m.w


@case
def a_sum_by_torchs_from_local(m, x, gain):
    return summed(x, Kernel.apply(local(x), m.w).square().sum()) * m.w.sum()


@case
def a_mean_by_torchs_from_local(m, x, gain):
    part = m.a(local(x)).square().sum()
    if not isinstance(x, DTensor):
        return part / 3
    return DTensor.from_local(part, x.device_mesh, [Partial("avg")]).full_tensor()


@case
def a_weight_that_is_declared_partial(m, x, gain):
    weight = m.w
    if isinstance(x, DTensor):
        weight = DTensor.from_local(weight, x.device_mesh, [Replicate()])
        weight = weight.to_local(grad_placements=[Partial()])
    return summed(x, m.a(local(x) * weight.exp()).square().sum())


@case
def a_local_statistic_beside_the_sharded_tensor(m, x, gain):
    count = local(torch.ones_like(x)).sum()
    if isinstance(x, DTensor):
        dist.all_reduce(count, group=x.device_mesh.get_group())
    return x / count


for reentrant in (False, True):

    def around(m, x, gain, reentrant=reentrant):
        def work(x, gain):
            return m.b(like(x, m.a(local(x)) * gain * m.w))

        return checkpoint(work, x, gain, use_reentrant=reentrant)

    def between(m, x, gain, reentrant=reentrant):
        def work(tokens, weight):
            return m.a(tokens * weight) * (1 + m.w)

        pooled = checkpoint(m.b, gain, use_reentrant=reentrant)
        return like(x, checkpoint(work, local(x) * pooled, m.w.sin(), use_reentrant=reentrant))

    def across(m, x, gain, reentrant=reentrant):
        return like(x, m.b(checkpoint(lambda x: m.a(local(x)), x, use_reentrant=reentrant)))

    for function in (around, between, across):
        CASES[f"checkpoint_{function.__name__}_{reentrant=}"] = function


def step(model, length):
    x, gain = randn(2, length, D).requires_grad_(), randn(D, seed=1).requires_grad_()
    out = model(x, gain * 2)
    out.sin().sum().backward()
    return out, x.grad, gain.grad


def styled(reference, mesh, **options):
    return parallelize_module(copy.deepcopy(reference), mesh, ContextParallel(**options))


@ranks(3)
@pytest.mark.parametrize("name", CASES)
def test_gradients_are_those_of_one_device(mesh, name):
    for length, placement in [(2, None), (7, shuffled(1, 7, 3)), (13, Shard(1))]:
        reference = initialized(Model(CASES[name]))
        model = styled(reference, mesh, placement=placement, strict=True)
        for actual, expected in zip(step(model, length), step(reference, length), strict=True):
            assert_matches(actual, expected)
        assert_same_gradients(model, reference)


@ranks(2)
def test_hooks_and_autograd_grad_see_the_finished_gradient(mesh):
    reference, results = initialized(Model(several_results_of_one_piece_of_work)), []
    for model in (styled(reference, mesh), reference):
        seen = []
        model.a.weight.register_hook(seen.append)
        loss = model(randn(2, 5, D), None).square().sum()
        grads = torch.autograd.grad(loss, [model.w, model.a.bias], retain_graph=True)
        loss.backward()
        results.append([*grads, *seen, model.w.grad])
    for actual, expected in zip(*results, strict=True):
        assert_matches(actual, expected)


@ranks(2)
@pytest.mark.parametrize("use_local_output", [False, True])
def test_a_module_may_return_its_local_tokens(mesh, use_local_output):
    reference, order = initialized(Model(lambda m, x, gain: m.a(local(x)))), ZigZagShard(1)
    model, x = styled(reference, mesh, use_local_output=use_local_output), randn(2, 7, D)
    from_local(model(x, None), mesh, [order]).square().sum().backward()
    reference(x, None).square().sum().backward()
    assert_same_gradients(model, reference)


@ranks(2)
def test_outside_a_style_the_gradients_are_the_users_to_reduce(mesh):
    x, weight = randn(2, 8, D), randn(D, seed=1).requires_grad_()
    own = x[:, ZigZagShard(1).indices(8, 2, mesh.get_local_rank())]
    for sharded in (distribute_tensor(x, mesh, [ZigZagShard(1)]), styled(nn.Identity(), mesh)(x)):
        assert type(sharded.to_local()) is torch.Tensor
        (grad,) = torch.autograd.grad(like(sharded, sharded.to_local() * weight).sum(), weight)
        assert_matches(grad, own.sum((0, 1)))


@ranks(2)
@pytest.mark.parametrize("fault", ["another", "none", "order", "another, with a shape"])
def test_ranks_that_use_different_weights_raise(mesh, fault):
    def function(m, x, gain):
        theirs = {"none": [], "order": [m.b, m.a]}.get(fault, [m.a, m.first])
        layers = nn.Sequential(*(theirs if mesh.get_local_rank() else [m.a, m.b]))
        return like(x, layers(local(x)), shape=x.shape if "shape" in fault else None)

    with pytest.raises(RuntimeError, match="different weights on their local tokens"):
        step(styled(initialized(Model(function)), mesh), 6)


@ranks(2)
def test_a_second_derivative_raises_only_with_a_weight(mesh):
    def penalty(model):
        loss = model(randn(2, 5, D), None).square().sum()
        torch.autograd.grad(loss, model.first.weight, create_graph=True)[0].sum().backward()

    reference = initialized(Model(lambda m, x, gain: like(x, local(x).sin())))
    penalty(model := styled(reference, mesh))
    penalty(reference)
    assert_same_gradients(model, reference)
    with pytest.raises(NotImplementedError, match="create_graph"):
        penalty(styled(initialized(Model(weights_and_layers)), mesh))


def test_each_weight_travels_once(monkeypatch):
    sizes, all_reduce = [], dist.all_reduce

    def recording(tensor, *args, async_op=False, **kwargs):
        sizes.extend([tensor.numel()] * (dist.get_rank() == 0 and not async_op))
        return all_reduce(tensor, *args, async_op=async_op, **kwargs)

    monkeypatch.setattr(dist, "all_reduce", recording)
    reference = initialized(Model(a_loop_as_long_as_the_ranks_tokens))
    on_threads(2, lambda mesh: step(styled(reference, mesh), 13)[1])
    assert sorted(sizes) == [1, D, D * D]  # the loss, a bias and a weight


MAKERS = {
    "from_local": lambda x: like(x, x.to_local() + 1),
    "another dimension": lambda x: like(x.mT, x.mT.to_local()).mT,
    "another placement": lambda x: like(y := x.redistribute(placements=[Shard(1)]), y.to_local()),
    "torch's": lambda x: DTensor.from_local(x.to_local(), x.device_mesh, [Shard(1)]),
    "distribute_tensor": lambda x: distribute_tensor(randn(2, 8, D), x.device_mesh, x.placements),
}


@ranks(2)
@pytest.mark.parametrize("maker", MAKERS)
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_new_sharded_tensor_has_the_styles_settings(mesh, maker, reentrant):
    seen = []

    def work(x):
        made = MAKERS[maker](x)
        seen.append((made._context.strategy, made._context.strict))
        return made.sin() * x.sin()

    def function(m, x, gain):
        with pytest.raises(RuntimeError, match="strict=True"):
            MAKERS[maker](x).sort(1)
        return checkpoint(work, x, use_reentrant=reentrant)

    step(styled(initialized(Model(function)), mesh, strategy="ring", strict=True), 8)
    assert seen == [("ring", True)] * 2


GATHERS = {
    "full_tensor": lambda x: x.full_tensor(),
    "redistribute": lambda x: x.redistribute(placements=[Replicate()]).to_local(),
}


class Gathering(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gather):
        return gather(x)


@pytest.mark.parametrize("op", GATHERS)
@pytest.mark.parametrize("way", ["directly", "in a function", *MAKERS])
def test_a_gather_inside_the_module_is_reported_whoever_asks(op, way):
    def function(m, x, gain):
        x = MAKERS[way](x) if way in MAKERS else x
        return Gathering.apply(x, GATHERS[op]) if way == "in a function" else GATHERS[op](x)

    def run(mesh):
        reference, x = initialized(Model(function)), randn(2, 8, D)
        with pytest.raises(RuntimeError, match=f"{op} needs tokens .* strict=True"):
            styled(reference, mesh, strict=True)(x, None)
        model = styled(reference, mesh)
        assert model(x, None).shape == model(x, None).shape == x.shape

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", GatherWarning)
        on_threads(2, run)
    assert [(w.category, w.filename) for w in caught] == [(GatherWarning, __file__)] * 2


@ranks(2)
def test_planning_for_a_bias_from_the_activations_is_a_gather(mesh):
    def function(m, x, gain):
        bias = x @ m.table[: x.size(1)].T
        return attention(*[x[:, None]] * 3, bias[:, None])

    with pytest.raises(RuntimeError, match=r"attn_mask needs tokens .* strict=True"):
        step(styled(initialized(Model(function)), mesh, strict=True), 8)


@ranks(1, 2)
def test_what_is_no_gather_inside_the_module(mesh):
    kept = []

    def function(m, x, gain):
        kept.append(x)
        if not isinstance(x, DTensor):
            return x
        x[:, -1:].full_tensor()
        return x.redistribute(placements=[Shard(2)])

    reference, x = initialized(Model(function)), randn(2, 8, D)
    for layout in (None, Replicate()):
        out = styled(reference, mesh, strict=True, output_layouts=layout)(x, None)
        assert_matches(out.full_tensor(), reference.first(x))
        assert_matches(kept[-1], reference.first(x))  # after the call


@ranks(2)
def test_local_tokens_can_be_copied_saved_and_printed(mesh):
    x = randn(2, 8, D)
    tokens = styled(Model(lambda m, x, gain: local(x)).double(), mesh)(x, None).detach()
    for copied in (copy.deepcopy(tokens), pickle.loads(pickle.dumps(tokens))):
        assert type(copied) is torch.Tensor and torch.equal(copied, tokens)
    assert f"{tokens.sum():.2f}" == f"{copied.sum():.2f}"


def same_on_all_ranks(tensor, mesh):
    first = tensor.detach().as_subclass(torch.Tensor).clone()
    dist.broadcast(first, 0)
    differs = torch.tensor(int(not torch.equal(first, tensor)))
    dist.all_reduce(differs)
    return not differs


class AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        dist.all_reduce(x := x.clone())
        return x


class TestOnProcesses(ProcessTest):
    world_size = 2

    def noise(self, draw, length=64):
        model = styled(Model(lambda m, x, _: draw(torch.ones_like(x))).double(), self.mesh)
        return model(randn(2, length, D), None)

    def test_random_ops_on_local_tokens_are_independent(self):
        ones = torch.ones(D, dtype=torch.float64)
        for draw in (
            nn.Dropout(),
            lambda t: F.dropout(t * 2 + ones, inplace=True),
            lambda t: F.dropout(Kernel.apply(t, ones)),
            lambda t: t.new_empty(t.shape).bernoulli_(),
            lambda t: F.scaled_dot_product_attention(t, t, t, dropout_p=0.5),
            torch.randn_like,
            torch.compile(lambda t: F.dropout(t + 1), backend="aot_eager"),
            lambda t: F.dropout(torch.compile(torch.sin, backend="eager", fullgraph=True)(t)),
        ):
            torch.manual_seed(0)
            first, second = (self.noise(lambda x, draw=draw: draw(x.to_local())) for _ in range(2))
            assert not same_on_all_ranks(first, self.mesh) and not torch.equal(first, second)

    def test_random_ops_on_whole_tensors_stay_common(self):
        def after_dropout(x):
            F.dropout(x.to_local())  # of a size that depends on the rank
            [F.dropout(x.to_local(), training=False) for _ in range(self.rank)]
            return torch.rand(64)

        for draw in (
            after_dropout,
            lambda x: x.to_local().new_empty(64, 1, 1).bernoulli_(),  # as for stochastic depth
            lambda x: F.dropout1d(x.to_local()[:, :16].flatten(0, 1)),
            lambda x: F.dropout(AllReduce.apply(x.to_local()[:, :16])),
        ):
            torch.manual_seed(self.rank)
            assert same_on_all_ranks(self.noise(draw, 65), self.mesh)

    def test_a_checkpoint_replays_dropout_on_local_tokens(self):
        def gradients(run):
            def function(m, x, gain):
                y = run(lambda x: like(x, F.dropout(m.a(local(x)))), x)
                return like(y, run(lambda t: F.dropout(m.b(t)), local(y)))

            torch.manual_seed(0)
            model = styled(initialized(Model(function)), self.mesh)
            out = model(randn(2, 9, D), None)
            run(lambda out: like(out, F.dropout(local(out))), out).square().sum().backward()
            return model

        plain = gradients(lambda work, x: work(x))
        for reentrant in (False, True):
            model = gradients(lambda f, x, r=reentrant: checkpoint(f, x, use_reentrant=r))
            assert_same_gradients(model, plain)

    def test_under_wrappers(self):
        reference = initialized(Model(a_weight_that_is_also_used_on_the_sharded_tensor))
        del reference.b, reference.table
        models = [styled(reference, self.mesh) for _ in range(2)]
        step(reference, 7)
        for module in (models[1].first, models[1]):
            fully_shard(module, mesh=self.mesh)
        for model in (DistributedDataParallel(models[0]), models[1]):
            step(model, 7)
            assert_same_gradients(model, reference)

    def test_compiled_work_on_local_tokens(self):
        def function(m, x, gain):
            return like(x, work(local(x), m.a.weight, m.w))

        work = torch.compile(
            lambda t, a, w: F.linear(t, a) * w, backend="aot_eager", fullgraph=True
        )
        reference = initialized(Model(function))
        step(model := styled(reference, self.mesh), 7)
        step(reference, 7)
        assert_same_gradients(model, reference)


class TestBesideTensorParallel(ProcessTest):
    world_size = 4

    def test_a_tensor_parallel_layer_on_local_tokens(self):
        mesh = dist.device_mesh.init_device_mesh("cpu", (2, 2), mesh_dim_names=("cp", "tp"))
        reference = initialized(Model(weights_and_layers))
        model = styled(reference, mesh["cp"])
        parallelize_module(model, mesh["tp"], {"a": ColwiseParallel(output_layouts=Replicate())})
        for actual, expected in zip(step(model, 7), step(reference, 7), strict=True):
            assert_matches(actual, expected)
        assert_same_gradients(model, reference)
