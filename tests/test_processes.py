"""The main paths on real gloo processes."""

import copy

import pytest
import torch
import torch.distributed as dist
from harness import ProcessTest, assert_matches, assert_same_gradients, randint, randn, whole
from models import Attention, Block, LanguageModel, initialized
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel

from dtensor_cp import ContextParallel


def train_step(model, ids):
    loss, _ = model(ids, ids)
    loss.backward()
    return loss


class TestEightRanks(ProcessTest):
    world_size = 8

    def test_ddp_with_a_batch_of_its_own_on_each_rank(self):
        torch.manual_seed(0)
        layer = Attention(size=8, heads=8, kv_heads=4, head_dim=16)
        style = ContextParallel(
            input_layouts=Shard(0), output_layouts=Shard(0), use_local_output=True
        )
        model = DistributedDataParallel(parallelize_module(copy.deepcopy(layer), self.mesh, style))
        reference = DistributedDataParallel(layer)
        results = []
        for module in (model, reference):
            x = randn(2 + self.rank, 31, 8, seed=self.rank, dtype=torch.float32).requires_grad_()
            out = module(x)
            out.square().mean().backward()
            results.append((out, x.grad))
        for actual, expected in zip(*results, strict=True):
            assert_matches(actual, expected, 1e-6)
        assert_same_gradients(model, reference, 1e-6)

    def test_the_one_line(self):
        reference = initialized(LanguageModel(reentrant=False))
        model = parallelize_module(copy.deepcopy(reference), self.mesh, ContextParallel())
        for length in (1, 5, 31, 1000):
            ids = randint(23, 2, length)
            assert_matches(train_step(model, ids), train_step(reference, ids))
            assert_same_gradients(model, reference)


class TestFourRanks(ProcessTest):
    world_size = 4

    def grid(self, other):
        return init_device_mesh("cpu", (2, 2), mesh_dim_names=("cp", other))

    def test_block_with_tensor_parallelism(self):
        grid = self.grid("tp")
        columns = ("attention.wq", "attention.wk", "attention.wv", "up")
        for context_first in (True, False):
            plan = {name: ColwiseParallel() for name in columns}
            plan |= {name: RowwiseParallel() for name in ("attention.wo", "down")}
            steps = [(grid["cp"], ContextParallel()), (grid["tp"], plan)]
            reference = initialized(Block())
            model = copy.deepcopy(reference)
            for mesh, style in steps if context_first else reversed(steps):
                parallelize_module(model, mesh, style)
            for length in (13, 1):
                results = []
                for module in (model, reference):
                    x = randn(2, length, 16).requires_grad_()
                    out = module(x)
                    out.square().sum().backward()
                    results.append((out, x.grad))
                for actual, expected in zip(*results, strict=True):
                    assert_matches(actual, expected)
                assert_same_gradients(model, reference)

    def test_sequence_parallelism_is_refused_by_name(self):
        grid, model = self.grid("tp"), initialized(Block())
        parallelize_module(model, grid["tp"], {"norm2": SequenceParallel()})
        parallelize_module(model, grid["cp"], ContextParallel())
        with pytest.raises(NotImplementedError, match="norm2 is a LayerNorm"):
            model(randn(2, 8, 16))

    def test_data_parallel_wrappers(self):
        grid, ids = self.grid("dp"), randint(23, 4, 13)

        def sharded_over(mesh):
            def wrap(model):
                for module in (*model.blocks, model):
                    fully_shard(module, mesh=mesh)
                return model

            return wrap

        for reentrant in (None, False):
            reference = initialized(LanguageModel(reentrant=reentrant))
            train_step(reference, ids)
            for wrap in (
                lambda model: DistributedDataParallel(model, process_group=grid["dp"].get_group()),
                DistributedDataParallel,
                sharded_over(grid["dp"]),
                sharded_over(self.mesh),
            ):
                model = initialized(LanguageModel(reentrant=reentrant))
                model = wrap(parallelize_module(model, grid["cp"], ContextParallel()))
                train_step(model, ids.chunk(2)[grid["dp"].get_local_rank()])
                assert_same_gradients(model, reference)

    def test_dropout_is_replayed_by_checkpointing_and_keeps_generators_in_step(self):
        def attend(q, k, v):
            return torch.nn.functional.scaled_dot_product_attention(
                q, k, v, dropout_p=0.3, is_causal=True, enable_gqa=True
            )

        models = []
        for reentrant in (None, True, False):
            model = initialized(LanguageModel(reentrant=reentrant, dropout=0.3, attend=attend))
            models.append(parallelize_module(model, self.mesh, ContextParallel()))
            torch.manual_seed(0)
            train_step(model, randint(23, 2, 3))
            train_step(model, randint(23, 2, 21))
            draws = [None] * self.world_size
            dist.all_gather_object(draws, torch.rand(()).item())
            assert len(set(draws)) == 1
            assert_same_gradients(model, models[0])

    def test_mixed_precision_step(self):
        reference, ids = initialized(LanguageModel(rotary=False), torch.float32), randint(23, 2, 64)
        exact = copy.deepcopy(reference).double()
        model = parallelize_module(copy.deepcopy(reference), self.mesh, ContextParallel())
        train_step(exact, ids)
        errors = []
        for module in (model, reference):
            with torch.autocast("cpu", torch.bfloat16):
                loss, logits = module(ids, ids)
            loss.backward()
            assert logits.dtype == torch.bfloat16
            pairs = zip(module.parameters(), exact.parameters(), strict=True)
            errors.append(sum((whole(p.grad) - q.grad).square().sum() for p, q in pairs).sqrt())
        assert errors[0] <= 2 * errors[1]
