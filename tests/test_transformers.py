"""Unmodified Transformers models, as tiny random configurations."""

import copy

import pytest
import torch
from harness import assert_matches, assert_same_gradients, on_threads, randint, randn
from torch.distributed.tensor.parallel import parallelize_module

from dtensor_cp import ContextParallel, GatherWarning, ZigZagShard

transformers = pytest.importorskip("transformers")

VOCABULARY = 50
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 24,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 4}
FAMILIES = {
    "llama": GROUPED,
    "qwen2": {**GROUPED, "tie_word_embeddings": True},
    "qwen3": GROUPED,
    "mistral": {**GROUPED, "sliding_window": 9},
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "bert": {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0},
}


def build(family, task=None, attention="sdpa", **options):
    task = task or ("MaskedLM" if family == "bert" else "CausalLM")
    config = transformers.AutoConfig.for_model(family, **{**SIZES, **FAMILIES[family], **options})
    torch.manual_seed(0)
    auto = getattr(transformers, f"AutoModelFor{task}")
    return auto.from_config(config, attn_implementation=attention).train()


def batch(length, padding=None):
    ids = randint(VOCABULARY - 3, 2, length) + 3
    if padding is None:
        return {"input_ids": ids, "labels": ids}
    mask = torch.ones_like(ids)
    mask[1, length // 3 + 1 :] = 0
    mask = mask.flip(1) if padding == "left" else mask
    return {"input_ids": ids * mask, "attention_mask": mask, "labels": ids.where(mask > 0, -100)}


def check(reference, inputs, world_size=3):
    """In fp32, since the models compute norms and losses in it whatever their dtype."""
    models = [copy.deepcopy(reference) for _ in range(world_size)]
    expected = reference(**inputs)
    expected.loss.backward()
    largest = max(float(p.grad.abs().max()) for p in reference.parameters() if p.grad is not None)

    def run(mesh):
        model = parallelize_module(models[mesh.get_local_rank()], mesh, ContextParallel())
        out = model(**inputs)
        out.loss.backward()
        assert type(out) is type(expected) and type(out.loss) is torch.Tensor
        assert_matches(out.loss, expected.loss)
        assert_matches(out.logits, expected.logits)
        assert_same_gradients(model, reference, 1e-5 * largest)
        return out

    return on_threads(world_size, run)[0]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("padding", [None, "left", "right"])
@pytest.mark.parametrize(("length", "world_size"), [(31, 3), (2, 4), (300, 2)])
def test_default_arguments(family, padding, length, world_size):
    out = check(build(family), batch(length, padding), world_size)
    assert out.logits.placements[0].dim == 1


@pytest.mark.parametrize("family", FAMILIES)
def test_eager_attention_is_exact(family):
    with pytest.warns(GatherWarning, match="matmul"):
        check(build(family, attention="eager"), batch(31, "left"))


@pytest.mark.parametrize("family", ["llama", "gpt2", "bert"])
@pytest.mark.parametrize("reentrant", [True, False])
def test_gradient_checkpointing(family, reentrant):
    model = build(family)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    check(model, batch(31, "right"))


@pytest.mark.parametrize("family", ["llama", "gpt2", "bert"])
def test_sequence_classification(family):
    inputs = {**batch(31, "right"), "labels": torch.tensor([1, 0])}
    check(build(family, "SequenceClassification"), inputs)


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_embeddings_as_the_input(family):
    inputs = batch(31, "right")
    del inputs["input_ids"]
    inputs["inputs_embeds"] = randn(2, 31, 24, dtype=torch.float32)
    assert check(build(family), inputs).logits.placements[0].dim == 1


def test_hidden_states_and_logits_to_keep():
    reference, ids = build("llama"), batch(31)["input_ids"]
    options = {"output_hidden_states": True, "logits_to_keep": 4}
    expected = reference(ids, **options)

    def run(mesh):
        out = parallelize_module(copy.deepcopy(reference), mesh, ContextParallel())(ids, **options)
        assert_matches(out.logits, expected.logits)
        for actual, wanted in zip(out.hidden_states, expected.hidden_states, strict=True):
            assert actual.placements == (ZigZagShard(1),)
            assert_matches(actual, wanted)

    on_threads(2, run)


def test_local_logits():
    reference, inputs = build("llama"), batch(31)
    expected = reference(**inputs)

    def run(mesh):
        style = ContextParallel(use_local_output=True)
        out = parallelize_module(copy.deepcopy(reference), mesh, style)(**inputs)
        own = ZigZagShard(1).indices(31, 2, mesh.get_local_rank())
        assert out["logits"] is out.logits
        assert_matches(out.logits, expected.logits[:, own])

    on_threads(2, run)
