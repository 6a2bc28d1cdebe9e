"""torch.compile on sharded tensors. Dynamo is not thread-safe, so the ranks are processes."""

import copy
import shutil
import unittest
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor import config as inductor_config
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.attention import flex_attention as flex_module
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from dtensor_cp import (
    ContextParallel,
    LoadBalancedShard,
    ZigZagShard,
    attention,
    distribute_tensor,
    masks,
)
from tests.helpers.harness import (
    ProcessTest,
    assert_matches,
    assert_same_gradients,
    randint,
    randn,
    shuffled,
)
from tests.helpers.models import Block, LanguageModel, causal_mask, dense_attention, initialized
from tests.helpers.stacks import IDS, gradient_sums, sharded, styled, train_step, trained
from tests.helpers.stacks.life_cycle import llama, needs, packed


def distance_penalty(score, batch, head, q_idx, kv_idx):
    return score - (q_idx - kv_idx) / 8


def with_attention(q, k, v, slopes, mask):
    def alibi(score, batch, head, q_idx, kv_idx):
        return score - slopes[head] * (q_idx - kv_idx)

    out, lse = attention(q, k, v, mask, score_mod=alibi, return_lse=True)
    return out * lse[..., None]


def with_flex(q, k, v, slopes, mask):
    def alibi(score, batch, head, q_idx, kv_idx):
        return score - slopes[head] * (q_idx - kv_idx)

    out, aux = flex_attention(q, k, v, alibi, mask, return_aux=AuxRequest(lse=True))
    return out * aux.lse[..., None]


def with_dense(q, k, v, slopes, mask):
    index, zero = torch.arange(q.size(2)), torch.tensor(0)
    seen = getattr(mask, "mask_mod", mask)(zero, zero, index[:, None], index[None])
    penalty = slopes[:, None, None] * (index[:, None] - index)
    out, lse = dense_attention(q, k, v, seen, modify=lambda scores: scores - penalty)
    return out * lse[..., None]


class Alibi:
    def __init__(self, slopes):
        self.slopes = slopes

    def modify(self, score, batch, head, q_idx, kv_idx):
        return score - self.slopes[head] * (q_idx - kv_idx)


class Masked(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend, self.qkv, self.out = attend, nn.Linear(16, 48), nn.Linear(16, 16)
        self.slopes = nn.Parameter(torch.ones(2))

    def forward(self, x, mask):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4).unbind()
        return self.out(self.attend(q, k, v, self.slopes.square(), mask).transpose(1, 2).flatten(2))


class Outer(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x, *rest):
        return self.inner(x, *rest)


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
        with inductor_config.patch({"cpp.vec_isa_ok": False}):  # scalar code builds twice as fast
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

    def test_a_new_buffer_is_filled_through_its_views(self):
        def function(x):
            buffer = x.new_empty(*x.shape[:2], 8)
            buffer[..., :4].copy_(x)
            buffer[..., 4:].unsqueeze(0).copy_(x.sin())
            return buffer

        torch.compiler.reset()
        x = randn(2, 7, 4).requires_grad_()
        sharded = distribute_tensor(x, self.mesh, [ZigZagShard(1)])
        out, expected = torch.compile(function, backend="aot_eager")(sharded), function(x)
        out.square().sum().backward(), expected.square().sum().backward()
        assert_matches(out, expected)
        assert_matches(sharded.grad, x.grad)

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

    def check_calls(self, model, reference, calls, warm_up=1, fullgraph=True):
        """Compiles ``model.inner``. After ``warm_up`` calls, nothing may compile again."""
        torch.compiler.reset()
        counter, mesh = CompileCounterWithBackend("aot_eager"), self.mesh
        model.inner.compile(backend=counter, fullgraph=fullgraph)
        parallelize_module(model, mesh, ContextParallel())
        placements = set()
        for i, (x, *rest) in enumerate(calls):
            with torch.compiler.set_stance("default" if i < warm_up else "fail_on_recompile"):
                out = model(x, *rest)
                out.square().sum().backward()
            expected = reference(x, *rest)
            expected.square().sum().backward()
            assert_matches(out, expected)
            assert_same_gradients(model, reference)
            placements.add(out.placements)
        assert any("linear" in graph.code for graph in counter.graphs)
        return placements

    def test_attention_is_in_the_graph_and_a_new_packing_compiles_nothing(self):
        packings = [masks.documents(n) for n in ([40, 8], [5, 30, 13], [3, 3, 3, 39])]
        inputs = [randn(2, 48, 16, seed=i) for i in range(3)]
        blocks = [create_block_mask(m, None, None, 48, 48, "cpu", BLOCK_SIZE=8) for m in packings]
        for attend, given in ((with_attention, packings), (with_flex, blocks)):
            model, reference = (initialized(Outer(Masked(f))) for f in (attend, with_dense))
            placements = self.check_calls(model, reference, zip(inputs, given, strict=True))
            assert len(placements) > 1

    @pytest.mark.slow
    def test_a_mask_that_the_frame_makes(self):
        def windowed(q, k, v, slopes, _):
            return attention(q, k, v, masks.causal() & masks.sliding_window(5)) * slopes.sum()

        def dense(q, k, v, slopes, _):
            return dense_attention(q, k, v, causal_mask(9).triu(-4))[0] * slopes.sum()

        model, reference = (initialized(Outer(Masked(f))) for f in (windowed, dense))
        self.check_calls(model, reference, [(randn(2, 9, 16), None)] * 2)

    def test_a_score_mod_that_is_a_method_of_an_object_that_the_frame_makes(self):
        def with_method(q, k, v, slopes, mask):
            out, lse = attention(q, k, v, mask, score_mod=Alibi(slopes).modify, return_lse=True)
            return out * lse[..., None]

        model, reference = (initialized(Outer(Masked(f))) for f in (with_method, with_dense))
        calls = [(randn(2, 9, 16, seed=i), masks.causal()) for i in range(2)]
        self.check_calls(model, reference, calls)

    def test_a_score_mod_sees_what_the_frame_has_just_stored(self):
        state = SimpleNamespace(gain=torch.tensor(0.0))

        def scaled(score, *indices):
            return score * state.gain

        def function(q, gain):
            state.gain = gain + 1
            return attention(q, q, q, score_mod=scaled)

        torch.compiler.reset()
        q, compiled = randn(1, 2, 9, 8), torch.compile(function, backend="eager")
        for gain in torch.tensor([1.0, 2.0]).double():
            expected, _ = dense_attention(q, q, q, scale=(gain + 1) * 8**-0.5)
            out = compiled(distribute_tensor(q, self.mesh, [ZigZagShard(2)]), gain)
            assert_matches(out, expected)

    @pytest.mark.slow
    def test_checkpoints_compile_and_new_lengths_compile_nothing(self):
        saved = [torch.ops.aten.mm.default, torch.ops.aten.mul.Tensor]
        selective = partial(create_selective_checkpoint_contexts, saved)
        for options, sizes in (
            ({}, [(2, 24), (2, 31), (2, 40), (2, 13)]),
            ({"context_fn": selective}, [(2, 24)] * 3),
        ):
            reference = initialized(Outer(Block(rotary=False)))
            model = Outer(checkpoint_wrapper(copy.deepcopy(reference.inner), **options))
            self.check_calls(model, reference, [(randn(*size, 16),) for size in sizes], warm_up=2)

    @pytest.mark.slow
    def test_a_compiled_checkpoint_recomputes_with_the_same_dropout(self):
        models = []
        for reentrant in (None, False):
            torch.compiler.reset()
            model = initialized(LanguageModel(reentrant=reentrant, dropout=0.3, rotary=False))
            models.append(parallelize_module(model, self.mesh, ContextParallel()))
            counter, ids = CompileCounterWithBackend("aot_eager"), randint(23, 2, 9)
            torch.manual_seed(0)
            loss, _ = (model if reentrant is None else torch.compile(model, backend=counter))(
                ids, ids
            )
            with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as sent:
                loss.backward()
            models[-1].exchanges = sent.call_count
        assert sum("linear" in graph.code for graph in counter.graphs) >= 3
        assert models[1].exchanges > models[0].exchanges
        assert_same_gradients(*models)

    @pytest.mark.slow
    def test_compiled_blocks_under_fsdp_and_a_compiled_ddp(self):
        reference, mesh = trained(rotary=False), {"cp": self.mesh}
        for is_ddp in (False, True):
            torch.compiler.reset()
            model = styled(initialized(LanguageModel(rotary=False)), mesh)
            counter = CompileCounterWithBackend("aot_eager")
            if is_ddp:
                model = torch.compile(DistributedDataParallel(model), backend=counter)
            else:
                for block in model.blocks:
                    block.compile(backend=counter)
                sharded(model, mesh["cp"])
            with gradient_sums(mesh) as sizes:
                train_step(model, IDS)
            assert counter.frame_count and not sizes
            assert_same_gradients(model, reference)

    @needs("transformers")
    @pytest.mark.slow
    def test_a_new_packing_compiles_nothing_in_a_llama(self):
        for part in ("layers", "model"):
            torch.compiler.reset()
            reference, counter = llama(), CompileCounterWithBackend("aot_eager")
            model = parallelize_module(llama(), self.mesh, ContextParallel())
            for module in model.model.layers if part == "layers" else [model]:
                module.compile(backend=counter)
            for step in range(4):
                with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
                    loss = model(**packed(step)).loss
                expected = reference(**packed(step)).loss
                loss.backward(), expected.backward()
                assert_matches(loss, expected)
            assert any("linear" in graph.code for graph in counter.graphs)
            assert_same_gradients(model, reference)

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
