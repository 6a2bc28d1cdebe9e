"""Ranks that disagree all get an error that says who differs in what, and can then go on."""

import random

import numpy
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.attention.flex_attention import create_block_mask
from torch.utils.checkpoint import checkpoint

from dtensor_cp import (
    ContextParallel,
    ZigZagShard,
    attention,
    distribute_tensor,
    from_local,
    masks,
    plan,
)
from dtensor_cp._checks.checksums import checksum
from tests.helpers.harness import (
    ProcessTest,
    assert_matches,
    assert_same_gradients,
    on_threads,
    randint,
    randn,
    ranks,
    whole,
)
from tests.helpers.models import Block, LanguageModel, initialized


class Masked(nn.Module):
    def forward(self, x, mask=None):
        heads = x.unflatten(-1, (2, -1)).transpose(1, 2)
        return attention(heads, heads, heads, mask).sum()


class Noisy(nn.Module):
    """Drops entries of a sharded tensor, and of a whole one."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(64, dtype=torch.float64))

    def noisy(self, x):
        weight = nn.functional.dropout(self.weight, 0.5)
        return nn.functional.dropout(x, 0.5) * weight, weight

    def forward(self, x):
        return checkpoint(self.noisy, x, use_reentrant=False)


def window(size):
    return lambda b, h, q, k: (k <= q) & (q - k < size)


def blocks(size):
    return create_block_mask(window(size), None, None, 12, 12, "cpu")


def gathered(tensor):
    everyone = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(everyone, tensor.detach().contiguous())
    return everyone


X = randn(2, 12, 16)
# What the other ranks pass, what rank 1 passes, and the difference that the error must name.
CALLS = [
    ((X,), (X[:, :11],), r"the shape of x .*: \(2, 12, 16\) against \(2, 11, 16\)"),
    ((X,), (X[:1],), r"the shape of x .*: \(2, 12, 16\) against \(1, 12, 16\)"),
    ((X,), (X.float(),), "the dtype of x .*: torch.float64 against torch.float32"),
    ((X,), (X.flip(0),), "x differs between ranks 0 and 1. The ranks"),
    ((X,), (X + 1e-9,), "x differs"),
    ((X,), (None,), "the dtype of x .* against absent"),
    ((X,), (X, masks.causal()), r"mask differs .*: absent against causal\(\)"),
    ((X, masks.documents([5, 7])), (X, masks.documents([7, 5])), r"mask .*\[7, 5\]"),
    ((X, X[0, :, :12] > 0), (X, X[1, :, :12] > 0), "mask differs"),
    ((X, blocks(3)), (X, blocks(4)), "size in the mask_mod of mask .*: 3 against 4"),
    ((X, plan(None, 12, 3)), (X, plan(None, 12, 3, placement=Shard(1))), "the placement of mask"),
]
STYLES = [
    ({"strategy": "ring"}, "the style's strategy .*: 'auto' against 'ring'"),
    ({"placement": ZigZagShard(1)}, "the style's placement .*: None against ZigZagShard"),
    ({"input_layouts": Shard(1)}, "the style's input_layouts"),
]


class TestOnProcesses(ProcessTest):
    world_size = 3

    def test_each_difference_in_a_call(self):
        model = parallelize_module(Masked(), self.mesh, ContextParallel())
        for usual, odd, message in CALLS:
            with pytest.raises(ValueError, match=f"Ranks disagree: {message}"):
                model(*(odd if self.rank == 1 else usual))
            assert_matches(model(*usual), Masked()(*usual))

    def test_each_difference_in_a_style(self):
        mesh = self.mesh
        for options, message in STYLES:
            style = ContextParallel(**(options if self.rank == 1 else {}))
            with pytest.raises(ValueError, match=message):
                parallelize_module(Masked(), mesh, style)(X)
        model = parallelize_module(Masked(), mesh, ContextParallel())
        with pytest.raises(ValueError, match="training mode differs between ranks 1 and 0"):
            model.train(self.rank != 0)(X)
        with (
            pytest.raises(ValueError, match="autocast"),
            torch.autocast("cpu", enabled=self.rank == 2),
        ):
            model.train()(X)

    def test_a_sampler_that_gives_each_rank_its_own_batch(self):
        reference, model = (initialized(LanguageModel()) for _ in range(2))
        parallelize_module(model, self.mesh, ContextParallel())
        own, shared = randint(20, 2, 9, seed=self.rank), randint(20, 2, 9)
        with pytest.raises(ValueError, match=r"ids differs .* 1 more differ .*share_batches"):
            model(own, own)
        with pytest.raises(ValueError, match="labels differs"):
            model(shared, own)
        sum(one(shared, shared)[0] for one in (model, reference)).backward()
        assert_same_gradients(model, reference)

    def test_inputs_that_differ_by_rounding_pass(self):
        model = parallelize_module(Masked(), self.mesh, ContextParallel())
        assert_matches(model(X * (1 + 2e-16 * self.rank)), Masked()(X))

    def test_declared_shards_differ_only_as_their_layout_allows(self):
        style = ContextParallel(input_layouts={"x": Shard(1)})
        model, own = (
            parallelize_module(Masked(), self.mesh, style),
            X.split([7, 0, 5], 1)[self.rank],
        )
        assert_matches(model(own, masks.causal()), Masked()(X, masks.causal()))
        for odd, message in [
            ((own.float(),), "the dtype of x"),
            ((own[:1],), "rank 2|Rank 2"),
            ((own, masks.causal()), "mask differs"),
        ]:
            with pytest.raises(ValueError, match=message):
                model(*(odd if self.rank == 2 else (own,)))

    def test_tensors_that_were_distributed_by_hand(self):
        mesh, odd, q = self.mesh, self.rank == 1, randn(1, 2, 12, 8)
        with pytest.raises(ValueError, match="the tensor's shape differs between ranks 0 and 1"):
            distribute_tensor(q[:, :, odd:], mesh, [ZigZagShard(2)])
        place = Shard(2) if odd else ZigZagShard(2)
        unlike = distribute_tensor(q, mesh, [place], src_data_rank=None)
        with pytest.raises(ValueError, match="the placement of q differs"):
            attention(unlike, unlike, unlike)
        x = from_local(q.chunk(3, 2)[self.rank], mesh, [Shard(2)])
        with pytest.raises(ValueError, match="size in the mask differs"):
            attention(x, x, x, window(3 + odd))
        with pytest.raises(ValueError, match="the strategy differs"):
            attention(x, x, x, strategy="ring" if odd else "ulysses")
        assert_matches(attention(x, x, x), attention(q, q, q))

    def test_randomness_however_the_ranks_were_seeded(self):
        model = parallelize_module(Noisy(), self.mesh, ContextParallel())
        x = torch.ones(1, 12, 64, dtype=torch.float64)
        for seeds in ([0, 0, 0], [1, 2, 3]):
            torch.manual_seed(seeds[self.rank])
            model.zero_grad()
            (out, weight), (_, next_weight) = model(x), model(x)
            assert all(torch.equal(weight, other) for other in gathered(weight))
            assert not torch.equal(weight, next_weight)
            assert len(whole(out)[0].unique(dim=0)) == 12
            out.sum().backward()  # the recomputation drops the same
            assert_matches(model.weight.grad, whole(out).detach().sum((0, 1)))
            # Each rank goes on with its own numbers.
            assert len(torch.stack(gathered(torch.rand(()))).unique()) == len(set(seeds))

    def test_the_generators_of_python_and_numpy_too(self):
        class Drawing(nn.Module):
            def forward(self, x):
                return torch.tensor([random.random(), numpy.random.rand()])

        random.seed(self.rank), numpy.random.seed(self.rank)
        model = parallelize_module(Drawing(), self.mesh, ContextParallel())
        draws = torch.stack(gathered(torch.cat([model(X), model(X), Drawing()(X)])))
        assert [len(column.unique()) for column in draws.T] == [1, 1, 1, 1, 3, 3]
        assert len(draws[0].unique()) == 6

    def test_a_forward_that_draws_nothing_leaves_the_generator_alone(self):
        model = parallelize_module(initialized(Block()), self.mesh, ContextParallel())
        before = torch.manual_seed(self.rank).get_state()
        model(X)
        assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(("check_ranks", "expected"), [(True, 1), (False, 0)])
def test_it_is_one_small_collective_and_can_be_switched_off(monkeypatch, check_ranks, expected):
    sizes, real = [], dist.all_to_all_single
    monkeypatch.setattr(
        dist, "all_to_all_single", lambda *a, **k: sizes.append(a[1].nbytes) or real(*a, **k)
    )
    style = ContextParallel(check_ranks=check_ranks)
    on_threads(2, lambda mesh: parallelize_module(nn.ReLU(), mesh, style)(X))
    assert sizes == [2 * 40] * 2 * expected


def test_the_checksum_sees_moves_signs_and_tails_but_not_strides():
    x = randn(3, 7)
    changed = [x, -x, x.flip(0), x.flip(1), x.float(), -x.float(), x > 0, (x > 0).roll(1)]
    assert len({checksum(one) for one in changed}) == len(changed)
    assert checksum(x.T.contiguous().T) == checksum(torch.cat([x, x])[3:]) == checksum(x)
    assert checksum(x[:1, 3]) == checksum(x[0, 3].clone()) != checksum(x[:0])


@ranks(2)
def test_strict_makes_a_gather_an_error(mesh):
    class Sorting(nn.Module):
        def forward(self, x):
            return x.sort(1).values

    model = parallelize_module(Sorting(), mesh, ContextParallel(strict=True))
    with pytest.raises(RuntimeError, match=r"sort needs tokens from other ranks.*strict=True"):
        model(X)
    block = parallelize_module(initialized(Block()), mesh, ContextParallel(strict=True))
    assert_matches(block(X), initialized(Block())(X))
