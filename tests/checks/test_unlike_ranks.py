"""Ranks with Python numbers, seeds or unstyled weights of their own, and gathers in attention."""

import copy
import json
import math
import pickle
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import parallelize_module

from dtensor_cp import ContextParallel, ZigZagShard, attention, from_local, no_context_parallel
from tests.helpers.harness import ProcessTest, assert_matches, assert_same_gradients, randn, ranks
from tests.helpers.models import initialized

X = randn(2, 7, 4)


class Using(nn.Linear):
    def __init__(self, use):
        super().__init__(4, 4, dtype=torch.float64)
        self.use = use

    def forward(self, x, **options):
        return self.use(super().forward(x), **options)


def styled(use, mesh, **options):
    return parallelize_module(initialized(Using(use)), mesh, ContextParallel(**options))


USES = {
    "a factor": lambda x, n: x * n,
    "on the left": lambda x, n: n - x,
    "a keyword": lambda x, n: x.add(x, alpha=n),
    "math": lambda x, n: x * math.sqrt(n),
    "a slice": lambda x, n: x[:, n:],
    "a count": lambda x, n: sum(x for _ in range(n)),
    "a branch": lambda x, n: x if n == 1 else -x,
    "a type check": lambda x, n: x * n if isinstance(n, int) else x,
    "a factory": lambda x, n: x + torch.arange(n, n + 7)[:, None],
    "a fill": lambda x, n: x + torch.full((4,), n),
    "a method": lambda x, n: x * n.bit_length(),
    "a tensor": lambda x, n: x + torch.tensor(n),
}


@ranks(2)
@pytest.mark.parametrize("name", USES)
def test_computing_with_a_number_that_differs_raises(mesh, name):
    model = styled(USES[name], mesh)
    with pytest.raises(ValueError, match=r"value of n differs .*: 1 against 2\. The module"):
        model(X, n=1 + mesh.get_local_rank())
    assert_matches(model(X, n=2), initialized(Using(USES[name]))(X, n=2))


@ranks(2)
def test_numbers_inside_arguments_and_beside_local_shards(mesh):
    rank = mesh.get_local_rank()
    model = styled(lambda x, n: x * n["gain"][1], mesh, input_layouts=ZigZagShard(1))
    with pytest.raises(ValueError, match=r"value of n\['gain'\]\[1\] differs"):
        model(X[:, :4], n={"gain": ("name", 0.5 * rank)})
    with pytest.raises(ValueError, match="absent against 1"):
        styled(lambda x, n: x, mesh)(X, n=rank or None)


@ranks(2)
def test_a_number_that_differs_can_be_printed_and_kept(mesh):
    def logged(x, step, rows):
        return x, f"{step:02d} {rows}", step, rows

    rank = mesh.get_local_rank()
    out, text, step, rows = styled(logged, mesh)(X, step=rank, rows=[rank, 5])
    assert_matches(out, initialized(Using(lambda x: x))(X))
    assert text == f"0{rank} [{rank}, 5]"
    assert (step + 1, list(rows), pickle.loads(pickle.dumps(step))) == (rank + 1, [rank, 5], rank)


@ranks(2)
def test_a_module_may_write_to_a_log_that_holds_numbers_of_the_ranks_own(mesh):
    def logging(x, log, times):
        log["rows"] = len(x)
        log["steps"][0]["done"] = True
        times.append(0.5)
        return x

    rank = mesh.get_local_rank()
    log, times = {"rank": rank, "steps": [{"rank": rank}]}, [rank]
    styled(logging, mesh)(X, log=log, times=times)
    expected = {"rank": rank, "steps": [{"rank": rank, "done": True}], "rows": 2}, [rank, 0.5]
    assert json.dumps((log, times)) == json.dumps(expected)


def attending(mask=None, score_mod=None):
    def use(x):
        q = x[:, None]
        return attention(q, q, q, mask and mask(q), score_mod=score_mod and score_mod(q))

    return use


def pairs(q):
    return q @ randn(4, 7)


GATHERS = [
    ("attn_mask", attending(mask=pairs)),
    ("attn_mask", attending(mask=lambda q: pairs(q) > 0)),
    (
        "mask_mod",
        attending(mask=lambda q: (lambda p: lambda b, h, i, j: p[b, h, i, j])(pairs(q) > 0)),
    ),
    ("score_mod", attending(score_mod=lambda q: lambda s, b, h, i, j: s + q[b, h, j, 0])),
]


@ranks(2)
@pytest.mark.parametrize(("op", "use"), GATHERS)
def test_attention_reports_what_it_gathers(mesh, op, use):
    with pytest.raises(RuntimeError, match=f"{op} needs tokens from other ranks"):
        styled(use, mesh, strict=True)(X)


@ranks(2)
def test_a_mask_of_keys_is_no_gather_to_report(mesh):
    use = attending(mask=lambda q: q[:, :, None, :, 0] > -1)
    assert_matches(styled(use, mesh, strict=True)(X), initialized(Using(use))(X))


class Scale(torch.autograd.Function):
    """It takes the local tokens out by itself, and may sum its weight's gradient too."""

    @staticmethod
    def forward(ctx, x, sums, weight):
        ctx.x, ctx.sums, ctx.weight = x, sums, weight
        return from_local(x.to_local() * weight, x.device_mesh, x.placements)

    @staticmethod
    def backward(ctx, grad):
        mesh, placements = ctx.x.device_mesh, ctx.x.placements
        grad = grad.redistribute(placements=placements).to_local()
        part = (grad * ctx.x.to_local()).sum((0, 1))
        if ctx.sums:
            dist.all_reduce(part, group=mesh.get_group())
        return from_local(grad * ctx.weight, mesh, placements), None, part


@ranks(3)
@pytest.mark.parametrize("sums", [False, True])
def test_the_weight_of_a_function_that_calls_to_local(mesh, sums):
    class Model(nn.Linear):
        def forward(self, x):
            x = super().forward(x)
            x = Scale.apply(x, sums, self.bias) if isinstance(x, DTensor) else x * self.bias
            return x.square().sum()

    reference = initialized(Model(4, 4))
    model = parallelize_module(copy.deepcopy(reference), mesh, ContextParallel())
    for one in (model, reference):
        one(X).backward()
    assert_same_gradients(model, reference)


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(4, 4), nn.Linear(4, 16)
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        self.register_buffer("offset", torch.randn(4))
        self.drawn = None

    def forward(self, x, drawn=None):
        self.drawn = noise, gain = drawn or (torch.rand(16), random.random())
        return (self.head(self.layers(self.stem(x) + self.offset).mean(1)) * noise * gain).sum()


@ranks(2)
def test_calling_the_model_around_styled_parts_on_one_rank_raises(mesh):
    model = parallelize_module(Pooled().double(), mesh, {"layers.*": ContextParallel()})
    model(X)
    with pytest.raises(ValueError, match="the model around the styled modules against a styled"):
        (model.layers if mesh.get_local_rank() else model)(X)


class TestSeedsOfTheirOwn(ProcessTest):
    world_size = 2

    def test_the_model_around_styled_parts_has_one_set_of_weights_and_random_numbers(self):
        torch.manual_seed(0)
        reference = Pooled().double()
        torch.manual_seed(self.rank), random.seed(self.rank)
        model = parallelize_module(Pooled().double(), self.mesh, {"layers.*": ContextParallel()})
        for _ in range(2):
            loss, drawn = model(X), [model.drawn]
            dist.broadcast_object_list(drawn, 0)
            expected = reference(X, drawn[0])
            loss.backward(), expected.backward()
            assert_matches(loss, expected)
            assert_same_gradients(model, reference)
        with no_context_parallel(model):
            if self.rank == 0:
                assert_matches(model(X, drawn[0]), expected)

    def test_draws_for_unlike_numbers_of_tokens_leave_the_ranks_in_step(self):
        def use(x):
            own = x.to_local()
            from_local(own * torch.rand(own.shape), x.device_mesh, x.placements)
            return torch.rand(4)

        torch.manual_seed(0)
        drawn = [None] * self.mesh.size()
        dist.all_gather_object(drawn, styled(use, self.mesh)(X).tolist())
        assert drawn[0] == drawn[1]
