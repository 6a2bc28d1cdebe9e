"""The main paths on real gloo processes."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel

from dtensor_cp import ContextParallel
from tests.helpers.harness import (
    ProcessTest,
    assert_matches,
    assert_same_gradients,
    randint,
    randn,
    whole,
)
from tests.helpers.models import Attention, Block, LanguageModel, initialized
from tests.helpers.stacks import (
    IDS,
    gradient_sums,
    grid,
    own_rows,
    sharded,
    styled,
    tensor_parallel,
    train_step,
    trained,
)
from tests.helpers.stacks.data_parallel import DataParallelCases
from tests.helpers.stacks.life_cycle import LifeCycleCases
from tests.helpers.stacks.pipeline import PipelineCases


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

    def test_data_tensor_and_context_parallelism(self):
        mesh, reference = grid("dp", "cp", "tp"), trained()
        for over, buckets in ((mesh["dp"], 3), (mesh["dp", "cp"]._flatten(), 0)):
            model = initialized(LanguageModel(reentrant=False))
            model = sharded(styled(tensor_parallel(model, mesh), mesh), over)
            with gradient_sums(mesh) as sizes:
                train_step(model, own_rows(IDS, mesh))
            assert len(sizes) == buckets
            assert_same_gradients(model, reference)

    def test_the_one_line(self):
        reference = initialized(LanguageModel(reentrant=False))
        model = parallelize_module(copy.deepcopy(reference), self.mesh, ContextParallel())
        for length in (1, 5, 31, 1000):
            ids = randint(23, 2, length)
            assert_matches(train_step(model, ids), train_step(reference, ids))
            assert_same_gradients(model, reference)


class TestFourRanks(DataParallelCases, LifeCycleCases, PipelineCases, ProcessTest):
    world_size = 4

    def test_block_with_tensor_parallelism(self):
        mesh = grid("cp", "tp")
        columns = ("attention.wq", "attention.wk", "attention.wv", "up")
        for context_first in (True, False):
            plan = {name: ColwiseParallel() for name in columns}
            plan |= {name: RowwiseParallel() for name in ("attention.wo", "down")}
            steps = [(mesh["cp"], ContextParallel()), (mesh["tp"], plan)]
            reference = initialized(Block())
            model = copy.deepcopy(reference)
            for over, style in steps if context_first else reversed(steps):
                parallelize_module(model, over, style)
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

    def test_sequence_parallelism_and_loss_parallel_are_refused_by_name(self):
        mesh = grid("cp", "tp")
        for name, plan in {
            "norm2 is a LayerNorm with SequenceParallel": {"norm2": SequenceParallel()},
            "down returns a DTensor .* loss_parallel": {
                "down": ColwiseParallel(use_local_output=False)
            },
        }.items():
            model = parallelize_module(initialized(Block()), mesh["tp"], plan)
            with pytest.raises(NotImplementedError, match=name):
                styled(model, mesh)
            model = parallelize_module(styled(initialized(Block()), mesh), mesh["tp"], plan)
            for _ in range(2):
                with pytest.raises(NotImplementedError, match=name):
                    model(randn(2, 8, 16))

    def test_layouts_along_the_sequence_are_refused_on_every_rank(self):
        mesh = grid("cp", "tp")
        gather = PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate())
        for name, plan in [
            ("up splits the batch or", {"up": ColwiseParallel(input_layouts=Shard(1))}),
            ("up splits the batch or", {"up": ColwiseParallel(output_layouts=Shard(1))}),
            ("attention is a Attention with PrepareModuleInput", {"attention": gather}),
        ]:
            model = styled(parallelize_module(initialized(Block()), mesh["tp"], plan), mesh)
            with pytest.raises(NotImplementedError, match=name):
                model(randn(2, 3, 16))

    def test_a_vocabulary_split_by_tensor_parallelism(self):
        mesh, reference = grid("cp", "tp"), initialized(LanguageModel(24))
        reference.head.weight = torch.nn.Parameter(randn(24, 16))
        plan = {
            "embedding": RowwiseParallel(input_layouts=Replicate()),
            "head": ColwiseParallel(output_layouts=Replicate()),
        }
        model = styled(parallelize_module(copy.deepcopy(reference), mesh["tp"], plan), mesh)
        with loss_parallel():  # it finds nothing to do
            assert_matches(train_step(model, IDS), train_step(reference, IDS))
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
