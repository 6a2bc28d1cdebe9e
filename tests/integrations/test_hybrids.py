"""Transformers' hybrid models train and generate as in one process, and gather nothing."""

import copy
from functools import partial

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from dtensor_cp import ContextParallel
from dtensor_cp._compat.experimental import TensorMemory
from tests.helpers import fused_kernels
from tests.helpers.harness import ProcessTest, assert_matches, assert_same_gradients, on_threads
from tests.helpers.traffic import received  # noqa: F401

transformers = pytest.importorskip("transformers")

from tests.helpers.families import batch_for, compare, shrunk, tiny  # noqa: E402

NAMES = """
    qwen3_5_text qwen3_next qwen4_text kimi_linear olmo_hybrid nemotron_h granitemoehybrid falcon_h1
    bamba zamba2 mamba2 mamba jamba lfm2 minimax recurrent_gemma
"""
FAMILIES = NAMES.split()
RELATIVES = """
    falcon_mamba zamba lfm2_moe lfm3 qwen3_5_moe_text bailing_hybrid lara_mini inkling_text
    inkling2_text zaya
"""
USUAL = ["qwen3_5_text", "falcon_h1", "mamba", "minimax", "recurrent_gemma"]
# So that each has an attention layer beside a recurrent one, and rows that the fused kernels take.
_BOTH, _HEADS = ["linear_attention", "full_attention"], {"mamba_n_heads": 8, "mamba_d_head": 8}
OPTIONS = {
    "bamba": {"attn_layer_indices": [1], **_HEADS},
    "falcon_h1": {"mamba_d_ssm": 64, **_HEADS},
    "granitemoehybrid": {"layer_types": _BOTH, **_HEADS},
    "kimi_linear": {"linear_num_heads": 4, "linear_head_dim": 8},
    "xlstm": {"num_blocks": 2, "hidden_size": 128, "embedding_dim": 128},
    "mamba2": {"num_heads": 8, "head_dim": 8},
    "nemotron_h": {"layers_block_type": [*_BOTH, "moe"], "mamba_num_heads": 8, "mamba_head_dim": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "inkling2_text": {"unpadded_vocab_size": 64},
    "zamba": {
        "num_hidden_layers": 3,
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
        "attention_head_dim": 16,
        "attention_hidden_size": 64,
    },
    "zaya": {"num_experts_per_tok": 1},
}
TOKEN_BY_TOKEN = ["mamba", "jamba", "recurrent_gemma"]  # so their torch code is slow
LENGTH = 37


def cases(usual):
    return [pytest.param(f, marks=[] if f in usual else pytest.mark.slow) for f in FAMILIES]


def hybrid(family, **options):
    return tiny(family, **OPTIONS.get(family, {}), **options)


def packed(model, with_offsets=False):
    """One row of documents. Only fused kernels take the offsets, and restart their states."""
    ids, lengths = batch_for(model, "CausalLM", LENGTH)["input_ids"][:1], [9, 1, 16, 11]
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    batch = {"input_ids": ids, "labels": ids, "position_ids": positions, "use_cache": False}
    if with_offsets:
        offsets = torch.tensor([0, *lengths]).cumsum(0).int()
        batch |= {"cu_seq_lens_q": offsets, "seq_idx": (positions == 0).cumsum(1).int() - 1}
    return batch


def style(recurrence="auto"):
    return ContextParallel(strict=True, recurrence=recurrence)


@pytest.mark.parametrize("family", cases(USUAL))
@pytest.mark.parametrize("recurrence", ["heads", "state"])
def test_padded_with_a_cache(family, recurrence):
    model = hybrid(family)
    batch = batch_for(model, "CausalLM", LENGTH, "left") | {"use_cache": True}
    assert not compare(model, batch, 3, style(recurrence))


@pytest.mark.parametrize("family", cases(["qwen3_5_text"]))
def test_packed_under_checkpointing_with_fewer_heads_than_ranks(family):
    model = hybrid(family)
    model.gradient_checkpointing_enable()
    assert not compare(model, packed(model), 5, style())


@pytest.mark.parametrize("family", cases(["mamba2"]))
def test_fewer_tokens_than_ranks(family):
    model = hybrid(family)
    assert not compare(model, batch_for(model, "CausalLM", 2, None), 3, style())


@pytest.mark.parametrize("family", cases(["qwen3_5_text", "bamba"]))
@pytest.mark.parametrize("recurrence", ["heads", "state"])
def test_fused_kernels_restart_at_each_document(family, recurrence, monkeypatch):
    model = hybrid(family)
    fused_kernels.install(monkeypatch, model)
    assert not compare(model, packed(model, with_offsets=True), 3, style(recurrence))


@pytest.mark.slow
@pytest.mark.parametrize("family", RELATIVES.split())
def test_families_on_the_same_functions_follow(family):
    model = hybrid(family)
    assert not compare(model, batch_for(model, "CausalLM", 21, "left"), 2, style("state"))
    check_generation(family, length=11)


@pytest.mark.slow
def test_glm5_next_whose_rotary_keys_have_no_width():
    default = transformers.AutoConfig.for_model("glm5_next")
    text, vision = default.text_config, default.vision_config
    sizes = {"qk_rope_head_dim": 0, "linear_head_dim": 8, "linear_num_heads": 4}
    sizes |= {"index_topk": 8, "index_kpool": 2, "index_head_dim": 16, "index_n_heads": 24}
    small = {"depth": 1, "out_hidden_size": 32, "projection_intermediate_size": 32}
    model = tiny(
        *("glm5_next", "ImageTextToText"),
        text_config=type(text)(**shrunk(text) | sizes),
        vision_config=type(vision)(**shrunk(vision) | small),
    )
    assert not compare(model, batch_for(model, "CausalLM", 21, "left"), 2, style("state"))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_text", "falcon_h1", "jamba", "minimax"])
@pytest.mark.parametrize("kind", ["reentrant", "selective", "offloaded", "frozen"])
def test_passing_the_state_beside_ways_to_save_memory(family, kind):
    model, saved = hybrid(family), [torch.ops.aten.mm.default, torch.ops.aten.bmm.default]
    options = {"use_reentrant": kind == "reentrant"}
    if kind == "selective":
        options["context_fn"] = partial(create_selective_checkpoint_contexts, saved)
    model.gradient_checkpointing_enable(options)
    for name, weight in model.named_parameters() if kind == "frozen" else ():
        weight.requires_grad_("in_proj" in name or "qkv_proj" in name)
    lean = {"tile_tokens": 4, "offload_checkpoints": True} if kind == "offloaded" else {}
    plan = ContextParallel(strict=True, recurrence="state", **lean)
    assert not compare(model, batch_for(model, "CausalLM", 21, "left"), 2, plan)


def test_autocast_does_not_round_the_state_that_mamba_caches():
    models = [hybrid("mamba").eval() for _ in range(3)]

    def state_of(model):
        with torch.no_grad(), torch.autocast("cpu"):
            out = model(torch.arange(3, 12)[None], use_cache=True)
        cache = next(value for value in out.values() if isinstance(value, transformers.Cache))
        return cache.layers[0].recurrent_states[0]

    def run(mesh):
        model = parallelize_module(models[mesh.get_local_rank()], mesh, style("state"))
        assert_matches(state_of(model), expected, 2**-6 * float(expected.abs().max()))

    expected = state_of(models[2])
    on_threads(2, run)


def peak_bytes(model, batch):
    """Beyond the parameters and their gradients."""
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)
    with TensorMemory() as meter:
        model(**batch).loss.backward()
    return meter.peak


@pytest.mark.parametrize("family", cases(["qwen3_5_text"]))
def test_a_rank_holds_its_share_of_the_memory(family):
    reference = hybrid(family)
    ids = batch_for(reference, "CausalLM", 256 if family in TOKEN_BY_TOKEN else 1024)["input_ids"][
        :1
    ]
    batch = {"input_ids": ids, "labels": ids, "use_cache": False}
    models = [copy.deepcopy(reference) for _ in range(4)]

    def run(mesh):
        return peak_bytes(parallelize_module(models[mesh.get_local_rank()], mesh, style()), batch)

    share = max(on_threads(4, run)) / peak_bytes(reference, batch)
    assert share <= 1.25 / 4


@pytest.mark.parametrize("family", [*cases(["mamba"]), "rwkv"])
@pytest.mark.parametrize("recurrence", ["heads", "state"])
def test_the_collectives_do_not_grow_in_number_with_the_length(family, recurrence, received):  # noqa: F811
    models = [hybrid(family) for _ in range(2)]

    def run(mesh):
        model = parallelize_module(models[mesh.get_local_rank()], mesh, style(recurrence))
        counts = []
        for length in (16, 16, 40):  # the first step also finds the nodes
            with received() as count:
                model(**batch_for(model, "CausalLM", length, None)).loss.backward()
            counts.append(count.calls)
        assert 0 < counts[1] == counts[2]

    on_threads(2, run)


def check_generation(family, recurrence="auto", length=LENGTH, rows=2, **options):
    reference = hybrid(family).eval()
    with torch.no_grad():  # so that the next token depends on the whole prompt
        for weight in reference.parameters():
            weight.mul_(4 if weight.ndim == 2 and weight.std() < 0.05 else 1)
    batch = batch_for(reference, "CausalLM", length, "left")
    options |= {name: batch[name][-rows:] for name in ("input_ids", "attention_mask")}
    options |= {"max_new_tokens": 5, "min_new_tokens": 5}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    models = [copy.deepcopy(reference) for _ in range(3)]
    expected = reference.generate(**options)

    def run(mesh):
        model = parallelize_module(models[mesh.get_local_rank()], mesh, style(recurrence))
        out = model.generate(**options)
        assert torch.equal(out.sequences, expected.sequences)
        assert_matches(torch.stack(out.logits), torch.stack(expected.logits))
        for layer in getattr(out.get("past_key_values"), "layers", ()):
            keys = getattr(layer, "keys", None)
            assert keys is None or not keys.numel() or isinstance(keys, DTensor)

    on_threads(3, run)


@pytest.mark.parametrize("family", cases(USUAL))
def test_generate(family):
    check_generation(family, "state")


@pytest.mark.parametrize("family", cases(["falcon_h1"]))
def test_generate_from_a_short_prompt_with_beams(family):
    check_generation(family, "heads", length=3, num_beams=1 if family in NO_BEAMS else 2)


@pytest.mark.parametrize("family", cases(["qwen3_5_text"]))
def test_generate_with_the_prompt_in_chunks(family):
    if family in ("mamba", *NO_BEAMS):
        pytest.skip("Transformers cannot do it in one process")
    check_generation(family, prefill_chunk_size=16)


@pytest.mark.parametrize("family", cases(["falcon_h1"]))
def test_generate_with_guesses_that_are_taken_back(family):
    if family in NO_BEAMS:
        pytest.skip("Transformers cannot take its states back")
    check_generation(family, rows=1, prompt_lookup_num_tokens=3)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_text", "falcon_h1", "minimax"])
@pytest.mark.parametrize("recurrence", ["heads", "state"])
def test_a_second_turn_goes_on_from_the_cache(family, recurrence):
    models = [hybrid(family).eval() for _ in range(3)]
    ids = batch_for(models[0], "CausalLM", 30, None)["input_ids"]
    options = {"max_new_tokens": 2, "min_new_tokens": 2}
    options |= {"return_dict_in_generate": True, "output_logits": True}

    def chat(model):
        first = model.generate(ids[:, :11], **options)
        prompt = torch.cat([first.sequences, ids[:, 11:]], 1)
        second = model.generate(prompt, past_key_values=first["past_key_values"], **options)
        return torch.stack(second.logits)

    def run(mesh):
        model = parallelize_module(models[mesh.get_local_rank()], mesh, style(recurrence))
        assert_matches(chat(model), expected)

    expected = chat(models[2])
    on_threads(2, run)


@pytest.mark.parametrize("family", ["rwkv", pytest.param("xlstm", marks=pytest.mark.slow)])
def test_a_recurrence_that_is_not_linear_is_split_by_heads(family):
    model = hybrid(family)
    assert not compare(model, batch_for(model, "CausalLM", LENGTH, None), 3, style("state"))
    check_generation(family)


def test_a_model_without_attention_splits_only_the_prompt():
    models = [hybrid("mamba2").eval() for _ in range(2)]

    def run(mesh):
        model, kinds = parallelize_module(models[mesh.get_local_rank()], mesh, style()), []
        model.backbone.layers[0].register_forward_pre_hook(lambda _, args: kinds.append(args[0]))
        model.generate(torch.arange(3, 12)[None], max_new_tokens=3, min_new_tokens=3)
        assert [isinstance(x, DTensor) for x in kinds] == [True, False, False]

    on_threads(2, run)


NO_BEAMS = ["minimax", "recurrent_gemma"]  # Transformers does not reorder their states


class TestOnProcesses(ProcessTest):
    world_size = 2

    def check(self, families):
        for family in families:
            reference, mesh = hybrid(family), self.mesh
            reference.gradient_checkpointing_enable()
            batch = batch_for(reference, "CausalLM", LENGTH)
            models = {recurrence: copy.deepcopy(reference) for recurrence in ("heads", "state")}
            reference(**batch).loss.backward()
            largest = max(p.grad.abs().max() for p in reference.parameters() if p.grad is not None)
            for recurrence, model in models.items():
                parallelize_module(model, mesh, style(recurrence))
                for layer in [*model.base_model.layers, model]:
                    fully_shard(layer, mesh=mesh)
                model(**batch).loss.backward()
                assert_same_gradients(model, reference, 1e-5 * float(largest))

    def test_fsdp_with_checkpointing(self):
        self.check(["qwen3_5_text"])

    @pytest.mark.slow
    def test_compiled_layers(self):
        for family in ("qwen3_5_text", "falcon_h1"):
            reference = hybrid(family)
            model, batch = copy.deepcopy(reference), batch_for(reference, "CausalLM", LENGTH, None)
            reference(**batch).loss.backward()
            parallelize_module(model, self.mesh, style())
            for layer in model.base_model.layers:
                layer.compile(backend="aot_eager")
            model(**batch).loss.backward()
            largest = max(p.grad.abs().max() for p in reference.parameters())
            assert_same_gradients(model, reference, 1e-5 * float(largest))

    @pytest.mark.slow
    def test_fsdp_for_every_family(self):
        self.check(FAMILIES[1:])
