"""Unmodified Transformers models, as tiny random configurations."""

import copy
import functools
import warnings
from pydoc_data.topics import topics

import pytest
import torch
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode

from dtensor_cp import ContextParallel, ZigZagShard
from dtensor_cp._integrations.transformers.lazy import LazyMask
from dtensor_cp._style.integration import integrations_for
from dtensor_cp.masks._dense import DenseMask
from tests.helpers.harness import assert_matches, assert_same_gradients, on_threads, randint, randn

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
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "bert": {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
}
LAYERED = {**GROUPED, "sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
# Large weights, so that the cap is felt.
MODIFIED = {
    "gemma2": {
        **LAYERED,
        "attn_logit_softcapping": 0.5,
        "query_pre_attn_scalar": 1,
        "initializer_range": 0.2,
    },
    "gemma3_text": LAYERED,
    "gpt_oss": {**LAYERED, "num_local_experts": 4, "num_experts_per_tok": 2},
}


def build(family, task=None, attention="sdpa", **options):
    task = task or ("MaskedLM" if family == "bert" else "CausalLM")
    config = transformers.AutoConfig.for_model(
        family, **{**SIZES, **(FAMILIES | MODIFIED)[family], **options}
    )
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
    check(build(family, attention="eager"), batch(31, "left"))


def test_attention_weights_are_exact():
    reference, inputs = build("llama", attention="eager"), batch(31, "left")
    out = check(reference, {**inputs, "output_attentions": True})
    assert [weights.shape for weights in out.attentions] == [(2, 6, 31, 31)] * 2


def test_a_model_that_edits_its_mask_gets_the_tensor():
    def hide_a_key(module, args, kwargs):
        kwargs["attention_mask"][..., 4] = False

    model = build("llama")
    model.model.layers[1].register_forward_pre_hook(hide_a_key, with_kwargs=True)
    check(model, batch(31, "right"))


def packed(rows):
    """The inputs for rows of documents with these lengths."""
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in rows])
    ids = randint(VOCABULARY - 3, *positions.shape) + 3
    labels = ids.where(positions > 0, -100)
    return {"input_ids": ids, "position_ids": positions, "labels": labels, "use_cache": False}


class WidestTensor(TorchDispatchMode):
    """The largest second-longest side of any tensor that holds memory."""

    side = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and result.ndim > 1 and not result.is_meta:
            self.side = max(self.side, sorted(result.shape)[-2])
        return result


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gemma3_text", "gpt_oss"])
@pytest.mark.parametrize("kind", ["plain", "packed", "left", "right"])
def test_windows_caps_sinks_packing_and_padding_need_no_dense_mask(monkeypatch, family, kind):
    inputs = (
        packed([[200, 1, 99], [30, 270]])
        if kind == "packed"
        else batch(300, None if kind == "plain" else kind)
    )
    reference = build(family, attention="eager" if family in ("gemma2", "gpt_oss") else "sdpa")
    monkeypatch.setattr(LazyMask, "built", lambda _: pytest.fail("the mask was built"))
    monkeypatch.setattr(DenseMask, "__init__", lambda *_: pytest.fail("a dense mask came"))
    check(reference, inputs)


def test_nothing_grows_with_the_square_of_the_length():
    inputs = packed([[2000, 1000, 96]])

    def run(mesh):
        model = parallelize_module(build("mistral"), mesh, ContextParallel())
        with WidestTensor() as widest:
            model(**inputs).loss.backward()
        assert 0 < widest.side <= 1024

    on_threads(2, run)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_packed_batch_is_balanced_and_equals_its_documents_one_by_one(family):
    lengths, reference = [600, 100, 100, 100, 124], build(family)
    inputs = packed([lengths])
    parts = inputs["input_ids"].split(lengths, 1)
    losses = [reference(ids, labels=ids).loss * (ids.size(1) - 1) for ids in parts]
    out = check(reference, inputs, 2)
    assert_matches(out.loss, sum(losses) / (1024 - len(lengths)))
    seen = (inputs["position_ids"][0] + 1).clamp(max=FAMILIES[family].get("sliding_window", 1024))
    work = [seen[out.logits.placements[0].indices(1024, 2, rank)].sum() for rank in range(2)]
    assert max(work) < 1.05 * sum(work) / 2


def test_packing_that_the_model_ignores_gets_a_warning():
    inputs = packed([[20, 11]])
    for changes in ({"use_cache": True}, {"attention_mask": torch.ones(1, 31)}):
        with pytest.warns(UserWarning, match="restart at token 20.*use_cache=False"):
            check(build("llama"), {**inputs, **changes})
    padded = batch(31, "left")
    padded["position_ids"] = (padded["attention_mask"].cumsum(1) - 1).clamp(min=0)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "position_ids")
        check(build("llama"), inputs)
        check(build("llama"), padded)


def test_an_unknown_mask_function_is_searched(monkeypatch):
    modeling = transformers.models.llama.modeling_llama
    dilated = functools.partial(
        modeling.create_causal_mask, and_mask_function=lambda b, h, q, k: (q - k) % 3 == 0
    )
    monkeypatch.setattr(modeling, "create_causal_mask", dilated)
    monkeypatch.setattr(LazyMask, "built", lambda _: pytest.fail("the mask was built"))
    check(build("llama"), batch(150, "right"))


@pytest.mark.slow
def test_smollm2_on_a_packed_batch_equals_its_documents_one_by_one():
    name, lengths = "HuggingFaceTB/SmolLM2-135M", [290, 31, 145, 9, 37]
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    text = transformers.AutoTokenizer.from_pretrained(name)(
        topics["execmodel"], return_tensors="pt"
    )
    inputs, ids = packed([lengths]), text["input_ids"][:, : sum(lengths)]
    inputs |= {"input_ids": ids, "labels": ids.where(inputs["position_ids"] > 0, -100)}
    models = [copy.deepcopy(reference) for _ in range(2)]
    losses = [
        reference(part, labels=part).loss * (part.size(1) - 1) for part in ids.split(lengths, 1)
    ]
    expected = sum(losses) / (sum(lengths) - len(lengths))
    expected.backward()
    largest = max(float(p.grad.abs().max()) for p in reference.parameters())

    def run(mesh):
        model = parallelize_module(models[mesh.get_local_rank()], mesh, ContextParallel())
        loss = model(**inputs).loss
        loss.backward()
        assert_matches(loss, expected)
        assert_same_gradients(model, reference, 1e-5 * largest)
        torch.optim.SGD(model.parameters(), 0.01).step()
        with torch.no_grad():
            assert model(**inputs).loss < loss

    on_threads(2, run)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_second_chunk_attends_to_the_sharded_cache(family):
    reference, ids = build(family).eval(), batch(31)["input_ids"]

    def run(mesh):
        model = parallelize_module(copy.deepcopy(reference), mesh, ContextParallel())
        cache = model(ids[:, :20]).past_key_values
        assert_matches(model(ids[:, 20:], past_key_values=cache).logits, expected)

    expected = reference(ids).logits[:, 20:]
    on_threads(2, run)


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


def test_the_model_inside_a_module_is_found_again_when_it_moves():
    def found(module):
        return [integration.model for integration in integrations_for(module)]

    first, second = build("llama"), build("gpt2")
    holder = torch.nn.ModuleDict({"a": torch.nn.Identity()})
    assert found(holder) == []
    holder["b"] = first
    assert found(holder) == [first]
    holder["b"] = torch.nn.Sequential(second)
    assert found(holder) == [second]
    del holder["b"]
    assert found(holder) == [] and found(first) == [first]
