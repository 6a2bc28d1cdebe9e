"""torch.compile on sharded tensors. Dynamo is not thread-safe, so the ranks are processes."""

import copy
import shutil
import unittest

import pytest
import torch
from harness import (
    ProcessTest,
    assert_matches,
    assert_same_gradients,
    randint,
    randn,
    shuffled,
)
from models import Block, LanguageModel, causal_mask, dense_attention, initialized
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.attention import flex_attention as flex_module
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from dtensor_cp import ContextParallel, LoadBalancedShard, ZigZagShard, distribute_tensor, masks


def distance_penalty(score, batch, head, q_idx, kv_idx):
    return score - (q_idx - kv_idx) / 8


class TestCompile(ProcessTest):
    world_size = 2

    def check_block(self, compiled, block, placement, length=24):
        reference, x = copy.deepcopy(block), randn(2, length, 16).requires_grad_()
        expected = Block.forward(reference, x)
        reference.zero_grad(), block.zero_grad()
        expected.square().sum().backward()
        sharded = distribute_tensor(x, self.mesh, [placement])
        out = compiled(sharded)
        out.square().sum().backward()
        assert out.placements == (placement,)
        assert_matches(out, expected)
        assert_matches(sharded.grad, x.grad)
        assert_same_gradients(block, reference)

    def test_block_runs_under_other_layouts_without_recompiling(self):
        torch.compiler.reset()
        block, counter = initialized(Block()), CompileCounterWithBackend("aot_eager")
        compiled = torch.compile(block, backend=counter, fullgraph=True)
        self.check_block(compiled, block, ZigZagShard(1))
        # One graph before attention and one after it; both projections are inside.
        assert counter.frame_count == 2
        assert all("linear" in graph.code for graph in counter.graphs)
        with torch.compiler.set_stance("fail_on_recompile"):
            self.check_block(compiled, block, LoadBalancedShard(1, [[5, 0], [1, 4, 2, 3]], 4))
            self.check_block(compiled, block, shuffled(1, 24, 2, seed=3))
        assert counter.frame_count == 2

    @unittest.skipUnless(shutil.which("g++") or shutil.which("clang++"), "needs a C++ compiler")
    def test_block_under_inductor_at_several_lengths(self):
        torch.compiler.reset()
        block = initialized(Block(rotary=False))
        compiled = torch.compile(block)
        for length in (24, 31, 40):
            self.check_block(compiled, block, ZigZagShard(1), length)

    def test_whole_model_with_a_rank_that_has_no_token(self):
        for length in (1, 9):
            torch.compiler.reset()
            reference, ids = initialized(LanguageModel()), randint(23, 2, length)
            model = parallelize_module(copy.deepcopy(reference), self.mesh, ContextParallel())
            counter = CompileCounterWithBackend("aot_eager")
            loss, logits = torch.compile(model, backend=counter)(ids, ids)
            expected_loss, expected_logits = reference(ids, ids)
            loss.backward(), expected_loss.backward()
            assert counter.frame_count > 0
            assert_matches(loss, expected_loss)
            assert_matches(logits, expected_logits)
            assert_same_gradients(model, reference)

    def test_in_place_ops_graph_breaks_and_autocast(self):
        def function(x, weight):
            y = x * 2
            half = y[..., :4]
            half.mul_(3)
            torch._dynamo.graph_break()
            with torch.autocast("cpu", torch.bfloat16):
                z = (1 - y) @ weight
            return y, z, (2**y).mT / x.size(1)

        torch.compiler.reset()
        x, weight = randn(2, 7, 8, dtype=torch.float32), torch.eye(8)
        sharded = distribute_tensor(x, self.mesh, [ZigZagShard(1)])
        results = torch.compile(function, backend="aot_eager")(sharded, weight)
        for actual, expected in zip(results, function(x, weight), strict=True):
            assert_matches(actual, expected)

    def test_code_that_asks_for_the_shard_gets_it(self):
        def local(x):
            return x.to_local() if isinstance(x, DTensor) else x

        for function in (lambda x: local(x + 1) * 2, lambda x: (x + 1).to_local() * 2):
            torch.compiler.reset()
            sharded = distribute_tensor(randn(2, 7), self.mesh, [ZigZagShard(1)])
            compiled = torch.compile(function, backend="aot_eager")
            assert_matches(compiled(sharded), (sharded.to_local() + 1) * 2)

    def test_flex_attention_reaches_us_however_it_is_called(self):
        torch.compiler.reset()
        block_mask = create_block_mask(masks.causal(), None, None, 150, 150, device="cpu")
        q, k, v = (randn(1, 2, 150, 16, seed=i).requires_grad_() for i in range(3))
        distance = torch.arange(150)[:, None] - torch.arange(150)
        expected, _ = dense_attention(q, k, v, causal_mask(150), modify=lambda s: s - distance / 8)
        expected_grads = torch.autograd.grad(expected.square().sum(), (q, k, v))

        def inside(q, k, v, **options):
            return flex_attention(q + 0, k, v, **options) * 1

        for call in (
            lambda *args, **options: flex_module.flex_attention(*args, **options),
            flex_attention,
            torch.compile(flex_attention),
            torch.compile(inside, backend="aot_eager"),
        ):
            inputs = [distribute_tensor(t, self.mesh, [ZigZagShard(2)]) for t in (q, k, v)]
            out = call(*inputs, score_mod=distance_penalty, block_mask=block_mask)
            assert out.placements == (ZigZagShard(2),)
            assert_matches(out, expected)
            grads = torch.autograd.grad(out.square().sum(), inputs)
            for actual, wanted in zip(grads, expected_grads, strict=True):
                assert_matches(actual, wanted)

    def test_plain_tensors_are_compiled_as_before(self):
        torch.compiler.reset()
        distribute_tensor(randn(4), self.mesh, [ZigZagShard(0)])  # installs the patches
        q, k, v = (randn(1, 2, 20, 16, seed=i, dtype=torch.float32) for i in range(3))
        counter = CompileCounterWithBackend("eager")
        compiled = torch.compile(flex_attention, backend=counter, fullgraph=True)
        assert_matches(compiled(q, k, v), dense_attention(q, k, v)[0])
        assert "higher_order.flex_attention" in counter.graphs[0].code
        assert_matches(flex_attention(query=q, key=k, value=v), dense_attention(q, k, v)[0])
        with pytest.raises(ValueError, match="same number of heads"):
            flex_attention(q, k[:, :1], v[:, :1])
