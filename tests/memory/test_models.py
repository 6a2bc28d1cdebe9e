"""Deferred logits in Transformers' models, and under DDP, FSDP2 and torch.compile."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from peft import LoraConfig, get_peft_model
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.parallel import DistributedDataParallel

from dtensor_cp import ContextParallel
from dtensor_cp._compat.experimental import TensorMemory
from tests.helpers.harness import (
    ProcessTest,
    assert_matches,
    assert_same_gradients,
    on_threads,
    randint,
)
from tests.helpers.models import LanguageModel, initialized
from tests.helpers.small_heads import is_deferred, small_heads

IDS = randint(40, 2, 21)
SIZES = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8, "pad_token_id": 0}
SIZES |= {"bos_token_id": 1, "eos_token_id": 2, "use_cache": False}


def causal_lm(family="llama", dtype=torch.float32, **options):
    config = transformers.AutoConfig.for_model(family, **SIZES | options)
    return initialized(transformers.AutoModelForCausalLM.from_config(config), dtype)


def with_lora():
    config = LoraConfig(r=2, target_modules=["lm_head", "q_proj"])
    return initialized(get_peft_model(causal_lm(), config), torch.float32)


def styled(model, mesh, **options):
    return parallelize_module(model, mesh, ContextParallel(strict=True, **options))


@pytest.mark.parametrize(
    "make",
    [
        lambda: causal_lm(tie_word_embeddings=True),
        lambda: causal_lm("gemma2", final_logit_softcapping=0.5, attn_logit_softcapping=None),
        pytest.param(lambda: causal_lm("granite", logits_scaling=3.0), marks=pytest.mark.slow),
        pytest.param(lambda: causal_lm("cohere", logit_scale=0.3), marks=pytest.mark.slow),
        with_lora,
    ],
    ids=["tied", "soft cap", "divided", "scaled", "lora"],
)
def test_the_models_own_loss(make):
    reference = make()
    untouched = copy.deepcopy(reference)
    expected = reference(input_ids=IDS, labels=IDS)
    expected.loss.backward()

    def run(mesh):
        model = styled(copy.deepcopy(untouched), mesh)
        out = model(input_ids=IDS, labels=IDS)
        out.loss.backward()
        assert_matches(out.loss, expected.loss)
        assert_same_gradients(model, reference)
        torch.optim.SGD(model.parameters(), lr=1).step()
        assert is_deferred(out.logits)
        assert_matches(out.logits, expected.logits)

    with small_heads() as computed:
        on_threads(2, run)
    assert len(computed) == 2  # once on each rank, when they were read


def test_a_step_holds_under_half_of_a_ranks_logits():
    vocabulary, tokens = 1024, 4096
    model = causal_lm(vocab_size=vocabulary, hidden_size=8, intermediate_size=8, head_dim=4)
    ids = randint(vocabulary, 64, 2 * tokens // 64)

    def run(mesh):
        own = styled(copy.deepcopy(model), mesh)
        with TensorMemory() as meter:
            own(input_ids=ids, labels=ids).loss.backward()
        assert meter.peak < 0.5 * tokens * vocabulary * 4

    on_threads(2, run)


def outer_loss(model):
    logits = model(input_ids=IDS).logits
    return F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), IDS[:, 1:].flatten()), logits


def inner_loss(model):
    out = model(input_ids=IDS, labels=IDS)
    return out.loss, out.logits


class TestWrappers(ProcessTest):
    world_size = 2

    def check_steps(self, wrapped, step, **options):
        reference = causal_lm(**options)
        model = wrapped(styled(copy.deepcopy(reference), self.mesh))
        optimizers = [torch.optim.SGD(one.parameters(), lr=0.1) for one in (model, reference)]
        for _ in range(2):
            with small_heads() as computed:
                results = []
                for one, optimizer in zip((model, reference), optimizers, strict=True):
                    optimizer.zero_grad()
                    results.append(step(one))
                    results[-1][0].backward()
                    optimizer.step()
                assert not computed
                assert_same_gradients(model, reference)
                for actual, expected in zip(*results, strict=True):
                    assert_matches(actual, expected)

    def test_fsdp_may_free_the_head_before_the_loss(self):
        def sharded(units):
            def wrapped(model):
                for unit in (*model.model.layers, *units(model), model):
                    fully_shard(unit, mesh=self.mesh, reshard_after_forward=True)
                return model

            return wrapped

        for step in (inner_loss, outer_loss):
            self.check_steps(sharded(lambda model: []), step, tie_word_embeddings=True)
            self.check_steps(sharded(lambda model: [model.lm_head]), step)
            self.check_steps(sharded(lambda model: [[model.model.norm, model.lm_head]]), step)

    def test_fsdp_in_mixed_precision(self):
        models, policy = [], MixedPrecisionPolicy(torch.bfloat16, torch.float32, torch.float32)
        for _ in range(2):
            models.append(model := styled(causal_lm(), self.mesh))
            fully_shard(model, mesh=self.mesh, mp_policy=policy)
        expected = inner_loss(models[1])
        with small_heads() as computed:
            actual = inner_loss(models[0])
            for loss, _ in (actual, expected):
                loss.backward()
            assert not computed
        assert_matches(actual[0], expected[0])
        assert_matches(actual[1], expected[1].full_tensor(), tolerance=0)
        grads = [model.lm_head.weight.grad.full_tensor() for model in models]
        assert_matches(*grads, 2 * torch.finfo(torch.bfloat16).eps * grads[1].abs().max().item())

    def test_ddp(self):
        for step in (inner_loss, outer_loss):
            self.check_steps(DistributedDataParallel, step)
        self.check_steps(
            lambda m: DistributedDataParallel(m, find_unused_parameters=True), inner_loss
        )

    @pytest.mark.slow
    def test_compiled(self):
        reference, ids = initialized(LanguageModel(rotary=False)), IDS % 23
        model = torch.compile(styled(copy.deepcopy(reference), self.mesh), backend="aot_eager")
        with small_heads() as computed:
            results = [one(ids, ids) for one in (model, reference)]
            for loss, _ in results:
                loss.backward()
            assert not computed
        assert_same_gradients(model, reference)
        for actual, expected in zip(*results, strict=True):
            assert_matches(actual, expected)
