"""A style on a part of a styled module."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils.checkpoint import checkpoint

from dtensor_cp import ContextParallel, ZigZagShard, no_context_parallel
from tests.helpers.harness import assert_matches, assert_same_gradients, on_threads, randn

WIDTH = 8


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, memory=None):
        memory = x if memory is None else memory
        q, k = self.query(x)[:, None], self.key(memory)[:, None]
        return x + F.scaled_dot_product_attention(q, k, k)[:, 0]


class Reader(nn.Module):
    """The style on the whole knows nothing of ``notes``, a second sequence."""

    def __init__(self, reentrant=None):
        super().__init__()
        self.notes, self.text, self.reader, self.reentrant = Layer(), Layer(), Layer(), reentrant

    def forward(self, x, notes):
        def run(layer, x):
            if self.reentrant is None:
                return layer(x)
            return checkpoint(layer, x, use_reentrant=self.reentrant)

        return self.reader(run(self.text, x), run(self.notes, notes))


def step(model):
    x, notes = randn(2, 11, WIDTH).requires_grad_(), randn(2, 17, WIDTH, seed=1).requires_grad_()
    out = model(x, notes)
    out.sin().sum().backward()
    return out, x.grad, notes.grad


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("part_first", [False, True])
def test_a_part_splits_its_own_sequence_in_its_own_way(part_first, reentrant):
    reference = Reader(reentrant).double()
    models = [copy.deepcopy(reference) for _ in range(3)]
    expected = step(reference)

    def run(mesh):
        model, seen = models[mesh.get_local_rank()], {}
        parts = {"notes": ContextParallel(), "text": ContextParallel(placement=Shard(1))}
        plans = [ContextParallel(strict=True), parts | {"reader": ContextParallel(strategy="ring")}]
        for plan in plans[::-1] if part_first else plans:
            parallelize_module(model, mesh, plan)
        for name, layer in model.named_children():
            layer.query.register_forward_pre_hook(
                lambda _, args, name=name: seen.update({name: args[0].placements[0]})
            )
        for one, wanted in zip(step(model), expected, strict=True):
            assert_matches(one, wanted)
        assert_same_gradients(model, reference)
        assert seen == {"notes": ZigZagShard(1), "text": Shard(1), "reader": Shard(1)}

    on_threads(3, run)


def test_a_part_by_itself_and_switched_off():
    reference, x = Reader().double(), randn(1, 5, WIDTH)

    def run(mesh):
        model = parallelize_module(copy.deepcopy(reference), mesh, ContextParallel())
        parallelize_module(model.notes, mesh, ContextParallel())
        out = model.notes(x)
        assert isinstance(out, DTensor)
        assert_matches(out, reference.notes(x))
        with no_context_parallel(model):
            assert type(model(x, x)) is torch.Tensor

    on_threads(2, run)


def test_a_part_is_as_strict_as_the_whole():
    def run(mesh):
        model = parallelize_module(Reader().double(), mesh, ContextParallel(strict=True))
        parallelize_module(model.notes, mesh, ContextParallel())
        model.notes.key.register_forward_pre_hook(lambda _, args: args[0].sort(1).values)
        with pytest.raises(RuntimeError, match="sort needs tokens from other ranks"):
            step(model)

    on_threads(2, run)


def test_a_part_cannot_take_local_shards_or_another_mesh():
    def run(mesh):
        pair = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "cp"))["cp"]
        for own_mesh, options, cure in [
            (mesh, {"use_local_output": True}, "only on the outermost style"),
            (pair, {}, "Give both the same mesh"),
        ]:
            model = parallelize_module(Reader().double(), mesh, ContextParallel())
            parallelize_module(model.notes, own_mesh, ContextParallel(**options))
            with pytest.raises(ValueError, match=cure):
                step(model)

    on_threads(4, run)
