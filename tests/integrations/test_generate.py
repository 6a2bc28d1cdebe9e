"""``generate`` on parallelized Transformers models, against the same model in one process."""

import copy
from pydoc_data.topics import topics

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import parallelize_module

from dtensor_cp import ContextParallel, ShardedKVCache
from dtensor_cp._decode.schedule import decoding_collectives
from dtensor_cp._style.boundary import Boundary
from tests.helpers.decode_cases import collectives_run
from tests.helpers.harness import ProcessTest, assert_matches, on_threads, randint, randn, shuffled
from tests.integrations.test_transformers import SIZES, build

transformers = pytest.importorskip("transformers")

STATIC_GATHERS = "ignore:(index_)?copy_:dtensor_cp.GatherWarning"
FULL = {"return_dict_in_generate": True, "output_logits": True}


def model_of(family, attention=None, **options):
    """With large weights, so that the next token depends on the whole prompt."""
    attention = attention or ("eager" if family in ("gemma2", "gpt_oss") else "sdpa")
    return build(family, attention=attention, **{"initializer_range": 0.2, **options}).eval()


def other_model(family, task="CausalLM", **options):
    config = transformers.AutoConfig.for_model(family, **{**SIZES, **options})
    torch.manual_seed(0)
    return getattr(transformers, f"AutoModelFor{task}").from_config(config).eval()


def prompts(length=23, padded=False):
    ids, mask = randint(47, 2, length) + 3, torch.ones(2, length, dtype=torch.long)
    if padded:
        mask[1, : 2 * length // 3] = 0
    return {"input_ids": ids * mask, "attention_mask": mask}


def parallel(reference, mesh, **style):
    return parallelize_module(copy.deepcopy(reference), mesh, ContextParallel(**style))


def cache_of(output):
    return next(value for value in output.values() if isinstance(value, transformers.Cache))


def check(reference, inputs, world_size=3, prepare=parallel, **options):
    options = {"max_new_tokens": 12, **FULL, **inputs, **options}
    expected = reference.generate(**options)

    def run(mesh):
        out = prepare(reference, mesh).generate(**options)
        assert type(out.sequences) is torch.Tensor
        assert torch.equal(out.sequences, expected.sequences)
        assert_matches(torch.stack(out.logits), torch.stack(expected.logits))
        return out

    return on_threads(world_size, run)


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("padded", [False, True])
def test_greedy(family, padded):
    caches = map(cache_of, check(model_of(family), prompts(padded=padded), min_new_tokens=12))
    held = [cache.layers[-1].keys.to_local().size(2) for cache in caches]
    assert sum(held) == (9 if family == "mistral" else 34) and min(held) > 0


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3, "num_return_sequences": 2},
        {"prefill_chunk_size": 5},
        {"prefill_chunk_size": 40},
        {"use_cache": False, "max_new_tokens": 3},
        {"cache_implementation": "static", "max_new_tokens": 3},
    ],
    ids=str,
)
@pytest.mark.filterwarnings(STATIC_GATHERS)
def test_ways_to_generate(family, options):
    check(model_of(family), prompts(83, padded=True), 2, **options)


@pytest.mark.parametrize("world_size", [1, 4])
def test_a_prompt_of_one_token(world_size):
    check(model_of("llama"), prompts(1), world_size)


def test_under_autocast_and_inference_mode():
    reference, inputs = model_of("llama"), prompts(padded=True)
    tokens = reference.generate(**inputs, max_new_tokens=3)[:, 23:].T

    @torch.inference_mode()
    def logits(model, dtype):
        def forced(row, so_far):
            return [tokens[len(so_far) - 23, row]]

        with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
            out = model.generate(
                **inputs, max_new_tokens=3, prefix_allowed_tokens_fn=forced, **FULL
            )
        return torch.stack(out.logits)

    exact = logits(reference, torch.float32)
    own_error = float((logits(reference, torch.bfloat16) - exact).abs().max())
    for out in on_threads(2, lambda mesh: logits(parallel(reference, mesh), torch.bfloat16)):
        assert_matches(out, exact, 2 * own_error)


def test_styles_on_the_layers():
    def prepare(reference, mesh):
        model = copy.deepcopy(reference)
        for layer in model.model.layers:
            parallelize_module(layer, mesh, ContextParallel())
        return model

    check(model_of("llama"), prompts(padded=True), 2, prepare, max_new_tokens=3)


def test_embeddings_as_the_prompt():
    check(model_of("llama"), {"inputs_embeds": randn(1, 9, 24, dtype=torch.float32)})


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_speculative_tokens(family):
    inputs = {"input_ids": prompts(9)["input_ids"][:1].repeat(1, 3)}
    check(model_of(family), inputs, prompt_lookup_num_tokens=4)


def test_an_assistant_that_is_parallel_too():
    reference, small = model_of("mistral"), model_of("mistral", num_hidden_layers=1)
    small.generation_config.assistant_confidence_threshold = 0
    ids = prompts()["input_ids"][:1]
    expected = reference.generate(ids, max_new_tokens=8)

    def run(mesh):
        model, assistant = parallel(reference, mesh), parallel(small, mesh)
        assert torch.equal(
            model.generate(ids, max_new_tokens=8, assistant_model=assistant), expected
        )

    on_threads(2, run)


@pytest.mark.parametrize(
    "style",
    [
        {"placement": shuffled(1, 64, 2)},
        {"input_layouts": Shard(1), "use_local_output": True},
    ],
    ids=["table", "local"],
)
def test_a_style_that_is_meant_for_training(style):
    check(model_of("llama"), prompts(), 2, lambda model, mesh: parallel(model, mesh, **style))


def test_a_style_on_the_inner_model():
    def prepare(reference, mesh):
        model = copy.deepcopy(reference)
        parallelize_module(model.model, mesh, ContextParallel())
        return model

    assert cache_of(check(model_of("llama"), prompts(), 2, prepare)[0]).layers[0].nbytes


def test_a_style_on_a_peft_wrapper():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model = peft.get_peft_model(model_of("llama"), config).eval()
    assert cache_of(check(model, prompts(), 2)[0]).layers[0].nbytes


def test_a_boundary_that_is_switched_off_leaves_generate_alone():
    def prepare(reference, mesh):
        model = parallel(reference, mesh)
        Boundary.within(model)[0].enabled = False
        return model

    cache = cache_of(check(model_of("llama"), prompts(), 2, prepare)[0])
    assert type(cache.layers[0].keys) is torch.Tensor


@pytest.mark.filterwarnings("ignore::dtensor_cp.GatherWarning")
def test_a_model_with_other_state_than_keys():
    layers = {"layer_types": ["conv", "full_attention"], "num_key_value_heads": 2}
    reference = other_model("lfm2", **layers, initializer_range=0.2)
    check(reference, prompts(padded=True), 2, num_beams=2)
    with pytest.raises(NotImplementedError, match="caches more than keys and values"):
        on_threads(1, lambda m: parallel(reference, m)(**prompts(), cache=ShardedKVCache(m)))


@pytest.mark.filterwarnings("ignore::dtensor_cp.GatherWarning")
def test_an_encoder_and_decoder():
    sizes = {"d_kv": 4, "d_ff": 16, "num_decoder_layers": 2, "decoder_start_token_id": 0}
    check(other_model("t5", "Seq2SeqLM", **sizes), prompts(), 2, max_new_tokens=4)


def test_a_model_that_works_on_its_cache_stays_exact(monkeypatch):
    modeling = transformers.models.llama.modeling_llama
    stock = modeling.eager_attention_forward

    def sharper(module, q, k, *args, **kwargs):
        return stock(module, q, 2 * k, *args, **kwargs)

    monkeypatch.setattr(modeling, "eager_attention_forward", sharper)
    check(model_of("llama", "eager"), prompts(padded=True), 2)


@pytest.mark.parametrize("kind", ["ours", "returned", "dynamic", "static"])
@pytest.mark.filterwarnings(STATIC_GATHERS)
def test_a_cache_of_the_users_is_continued(kind):
    reference, ids = model_of("gemma3_text"), prompts(60)["input_ids"]
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 4, **FULL}
    expected = reference.generate(ids, **options)

    @torch.no_grad()
    def run(mesh):
        model = parallel(reference, mesh)
        cache = {
            "ours": lambda: ShardedKVCache(mesh),
            "returned": lambda: None,
            "dynamic": lambda: transformers.DynamicCache(config=model.config),
            "static": lambda: transformers.StaticCache(model.config, 64),
        }[kind]()
        returned = cache_of(model(ids[:, :20], past_key_values=cache))
        out = model.generate(ids, past_key_values=returned if cache is None else cache, **options)
        assert_matches(torch.stack(out.logits), torch.stack(expected.logits))
        assert kind != "ours" or cache.length() == 63

    on_threads(2, run)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_loop_of_the_users_with_padded_queries_and_a_copied_cache(attention):
    reference, (ids, mask) = model_of("llama", attention), prompts(padded=True).values()

    @torch.no_grad()
    def logits(model, cache):
        cache = cache_of(model(ids[:, :8], mask[:, :8], past_key_values=cache))
        model(ids[:, 9:], past_key_values=copy.deepcopy(cache))
        return model(ids[:, 8:], mask, past_key_values=cache).logits

    expected = logits(reference, None)
    for out in on_threads(3, lambda mesh: logits(parallel(reference, mesh), ShardedKVCache(mesh))):
        assert type(out) is torch.Tensor
        assert_matches(out, expected)


@pytest.mark.parametrize("length", [20, 200])
def test_a_step_sends_only_states(length):
    reference, ids = model_of("llama"), prompts(length)["input_ids"]

    @torch.no_grad()
    def run(mesh):
        model, cache = parallel(reference, mesh), ShardedKVCache(mesh)
        model(ids, past_key_values=cache)
        with collectives_run() as calls:
            model(ids[:, :1], past_key_values=cache)
        return calls

    (step,) = decoding_collectives(2, 6, 1, 4, torch.float32, 3)
    check, *layers = on_threads(3, run)[0]
    assert check == ("all_to_all_single", 3 * 40)  # that the ranks agree
    assert layers == [("all_to_all_single", step.buffer_bytes)] * 2


def test_ranks_choose_and_stop_together_whatever_their_callbacks_say():
    reference, ids = model_of("llama"), prompts()["input_ids"]
    expected = reference.generate(ids, max_new_tokens=5)

    def run(mesh):
        rank = mesh.get_local_rank()
        out = parallel(reference, mesh).generate(
            ids,
            max_new_tokens=20,
            logits_processor=[lambda _, scores: -scores if rank else scores],
            stopping_criteria=[
                lambda so_far, _: torch.full((2,), rank and so_far.size(1) == 28) > 0
            ],
        )
        assert torch.equal(out, expected)

    on_threads(2, run)


def test_different_prompts_are_refused_on_every_rank():
    reference, ids = model_of("llama"), prompts()["input_ids"]

    def run(mesh):
        with pytest.raises(ValueError, match="generate's input differs between ranks 0 and 1"):
            parallel(reference, mesh).generate(ids[mesh.get_local_rank(), None], max_new_tokens=1)

    on_threads(2, run)


class TestProcesses(ProcessTest):
    world_size = 2

    def test_ranks_with_other_seeds_draw_what_the_first_would(self):
        reference, inputs = model_of("mistral"), prompts(padded=True)
        model, rank = parallel(reference, self.mesh), dist.get_rank()
        for options in ({"top_k": 20}, {"num_beams": 2}):
            options |= {"do_sample": True, "max_new_tokens": 16, **inputs}
            torch.manual_seed(0)
            expected, advanced = reference.generate(**options), torch.get_rng_state()
            for seed in (rank, 0):
                before = torch.manual_seed(seed).get_state()
                assert torch.equal(model.generate(**options), expected)
                assert torch.equal(torch.get_rng_state(), before if seed else advanced)

    def test_under_fsdp(self):
        reference, inputs = model_of("llama"), prompts(padded=True)
        model = parallel(reference, self.mesh)
        for part in (*model.model.layers, model):
            fully_shard(part, mesh=self.mesh)
        expected = reference.generate(**inputs, max_new_tokens=4)
        assert torch.equal(model.generate(**inputs, max_new_tokens=4), expected)


@pytest.mark.slow
@pytest.mark.parametrize("world_size", [2, 3])
def test_smollm2_generates_the_same_64_tokens_with_its_share_of_the_cache(world_size):
    name = "HuggingFaceTB/SmolLM2-135M"
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(topics["types"], return_tensors="pt")["input_ids"][:, :2000]
    options = {"min_new_tokens": 64, "max_new_tokens": 64, "do_sample": False, **FULL}
    expected = reference.generate(ids, **options)
    whole = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache_of(expected).layers)
    assert expected.sequences.size(1) == 2064

    def run(mesh):
        out = parallel(reference, mesh).generate(ids, **options)
        assert torch.equal(out.sequences, expected.sequences)
        return sum(layer.nbytes for layer in cache_of(out).layers) * world_size / whole

    shares = on_threads(world_size, run)
    assert 1 <= max(shares) <= 1.1, shares
