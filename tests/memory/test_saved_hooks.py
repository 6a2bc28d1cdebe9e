"""Saved-tensor hooks that are not ours offload shards, and gather nothing."""

import copy

import pytest
import torch
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils.checkpoint import checkpoint

from dtensor_cp import ContextParallel
from tests.helpers.harness import assert_matches, assert_same_gradients, on_threads, randn
from tests.helpers.models import Attention, initialized


class Checkpointed(torch.nn.Module):
    def __init__(self, hooks, reentrant):
        super().__init__()
        self.layers = torch.nn.ModuleList([Attention(), Attention()])
        self.hooks, self.reentrant = hooks, reentrant

    def forward(self, x):
        for layer in self.layers:
            with self.hooks():
                x = checkpoint(layer, x, use_reentrant=self.reentrant)
        return x.square().mean()


def check(model, around):
    x = randn(2, 9, 16).requires_grad_()
    reference = copy.deepcopy(model)
    expected = reference(x)
    expected.backward()

    def run(mesh):
        styled = parallelize_module(copy.deepcopy(model), mesh, ContextParallel(strict=True))
        with around():
            loss = styled(x.detach().requires_grad_())
        loss.backward()
        assert_matches(loss, expected)
        assert_same_gradients(styled, reference)

    on_threads(2, run)


@pytest.mark.parametrize("reentrant", [False, True])
def test_hooks_around_the_module(reentrant):
    shapes = set()

    def pack(tensor):
        shapes.add(tensor.shape)
        return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())

    model = initialized(Checkpointed(torch.enable_grad, reentrant))
    check(model, lambda: saved_tensors_hooks(pack, lambda tensor: tensor))
    assert {shape[1] for shape in shapes if len(shape) == 3} == {4, 5}


@pytest.mark.parametrize("reentrant", [False, True])
def test_save_on_cpu_inside_the_module(reentrant):
    model = initialized(Checkpointed(lambda: save_on_cpu(pin_memory=True), reentrant))
    check(model, torch.enable_grad)
