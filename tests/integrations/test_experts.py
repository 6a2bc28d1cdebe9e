"""Mixtures of experts run on each rank's own tokens, with the single-device auxiliary loss."""

import copy

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import parallelize_module

from dtensor_cp import ContextParallel, ZigZagShard
from dtensor_cp._gradients import buckets
from tests.helpers.harness import (
    ProcessTest,
    assert_matches,
    assert_same_gradients,
    on_threads,
    randint,
    randn,
)

pytest.importorskip("transformers")

from tests.helpers.families import LENGTH, VOCABULARY, batch_for, compare, tiny

IMPLEMENTATIONS = ["eager", "batched_mm", "grouped_mm"]


def mixture(family="mixtral", implementation="grouped_mm", **options):
    """With an auxiliary loss that weighs enough for its gradient to show."""
    model = tiny(family, loading={"experts_implementation": implementation}, **options)
    model.router_aux_loss_coef = 1.0
    return model


def short_batch(length):
    ids = randint(VOCABULARY, 1, length)
    return {"input_ids": ids, "labels": ids, "output_router_logits": True, "use_cache": False}


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "gpt_oss", "deepseek_v3", "olmoe"])
def test_exact_without_a_gather(family, implementation):
    model = mixture(family, implementation)
    assert compare(model, batch_for(model, "CausalLM")) == []


def test_a_router_that_communicates_runs_in_tiles():
    model, style = mixture("deepseek_v3"), ContextParallel(strict=True, tile_tokens=4)
    batch = batch_for(model, "CausalLM") | {"output_router_logits": False}
    assert compare(model, batch, 2, style) == []


def test_a_style_on_each_layer():
    model = mixture()
    plan = {"model.layers.*": ContextParallel()}
    assert compare(model, batch_for(model, "CausalLM"), plan=plan) == []


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("reentrant", [None, True, False])
def test_ranks_without_tokens_and_experts_without_tokens(monkeypatch, implementation, reentrant):
    monkeypatch.setattr(buckets, "_BUCKET_BYTES", 1)  # a collective for each parameter
    model, inputs = mixture(implementation=implementation, num_local_experts=8), short_batch(3)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert compare(model, inputs, 4) == []


def test_experts_that_leave_some_ranks_tokens_alone(monkeypatch):
    """On those ranks, the result depends on no weight."""

    def only_first_expert(self, x, chosen, weights):
        if not len(rows := (chosen[:, 0] == 0).nonzero()[:, 0]):
            return torch.zeros_like(x)
        hidden = x[rows] @ self.gate_up_proj[0, :48].T @ self.down_proj[0].T
        return torch.zeros_like(x).index_add(0, rows, hidden * weights[rows, :1])

    from transformers.integrations.moe import ExpertsInterface

    monkeypatch.setitem(ExpertsInterface._global_mapping, "batched_mm", only_first_expert)
    monkeypatch.setattr(buckets, "_BUCKET_BYTES", 1)
    model, inputs = mixture(implementation="batched_mm"), short_batch(9)
    routed = torch.stack(model(**inputs).router_logits).argmax(-1) == 0
    assert routed.any(1).all() and (routed.sum(1) < 4).any()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert compare(model, inputs, 4) == []


def test_each_rank_computes_only_its_own_tokens(monkeypatch):
    from transformers.integrations import moe

    seen = []

    def counting(module, x, *routing):
        seen.append((type(x), len(x)))
        return moe.grouped_mm_experts_forward(module, x, *routing)

    monkeypatch.setitem(moe.ExpertsInterface._global_mapping, "grouped_mm", counting)
    models, style = [mixture() for _ in range(2)], ContextParallel(placement=ZigZagShard(1))

    def run(mesh):
        parallelize_module(models[mesh.get_local_rank()], mesh, style)(**short_batch(LENGTH + 1))

    on_threads(2, run)
    assert seen == [(torch.Tensor, (LENGTH + 1) // 2)] * 4


@pytest.mark.slow
class TestOnProcesses(ProcessTest):
    world_size = 2

    def check(self, reference, prepare=lambda model: model, length=LENGTH):
        model = parallelize_module(copy.deepcopy(reference), self.mesh, ContextParallel())
        out, expected = prepare(model)(**short_batch(length)), reference(**short_batch(length))
        out.loss.backward()
        expected.loss.backward()
        assert_matches(out.loss, expected.loss)
        assert_matches(out.aux_loss, expected.aux_loss)
        largest = max(float(p.grad.abs().max()) for p in reference.parameters() if p.requires_grad)
        assert_same_gradients(model, reference, 1e-5 * largest)

    def test_lora_on_the_experts_weights(self):
        import peft

        targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
        options = {"target_modules": ["q_proj"], "target_parameters": targets}
        for implementation in IMPLEMENTATIONS:
            config = peft.LoraConfig(r=2, init_lora_weights=False, **options)
            self.check(peft.get_peft_model(mixture("qwen3_moe", implementation), config))

    def test_fsdp(self):
        def sharded(model):
            for module in (*model.model.layers, model):
                fully_shard(module, mesh=self.mesh)
            return model

        self.check(mixture(implementation="eager"), sharded)

    def test_compiled_blocks(self):
        def compiled(model):
            for layer in model.model.layers:
                layer.mlp.compile(backend="aot_eager")
            return model

        self.check(mixture(), compiled)

    def test_a_model_without_the_style_still_compiles_whole(self):
        self.check(mixture())
        block, x = mixture(implementation="batched_mm").model.layers[0].mlp, randn(1, 5, 32).float()
        assert_matches(torch.compile(block, backend="eager", fullgraph=True)(x), block(x))
