"""Many steps, each with a new length and packing: nothing grows, and nothing is left to chance."""

import gc
import importlib
import pkgutil
import random
import sys
from collections import deque
from collections.abc import Collection

import pytest
import torch
from torch import nn
from torch.distributed.tensor.parallel import parallelize_module

import dtensor_cp
from dtensor_cp import ContextParallel, ZigZagShard, attention, distribute_tensor, masks
from dtensor_cp._core import caching
from dtensor_cp._core.lockstep.log import CollectiveLog
from dtensor_cp._planning.schedules import STRATEGIES
from tests.helpers.harness import ProcessTest, on_threads, randint
from tests.helpers.models import Block, initialized

# The caches without a bound, whose keys are a few devices, functions or names.
FEW_KEYS = {
    "_cli.fit.estimate._part_of",
    "_compat.body_of",
    "_attention.buffers._libc",
    "_integrations.peft._watch_for_wrappers",
    "_integrations.transformers.cache._replacements",
    "_integrations.transformers.generation.install",
    "_integrations.transformers.hooks.install",
    "_integrations.trl.models.install_precomputation",
    "_kernels.native.build.kernels",
    "_kernels.triton.launching._supports",
    "_kernels.triton.launching.kernel",
    "_kernels.triton.launching.processors",
    "_memory.host._copy_stream",
}


def package_state():
    """By name, each cache and each mutable collection in the package's modules and classes."""
    found = {}
    for name, module in list(sys.modules.items()):
        if not name.startswith("dtensor_cp."):
            continue
        classes = [v for v in vars(module).values() if type(v) is type and v.__module__ == name]
        for owner in (module, *classes):
            for field, value in vars(owner).items():
                if hasattr(type(value), "cache_info"):
                    found[f"{value.__module__}.{value.__name__}"] = value
                elif hasattr(type(value), "pop") and not field.startswith("__"):
                    found[f"{name}.{field}"] = value
    return {name[11:]: value for name, value in found.items() if name.startswith("dtensor_cp.")}


def empty_caches():
    for value in package_state().values():
        if hasattr(value, "cache_clear"):
            value.cache_clear()
        elif isinstance(value, deque):
            value.clear()
    for log in gc.get_objects():
        if type(log) is CollectiveLog:
            log.entries.clear()  # the last few collectives of a group


def live_tensor_bytes():
    gc.collect()
    tensors = (x for x in gc.get_objects() if type(x) is torch.Tensor)
    # Other tests may have left some of vmap's behind, which have none.
    storages = (x.untyped_storage() for x in tensors if torch._C._has_storage(x))
    return sum({id(storage): storage.nbytes() for storage in list(storages)}.values())


def test_each_cache_has_a_bound():
    for module in pkgutil.walk_packages(dtensor_cp.__path__, "dtensor_cp."):
        if not module.name.endswith(("__main__", "_kernels")):
            importlib.import_module(module.name)
    state = package_state()
    bounds = {name: v.cache_info().maxsize for name, v in state.items() if hasattr(v, "cache_info")}
    bounds |= {name: value.maxlen for name, value in state.items() if isinstance(value, deque)}
    assert len(bounds) > 25
    assert {name for name, bound in bounds.items() if bound is None} <= FEW_KEYS


def test_caches_of_long_tensors_are_bounded_in_bytes(monkeypatch):
    def step(mesh, length):
        x = distribute_tensor(torch.ones(1, 1, length, 1), mesh, [ZigZagShard(2)])
        x.expand(1, 1, length, 8).flatten().full_tensor()
        table = torch.ones(40, length, dtype=torch.bool)
        attention(torch.ones(1, 1, 1, 1), x, x, lambda b, h, q, k: table[q, k])

    monkeypatch.setattr(caching, "MAX_BYTES", 2**15)
    empty_caches()
    on_threads(2, lambda mesh: step(mesh, 2012))
    before = live_tensor_bytes()
    on_threads(2, lambda mesh: [step(mesh, length) for length in range(2000, 2012)])
    assert live_tensor_bytes() - before < 200_000  # what one step's indices and table take


class Packed(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.embedding, self.head = nn.Embedding(11, 4), nn.Linear(4, 11)
        self.block = Block(4, dropout, heads=2, kv_heads=1, head_dim=2, rotary=False)

    def forward(self, ids, mask, strategy):
        self.block.attention.attend = lambda *qkv: attention(*qkv, mask, strategy=strategy)
        logits = self.head(self.block(self.embedding(ids)))
        return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def training(mesh, steps, shortest, dropout=0.0):
    """Yields the loss of each step, and the model. No length comes twice."""
    model = parallelize_module(initialized(Packed(dropout), torch.float32), mesh, ContextParallel())
    rng = random.Random(0)
    for step, length in enumerate(rng.sample(range(shortest, shortest + steps), steps)):
        cuts = sorted(rng.sample(range(length), 5))
        mask = masks.documents(torch.tensor([0, *cuts, length]).diff())
        given = (lambda *indices, mask=mask: mask(*indices)) if step % 16 == 3 else mask
        loss = model(randint(11, 1, length, seed=step), given, rng.choice(STRATEGIES))
        loss.backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.1 * parameter.grad
        model.zero_grad()
        yield loss.item(), model


def footprint():
    tensor_bytes = live_tensor_bytes()
    state = package_state().items()
    unbounded = {n: len(v) for n, v in state if isinstance(v, Collection) and type(v) is not deque}
    return tensor_bytes, sys.getallocatedblocks(), unbounded


class TestEndurance(ProcessTest):
    world_size = 2

    def test_the_same_seed_gives_the_same_bits(self):
        def bits(seed):
            torch.manual_seed(seed)
            losses, models = zip(*training(self.mesh, 12, 200, dropout=0.1), strict=True)
            return losses, [p.tolist() for p in models[0].parameters()]

        assert bits(0) == bits(0) != bits(1)

    def test_only_caches_keep_anything_from_step_to_step(self):
        marks = []
        for step, _ in enumerate(training(self.mesh, 70, 8), 1):
            if step in (30, 70):
                empty_caches()
                marks.append(footprint())
        (tensors, blocks, sizes), later = marks
        assert later[0] - tensors < 1000, (tensors, later[0])  # gloo may still hold a small message
        assert later[1] - blocks < 40 * 15, (blocks, later[1])
        assert later[2] == sizes, dict(later[2].items() - sizes.items())

    @pytest.mark.slow
    def test_memory_is_flat_over_2000_steps(self):
        steps = enumerate(training(self.mesh, 2000, 8), 1)
        marks = [footprint() for step, _ in steps if step % 500 == 0]
        tensors, blocks, sizes = zip(*marks, strict=True)
        print(f"bytes in tensors: {tensors}; Python's blocks: {blocks}")
        assert all(one == sizes[0] for one in sizes)
        # What the full caches hold varies with the lengths that came last.
        assert max(tensors) < 1.1 * tensors[0] and max(blocks) - blocks[0] < 1500 * 10
