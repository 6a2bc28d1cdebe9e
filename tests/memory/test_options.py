"""Rotary positions, tiled blocks and offloaded checkpoints."""

import copy
import math
import warnings
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils.checkpoint import checkpoint

from dtensor_cp import ContextParallel, token_wise
from dtensor_cp._compat.experimental import TensorMemory
from dtensor_cp._memory import host
from tests.helpers.harness import (
    ProcessTest,
    assert_matches,
    assert_same_gradients,
    on_threads,
    placement_named,
    randn,
    ranks,
)
from tests.helpers.models import initialized
from tests.memory.test_models import IDS, causal_lm, styled


@pytest.mark.parametrize("kind", ["default", "dynamic"])
def test_cos_and_sin_are_sharded(kind):
    rope = {"rope_type": kind, "rope_theta": 100.0} | ({} if kind == "default" else {"factor": 2.0})
    untouched = causal_lm(rope_parameters=rope, max_position_embeddings=8)
    expected = copy.deepcopy(untouched)(input_ids=IDS).logits

    def run(mesh):
        model, tables = styled(copy.deepcopy(untouched), mesh), []
        model.model.rotary_emb.register_forward_hook(lambda _, args, out: tables.extend(out))
        assert_matches(model(input_ids=IDS).logits, expected)
        assert [table.to_local().size(1) <= 11 for table in tables] == [True, True]

    on_threads(2, run)


class GatedMLP(nn.Module):
    def __init__(self, inside=lambda x: x, width=12):
        super().__init__()
        self.up, self.down, self.inside = nn.Linear(4, 2 * width), nn.Linear(width, 4), inside
        self.lengths = []

    def forward(self, x):
        self.lengths.append(x.size(1))
        gate, value = self.up(x).chunk(2, -1)
        return self.down(self.inside(F.silu(gate) * value))


class Stack(nn.Module):
    def __init__(self, reentrant=None, depth=2, **options):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(4) for _ in range(depth))
        self.blocks = nn.ModuleList(GatedMLP(**options) for _ in range(depth))
        self.reentrant = reentrant

    def layer(self, i, x, shift):
        return x + self.blocks[i](self.norms[i](x + shift))

    def forward(self, x):
        shift = x.cos()
        for i in range(len(self.blocks)):
            if self.reentrant is None:
                x = self.layer(i, x, shift)
            else:
                x = checkpoint(self.layer, i, x, shift, use_reentrant=self.reentrant)
        return x


def compared(mesh, reference, length, rows=2, backwards=1, **options):
    model = parallelize_module(copy.deepcopy(reference), mesh, ContextParallel(**options))
    results = []
    for one in (model, reference):
        x = randn(rows, length, 4).requires_grad_()
        loss = ((out := one(x)) * randn(rows, length, 4, seed=1)).sum()
        for i in range(backwards):
            loss.backward(retain_graph=i < backwards - 1)
        results.append((out, x.grad))
    for actual, expected in zip(*results, strict=True):
        assert_matches(actual, expected)
    assert_same_gradients(model, reference)
    return model


@ranks(3)
def test_both_options_are_exact(mesh):
    cases = [
        (None, "zigzag", 23),
        (False, "shuffled", 29),
        (True, "shard", 10),
        (False, "zigzag", 1),
    ]
    for reentrant, name, length in cases:
        placement = placement_named(name, 1, length, mesh.size())
        options = {"tile_tokens": 3, "offload_checkpoints": True, "placement": placement}
        model = compared(mesh, initialized(Stack(reentrant)), length, backwards=2, **options)
        assert max(model.blocks[0].lengths) <= 3 * mesh.size()


MIXING = {
    "mean": lambda x: x - x.mean(1, keepdim=True),
    "shift": lambda x: F.pad(x, (0, 0, 1, -1)),
    "positions": lambda x: x * torch.arange(x.size(1))[:, None],
    "product": lambda x: x @ (x.mT @ x),
    "attention": lambda x: F.scaled_dot_product_attention(*[x[:, None]] * 3)[:, 0],
    "summed": lambda x: x + token_wise(lambda x: x.sum(1, keepdim=True), reduce="sum")(x),
}


def test_a_block_that_mixes_tokens_runs_whole():
    def run(mesh):
        for inside in MIXING.values():
            model = compared(mesh, initialized(Stack(inside=inside, depth=1)), 13, tile_tokens=3)
            assert model.blocks[0].lengths[-1] == 13

    with pytest.warns(UserWarning, match="tile_tokens leaves GatedMLP whole: it does not give"):
        on_threads(2, run)


class Stateful(nn.Module):
    def __init__(self, then):
        super().__init__()
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))
        self.then, self.kept, self.log = then, torch.zeros(()), []

    def forward(self, x):
        return self.then(self, x)


def keeps_its_input(module, x):
    module.kept = x
    return x


NO_OP_SHOWS = {
    "length": (lambda _, x: x / x.size(1), "its length"),
    "log of the length": (lambda _, x: F.elu(x, math.log(x.size(1))), "its length"),
    "counter": (lambda module, x: x * module.calls.add_(1).clone(), "changes its own state"),
    "attribute": (keeps_its_input, "changes its own state"),
    "list": (lambda module, x: module.log.append(x.detach()) or x, "changes its own state"),
    "drop path": (lambda _, x: x * (torch.rand(len(x), 1, 1) < 2), "random numbers"),
    "channels": (lambda _, x: F.dropout1d(x.mT, 1e-30).mT, "random numbers|does not give"),
}


@pytest.mark.filterwarnings("ignore::dtensor_cp.GatherWarning")
@pytest.mark.parametrize("name", NO_OP_SHOWS)
def test_a_block_that_would_notice_tiles_runs_whole(name):
    then, reason = NO_OP_SHOWS[name]

    def run(mesh):
        reference = initialized(Stack(inside=Stateful(then), depth=1))
        model = compared(mesh, reference, 13, tile_tokens=3)
        ours, theirs = (one.blocks[0].inside for one in (model, reference))
        assert model.blocks[0].lengths[-1] == 13 and ours.calls == theirs.calls
        for actual, expected in zip(
            [ours.kept, *ours.log], [theirs.kept, *theirs.log], strict=True
        ):
            assert_matches(actual, expected)

    with pytest.warns(UserWarning, match=f"tile_tokens leaves GatedMLP whole: .*({reason})"):
        on_threads(2, run)


@pytest.mark.slow
@pytest.mark.parametrize("has_auxiliary_loss", [False, True])
def test_experts_run_in_tiles_unless_the_router_is_read(has_auxiliary_loss, recwarn):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    untouched = causal_lm("qwen3_moe", output_router_logits=has_auxiliary_loss, **sizes)

    def run(mesh):
        reference, model = copy.deepcopy(untouched), copy.deepcopy(untouched)
        parallelize_module(model, mesh, ContextParallel(tile_tokens=4))
        losses = [one(input_ids=IDS, labels=IDS).loss for one in (model, reference)]
        for loss in losses:
            loss.backward()
        assert_matches(*losses)
        assert_same_gradients(model, reference)

    on_threads(2, run)
    assert any("tile_tokens leaves" in str(one.message) for one in recwarn) == has_auxiliary_loss


def test_a_hook_inside_a_block_sees_all_tokens():
    def run(mesh):
        reference, lengths = initialized(Stack(depth=1)), []
        reference.blocks[0].up.register_forward_hook(lambda _, x, y: lengths.append(y.size(1)))
        compared(mesh, reference, 13, tile_tokens=3)
        assert lengths == [13, 13]

    with pytest.warns(UserWarning, match="a hook on one of its layers"):
        on_threads(2, run)


@ranks(2)
def test_a_token_wise_kernel_runs_in_tiles(mesh):
    reference = initialized(Stack(inside=token_wise(lambda x: x.cumprod(-1).clone())))
    assert max(compared(mesh, reference, 13, tile_tokens=3).blocks[0].lengths) <= 6


@contextmanager
def device_memory():
    """A meter that does not see the host's buffers, and a list of their sizes."""
    meter, sizes = TensorMemory(), []

    def unseen(like):
        sizes.append(like.nbytes)
        return torch.frombuffer(bytearray(like.nbytes), dtype=like.dtype)

    with mock.patch.object(host, "host_buffer", unseen), meter:
        yield meter, sizes


class TestOnProcesses(ProcessTest):
    world_size = 2

    def peak(self, model, **options):
        model = parallelize_module(model, self.mesh, ContextParallel(**options))
        x = randn(1, 1024, 4).requires_grad_()
        with device_memory() as (meter, sizes):
            model(x).sum().backward()
        return meter.peak, sum(sizes)

    def test_tiles_divide_the_memory_of_a_block(self):
        peaks = [self.peak(Stack(False, width=64).double(), tile_tokens=n)[0] for n in (None, 32)]
        assert peaks[1] < peaks[0] / 5

    def test_a_deeper_model_takes_only_more_of_the_host(self):
        shard = 512 * 4 * 8
        for reentrant, size in (False, None), (True, None), (False, 256):
            options = {"offload_checkpoints": True, "tile_tokens": size}
            (shallow, _), (deep, on_host) = (
                self.peak(Stack(reentrant, depth, width=1).double(), **options) for depth in (4, 14)
            )
            assert deep - shallow < shard
            assert on_host == (14 + 1) * shard  # the input that all layers share goes once

    def test_backward_fetches_one_layer_ahead(self):
        copies, on_device, start = [], [], host.HostCopy.__init__

        def noted(copy, tensor):
            copies.extend([copy] * (tensor.size(2) > 1))
            start(copy, tensor)

        def layer(x, shared):
            on_device.append([i for i, one in enumerate(copies) if one._on_device is not None])
            return (x * shared).sin()

        class Layers(nn.Module):
            def forward(self, x):
                shared = x[..., :1].cos()
                for _ in range(4):
                    x = checkpoint(layer, x, shared, use_reentrant=False)
                return x

        model = parallelize_module(Layers(), self.mesh, ContextParallel(offload_checkpoints=True))
        with mock.patch.object(host.HostCopy, "__init__", noted):
            model(randn(1, 8, 4).requires_grad_()).sum().backward()
        assert on_device[4:] == [[2], [1], [0], []]

    def test_dropout_is_recomputed_with_the_same_numbers(self):
        model = initialized(Stack(False, inside=nn.Dropout(0.5)))
        style = ContextParallel(tile_tokens=2, offload_checkpoints=True)
        parallelize_module(model, self.mesh, style)

        def loss(x):
            torch.manual_seed(0)
            return model(x).square().sum()

        x, step = randn(1, 9, 4).requires_grad_(), 1e-6 * randn(1, 9, 4, seed=1)
        loss(x).backward()
        assert_matches((x.grad * step).sum(), (loss(x + step) - loss(x - step)) / 2, 1e-13)

    def test_with_fsdp_and_transformers_checkpoints(self):
        reference = causal_lm(num_hidden_layers=2)
        model = styled(copy.deepcopy(reference), self.mesh, tile_tokens=4, offload_checkpoints=True)
        model.gradient_checkpointing_enable()
        for unit in (*model.model.layers, model):
            fully_shard(unit, mesh=self.mesh)
        with warnings.catch_warnings(), device_memory() as (_, sizes):
            warnings.simplefilter("error")
            losses = [one(input_ids=IDS, labels=IDS).loss for one in (model, reference)]
        assert sizes
        for loss in losses:
            loss.backward()
        assert_matches(*losses)
        assert_same_gradients(model, reference)


@ranks(2)
def test_offloading_keeps_the_check_for_changes_in_place(mesh):
    class Careless(nn.Module):
        def forward(self, x, checkpointed):
            x = x + 1
            y = checkpoint(torch.sin, x, use_reentrant=False) if checkpointed else x.sin()
            return y + x.mul_(2)

    model = parallelize_module(Careless(), mesh, ContextParallel(offload_checkpoints=True))
    for checkpointed in (False, True):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            model(randn(1, 4).requires_grad_(), checkpointed).sum().backward()


@ranks(2)
def test_a_recomputation_gets_a_dtensor(mesh):
    kinds = []

    class Checkpointed(nn.Module):
        def forward(self, x, reentrant):
            return checkpoint(
                lambda x: kinds.append(isinstance(x, DTensor)) or x.sin(),
                x,
                use_reentrant=reentrant,
            )

    model = parallelize_module(Checkpointed(), mesh, ContextParallel(offload_checkpoints=True))
    for reentrant in (False, True):
        model(randn(1, 4).requires_grad_(), reentrant).sum().backward()
    assert kinds == [True] * 4


def test_tile_tokens_must_be_a_number_of_tokens():
    for wrong in (0, True, 1.5):
        with pytest.raises(ValueError, match="tile_tokens must be a number of tokens"):
            ContextParallel(tile_tokens=wrong)
