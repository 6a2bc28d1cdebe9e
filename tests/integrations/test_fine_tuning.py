"""Adapters, and the per-token log-probabilities of preference and policy training."""

import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import parallelize_module

from dtensor_cp import ContextParallel, no_context_parallel
from tests.helpers.harness import assert_matches, assert_same_gradients, on_threads, randn

pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

from tests.helpers.families import LENGTH, batch_for, compare, tiny  # noqa: E402

RANDOM_LORA = {"r": 4, "init_lora_weights": False, "task_type": "CAUSAL_LM"}
ADAPTERS = {
    "lora": peft.LoraConfig(target_modules="all-linear", **RANDOM_LORA),
    "dora": peft.LoraConfig(use_dora=True, **RANDOM_LORA),
    "embeddings": peft.LoraConfig(
        target_modules=["embed_tokens", "o_proj"], modules_to_save=["lm_head"], **RANDOM_LORA
    ),
    "tokens": peft.LoraConfig(trainable_token_indices=[3, 4, 5], **RANDOM_LORA),
    "ia3": peft.IA3Config(task_type="CAUSAL_LM"),
    "prompt": peft.PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM"),
    "prefix": peft.PrefixTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM"),
}


def adapted(name, family="llama"):
    return peft.get_peft_model(tiny(family), copy.deepcopy(ADAPTERS[name]))


@pytest.mark.parametrize("name", ADAPTERS)
def test_adapters_are_exact_and_do_not_gather(name):
    model = adapted(name)
    assert compare(model, batch_for(model, "CausalLM")) == []


@pytest.mark.parametrize("reentrant", [True, False])
def test_lora_with_checkpointing(reentrant):
    model = adapted("lora")
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert compare(model, batch_for(model, "CausalLM")) == []


def by_gather(logits, ids):
    return logits[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None]).squeeze(-1)


def by_logsumexp(logits, ids):
    logits = logits[:, :-1]
    picked = torch.gather(logits, dim=-1, index=ids[:, 1:].unsqueeze(-1)).squeeze(-1)
    return picked - torch.stack([torch.logsumexp(row, dim=-1) for row in logits])


def row_by_row(logits, ids):
    pairs = zip(logits[:, :-1], ids[:, 1:], strict=True)
    return torch.stack([F.log_softmax(x, -1).gather(-1, i[:, None]).squeeze(-1) for x, i in pairs])


def by_cross_entropy(logits, ids):
    return -F.cross_entropy(logits[:, :-1].transpose(1, 2), ids[:, 1:], reduction="none")


def check(loss_of, world_size=3):
    """``loss_of(model, inputs)`` gives the loss, and a tensor that must be sharded."""
    reference = adapted("lora")
    models = [copy.deepcopy(reference) for _ in range(world_size)]
    inputs = batch_for(reference, "CausalLM")
    del inputs["labels"]
    expected, expected_per_token = loss_of(reference, inputs)
    expected.backward()
    largest = max(float(p.grad.abs().max()) for p in reference.parameters() if p.requires_grad)

    def run(mesh):
        model = parallelize_module(models[mesh.get_local_rank()], mesh, ContextParallel())
        loss, per_token = loss_of(model, inputs)
        loss.backward()
        assert isinstance(per_token, DTensor) and per_token.placements[0].dim == 1
        assert_matches(per_token, expected_per_token)
        assert_matches(loss, expected)
        assert_same_gradients(model, reference, 1e-5 * largest)

    on_threads(world_size, run)


@pytest.mark.parametrize("log_probs", [by_gather, by_logsumexp, row_by_row, by_cross_entropy])
def test_dpo(log_probs):
    def loss_of(model, inputs):
        ids, counted = inputs["input_ids"], inputs["attention_mask"][:, 1:].bool()
        with torch.no_grad(), model.disable_adapter():
            frozen = log_probs(model(**inputs).logits, ids)
        per_token = log_probs(model(**inputs).logits, ids)
        ratios = per_token - frozen
        ratios[~counted] = 0
        chosen, rejected = ratios.sum(-1).chunk(2)
        return -F.logsigmoid(0.1 * (chosen - rejected)).mean(), per_token

    check(loss_of)


@pytest.mark.parametrize("kept", [1, 12])
def test_grpo_with_logits_to_keep(kept):
    def loss_of(model, inputs):
        logits = model(**inputs, logits_to_keep=kept + 1).logits / 0.7
        per_token = by_gather(logits, inputs["input_ids"][:, -kept - 1 :])
        counted, advantages = inputs["attention_mask"][:, -kept:], torch.tensor([[1.0], [-0.5]])
        old = per_token.detach() + 0.3 * randn(2, kept).float()
        ratio, gap = (per_token - old).exp(), old - per_token
        gain = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
        terms = (0.04 * (gap.exp() - gap - 1) - gain) * counted
        return (terms.sum(-1) / counted.sum(-1).clamp(min=1)).mean(), per_token

    check(loss_of)


def test_logits_to_keep_as_positions():
    def loss_of(model, inputs):
        logits = model(**inputs, logits_to_keep=torch.tensor([LENGTH - 1, 0, 7, 7])).logits
        return logits.square().mean(), logits

    check(loss_of)


def test_one_rank_generates_alone_with_the_style_off():
    reference = adapted("lora").eval()
    prompt = batch_for(reference, "CausalLM")["input_ids"][:1]
    models, options = [copy.deepcopy(reference) for _ in range(2)], {"max_new_tokens": 3}

    def run(mesh):
        model = parallelize_module(models[mesh.get_local_rank()], mesh, ContextParallel())
        assert isinstance(model(prompt).logits, DTensor)
        with no_context_parallel(model):
            return model.generate(prompt, **options) if mesh.get_local_rank() == 0 else None

    assert torch.equal(on_threads(2, run)[0], reference.generate(prompt, **options))


@pytest.mark.parametrize("way", ["hooks", "forward", "forward, the style last"])
def test_peft_around_a_styled_model(monkeypatch, way):
    tuner = peft.tuners.tuners_utils.BaseTuner
    if way == "hooks":
        monkeypatch.setattr(tuner, "forward", lambda self, **inputs: self.model(**inputs))
    else:  # as in older releases
        monkeypatch.setattr(tuner, "forward", lambda self, **inputs: self.model.forward(**inputs))
    reference, models = adapted("lora"), [tiny("llama") for _ in range(2)]
    inputs, lock = batch_for(reference, "CausalLM"), threading.Lock()
    reference(**inputs).loss.backward()

    def run(mesh):
        base = models[mesh.get_local_rank()]
        if "last" not in way:
            parallelize_module(base, mesh, ContextParallel())
        with lock:  # the ranks draw different adapters
            model = peft.get_peft_model(base, copy.deepcopy(ADAPTERS["lora"]))
        if mesh.get_local_rank() == 0:
            model.load_state_dict(reference.state_dict())
        if "last" in way:
            parallelize_module(base, mesh, ContextParallel())
        for one in (copy.deepcopy(model), model):
            out = one(**inputs)
            out.loss.backward()
            assert isinstance(out.logits, DTensor)
            assert_same_gradients(one, reference, 1e-6)
        with no_context_parallel(model):
            assert type(model(**inputs).logits) is torch.Tensor

    on_threads(2, run)
