"""Whether a selective checkpoint keeps attention's result."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from dtensor_cp import ContextParallel
from dtensor_cp._attention import stages
from tests.helpers.harness import assert_same_gradients, on_threads, randn
from tests.helpers.models import Block, initialized

SDPA = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default


class Checkpointed(nn.Module):
    def __init__(self, saved):
        super().__init__()
        self.blocks, self.saved = nn.Sequential(Block(), Block()), saved

    def forward(self, x):
        contexts = partial(create_selective_checkpoint_contexts, self.saved)
        return checkpoint(self.blocks, x, use_reentrant=False, context_fn=contexts)


@pytest.mark.parametrize("strategy", ["sparse", "ring", "ulysses"])
@pytest.mark.parametrize(("saved", "runs"), [([SDPA], 1), ([torch.ops.aten.mm.default], 2)])
def test_attention_runs_once_if_the_policy_saves_sdpa(monkeypatch, strategy, saved, runs):
    calls, forward = [], stages.forward
    monkeypatch.setattr(stages, "forward", lambda *args: (calls.append(1), forward(*args)))
    reference, inputs = initialized(Checkpointed(saved)), [randn(2, n, 16) for n in (9, 1)]
    models = [copy.deepcopy(reference.blocks) for _ in range(2)]
    sum(reference.blocks(x).square().sum() for x in inputs).backward()

    def run(mesh):
        model = Checkpointed(saved)
        model.blocks = models[mesh.get_local_rank()]
        parallelize_module(model, mesh, ContextParallel(strategy=strategy))
        sum(model(x).square().sum() for x in inputs).backward()
        assert_same_gradients(model, reference)

    on_threads(2, run)
    assert len(calls) == runs * 2 * 2 * len(inputs)  # ranks and blocks
