"""``dtensor-cp plan``'s estimate of memory."""

import gc
import json
import shlex
from dataclasses import replace
from itertools import accumulate

import pytest
import torch
import transformers
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.profiler import ProfilerActivity, profile

from dtensor_cp import ContextParallel
from dtensor_cp._cli import step_flags
from dtensor_cp._cli.fit import report
from dtensor_cp._cli.fit.estimate import peak_memory
from dtensor_cp._cli.fit.models import blank_model
from dtensor_cp._cli.fit.search import longest_within
from dtensor_cp._cli.main import build_parser, main
from dtensor_cp.testing import on_processes

GIB, slow = 2**30, pytest.mark.slow
SMALL = {"hidden_size": 64, "intermediate_size": 224, "vocab_size": 4096, "head_dim": 16}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 6}
SMALL |= {"model_type": "llama", "dtype": "float32", "tie_word_embeddings": False}


def setup_of(line, **options):
    args = build_parser().parse_args(["plan", *shlex.split(line)])
    return replace(step_flags.setup_of(args)[0], **options)


def config_file(folder, **fields):
    (folder / "config.json").write_text(json.dumps(SMALL | fields))
    return folder


@pytest.fixture
def planned(capsys):
    def planned(line):
        assert main(["plan", *shlex.split(line)]) == 0
        out, err = capsys.readouterr()
        assert not err
        return json.loads(out) if "--json" in line else out

    return planned


def test_llama_3_8b_fits_a_million_tokens_on_eight_gpus_with_no_option():
    memory = peak_memory(
        setup_of("--model llama-3-8b --seq-len 1048576 --checkpointing", fsdp=True)
    )
    assert memory.total < 0.95 * 80 * GIB and not memory.host
    assert memory.parts["weights"] == 2 * 8_030_261_248 / 8 == memory.parts["optimizer"] / 2
    assert memory.parts["activations"] > 32 * GIB  # the checkpoints alone


def test_llama_3_8b_fits_four_million_tokens_with_both_options():
    options = {"fsdp": True, "mixed_precision": True, "offload_checkpoints": True}
    line = "--model llama-3-8b --seq-len 4194304 --checkpointing"
    memory = peak_memory(setup_of(line, tile_tokens=65536, **options))
    assert memory.total < 0.95 * 80 * GIB
    assert memory.host == 33 * 4 * GIB  # the input of each layer, and of the last norm


@slow
def test_ten_times_the_tokens_on_ten_times_the_ranks(tmp_path):
    """Under a window, few keys are in flight."""
    line = f"--config {config_file(tmp_path, dtype='bfloat16')} --mask window:64"
    few, many = (peak_memory(setup_of(f"{line} --ranks {n} --seq-len {8192 * n}")) for n in (2, 20))
    assert many.total < 1.05 * few.total


def test_a_longer_table_of_positions_does_not_hide_the_head(tmp_path):
    sizes = {"vocab_size": 32000, "max_position_embeddings": 2**16, "num_key_value_heads": 4}
    folder = config_file(tmp_path, model_type="gpt2", num_hidden_layers=1, **sizes)
    memory = peak_memory(setup_of(f"--config {folder} --ranks 2 --seq-len 8192 --dtype bf16"))
    assert memory.total < 0.5 * 4096 * 32000 * 4


def real_peak(*args, **options):
    """The least of three, since the profiler misses what one of gloo's threads happens to free."""
    return min(recorded_peak(*args, **options) for _ in range(3))


def recorded_peak(
    mesh, length, fields=SMALL, checkpointing=False, fsdp=False, mixed_precision=False, **options
):
    """By the allocator's own events, over the model's life up to the end of its second step."""
    gc.collect()  # an earlier model's memory would be counted as freed
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        config = transformers.AutoConfig.for_model(**fields)
        model = transformers.AutoModelForCausalLM.from_config(config)
        if checkpointing:
            model.gradient_checkpointing_enable()
        parallelize_module(model, mesh, ContextParallel(**options))
        policy = MixedPrecisionPolicy(*(torch.bfloat16, torch.float32) * mixed_precision)
        for unit in (
            *model.model.layers,
            model.get_input_embeddings(),
            model.lm_head,
            model,
        ) * fsdp:
            fully_shard(unit, mesh=mesh, mp_policy=policy)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for tokens in (8, length):
            ids = torch.arange(tokens)[None]
            model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    events = [one for one in recording.profiler.kineto_results.events() if one.name() == "[memory]"]
    return max(accumulate(one.nbytes() for one in sorted(events, key=lambda one: one.start_ns())))


CHECKPOINTED = {"checkpointing": True, "fsdp": True}


@pytest.mark.parametrize(
    "cases",
    [
        [CHECKPOINTED],
        pytest.param(
            [
                {},
                {"checkpointing": True},
                {"fsdp": True, "strategy": "ulysses"},
                CHECKPOINTED | {"tile_tokens": 512},
                CHECKPOINTED | {"mixed_precision": True},
            ],
            marks=slow,
        ),
    ],
)
def test_the_estimate_is_within_a_tenth_of_a_real_run(tmp_path, cases):
    length, line = 4096, f"--config {config_file(tmp_path)} --device cpu --ranks 2"
    by_rank = on_processes(2, lambda mesh: [real_peak(mesh, length, **case) for case in cases])
    for case, peaks in zip(cases, zip(*by_rank, strict=True), strict=True):
        dtype = " --dtype bf16" * case.get("mixed_precision", False)
        estimate = peak_memory(setup_of(f"{line} --seq-len {length}{dtype}", **case)).total
        print(case, f"estimate / real: {estimate / max(peaks):.3f}")
        assert estimate == pytest.approx(max(peaks), rel=0.1), case


WINDOWS = {"model_type": "gemma2", "sliding_window": 512, "tie_word_embeddings": True}
EXPERTS = {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
DELTA = {"model_type": "qwen3_5_text", "full_attention_interval": 2, "linear_key_head_dim": 16}
DELTA |= {"linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
MAMBA = {"model_type": "nemotron_h", "hybrid_override_pattern": "M-M*ME", "mamba_num_heads": 8}
MAMBA |= {"mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 16, "chunk_size": 64}
MAMBA |= {"moe_intermediate_size": 64, "moe_shared_expert_intermediate_size": 64}
LATENT = {"model_type": "deepseek_v3", "kv_lora_rank": 16, "q_lora_rank": 32, "v_head_dim": 16}
LATENT |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "num_key_value_heads": 4, "head_dim": 8}
LATENT |= {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
LATENT |= {"n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}


@slow
def test_hybrids_latent_attention_and_experts_are_within_a_tenth_of_a_real_run(tmp_path):
    cases = [(one, options) for one in (DELTA, MAMBA, LATENT) for options in ({}, CHECKPOINTED)]
    by_rank = on_processes(
        2, lambda mesh: [real_peak(mesh, 2048, SMALL | one, **options) for one, options in cases]
    )
    ratios = []
    for (fields, options), peaks in zip(cases, zip(*by_rank, strict=True), strict=True):
        line = f"--config {config_file(tmp_path, **fields)} --device cpu --ranks 2 --seq-len 2048"
        ratios.append(peak_memory(setup_of(line, **options)).total / max(peaks))
        print(fields["model_type"], options, f"estimate / real: {ratios[-1]:.3f}")
    assert ratios == pytest.approx([1] * len(cases), rel=0.1)


@slow
@pytest.mark.parametrize(
    ("fields", "kernels"),
    [
        (DELTA, ["causal-conv1d", "flash-linear-attention"]),
        (MAMBA | {"num_hidden_layers": None}, ["causal-conv1d", "mamba-ssm"]),
        ({"model_type": "mamba", "state_size": 16}, ["causal-conv1d", "mamba-ssm"]),
        (LATENT, []),
    ],
)
def test_a_model_unlike_llama_gets_its_memory_and_no_time(planned, tmp_path, fields, kernels):
    fields = {key: value for key, value in (SMALL | fields).items() if value is not None}
    transformers.AutoConfig.for_model(**fields).save_pretrained(tmp_path)
    line = f"--config {tmp_path} --ranks 2 --dtype bf16 --checkpointing --seq-len"
    short, long = (planned(f"{line} {length} --json") for length in (2**19, 2**20))
    assert long["prediction"] is None and long["fit"]["assumed_kernels"] == kernels
    # Above two if the recurrence is split in the other way. Mamba 2's torch code is quadratic.
    assert 1.7 < long["fit"]["memory_bytes"] / short["fit"]["memory_bytes"] < 3
    text = planned(f"{line} 1024 --mask documents:1000,24 --gpu-memory 1")
    assert "time is not predicted" in text and ("fused kernels" in text) == bool(kernels)
    assert text.endswith("1,024 tokens fit in 95% of 1 GiB as given.\n")


@slow
def test_the_stand_ins_for_scans_are_taken_out_again(tmp_path):
    line = f"--config {config_file(tmp_path, **DELTA)} --ranks 1 --seq-len 512 --dtype bf16"
    fused, plain = (peak_memory(setup_of(f"{line} --device {kind}")) for kind in ("cuda", "cpu"))
    assert fused.kernels and not plain.kernels
    from transformers.models.qwen3_5 import modeling_qwen3_5 as file

    assert file.torch_chunk_gated_delta_rule.__module__ == file.__name__


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--layers 2", "--layers cannot overrule this config"),
        pytest.param("--device cpu", "loops over the sequence", marks=slow),
    ],
)
def test_what_has_no_estimate_is_refused(tmp_path, capsys, flags, message):
    folder = config_file(tmp_path, model_type="mamba", state_size=16)
    assert main(["plan", "--config", str(folder), "--seq-len", "1048576", *flags.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fields", "length", "options"),
    [
        ({}, 2**14, CHECKPOINTED | {"offload_checkpoints": True}),
        pytest.param({}, 2**14, {}, marks=slow),
        pytest.param({}, 16, {}, marks=slow),  # gradients make the peak
        pytest.param({}, 64, {"fsdp": True, "mixed_precision": True}, marks=slow),
        pytest.param({}, 2**14, CHECKPOINTED | {"tile_tokens": 2048}, marks=slow),
        pytest.param(WINDOWS, 2**14, CHECKPOINTED, marks=slow),
        pytest.param(EXPERTS, 2**14, CHECKPOINTED, marks=slow),
        pytest.param(DELTA, 2**14, CHECKPOINTED, marks=slow),
        pytest.param(LATENT, 2**14, {}, marks=slow),
    ],
)
def test_layers_that_are_skipped_count_as_if_they_ran(tmp_path, fields, length, options):
    folder = config_file(tmp_path, num_hidden_layers=11, dtype="bfloat16", **fields)
    setup = setup_of(f"--config {folder} --ranks 2 --seq-len {length}", **options)
    short, whole = (peak_memory(setup, skips_layers=skips) for skips in (True, False))
    assert short.total == pytest.approx(whole.total, rel=0.02) and short.host == whole.host


def test_flags_overrule_a_config_and_give_the_same_without_one(tmp_path):
    shape = "--layers 3 --hidden 128 --heads 4 --kv-heads 1 --head-dim 32 --intermediate 512"
    line = f"{shape} --vocab 2048 --dtype bf16 --ranks 2 --mask documents:9000,7384"
    ours, theirs = (
        peak_memory(setup_of(line + more)) for more in ("", f" --config {config_file(tmp_path)}")
    )
    assert (ours.model, theirs.model) == ("LlamaLike", "LlamaForCausalLM")
    assert ours.parts["optimizer"] == theirs.parts["optimizer"]
    assert ours.total == pytest.approx(theirs.total, rel=0.02)


def test_a_tied_weight_counts_once(tmp_path):
    setup = setup_of(f"--config {config_file(tmp_path, tie_word_embeddings=True)} --seq-len 8")
    assert peak_memory(setup).parts["optimizer"] == 2 * 4 * setup.model.parameters


@pytest.mark.parametrize(
    ("name", "parameters"),
    {
        "llama-3.2-1b": 1_235_814_400,
        "llama-3.2-3b": 3_212_749_824,
        "llama-3-8b": 8_030_261_248,
        "llama-3-70b": 70_553_706_496,
        "mistral-7b": 7_248_023_552,
        "qwen2.5-7b": 7_615_616_512,
        "qwen3-8b": 8_190_735_360,
        "qwen3-32b": 32_762_123_264,
    }.items(),
)
def test_built_in_models_have_their_published_sizes(name, parameters):
    setup = setup_of(f"--model {name}")
    built = sum(parameter.numel() for parameter in blank_model(setup).module.parameters())
    assert setup.model.parameters == built == parameters


@pytest.mark.parametrize(
    "peak",
    [
        lambda n: 1000 + 7 * n,
        lambda n: max(50_000, 9 * n),
        lambda n: 1000 + n * n // 50,
        lambda n: 9,
    ],
)
@pytest.mark.parametrize("start", [1, 3000, 10**6])
def test_the_search_finds_the_longest_length(peak, start):
    budget, most, runs = 100_000, 2**20, []
    known = [(0, 5), (start, peak(start))]
    found = longest_within(budget, lambda n: runs.append(n) or peak(n), known, most)
    assert peak(found) <= budget and len(runs) < 25
    assert found == most or peak(int(found * 1.04)) > budget
    assert longest_within(0, peak, known, most) == 0


@slow
def test_the_options_needed_and_the_longest_sequence(planned):
    shape = "--layers 8 --heads 2 --head-dim 64 --vocab 4096 --ranks 2"
    fit = planned(f"{shape} --seq-len 65536 --gpu-memory 0.3 --json")["fit"]
    assert not fit["fits"] and fit["needs"][:3] == ["--fsdp", "--checkpointing", "--tile-tokens"]
    lengths = [one["longest"] for one in fit["options"]]
    assert lengths == sorted(lengths) and len(lengths) == 5
    for one in fit["options"][::4]:
        line = f"{shape} {' '.join(one['flags'])} --json --seq-len"
        fitting, longer = (
            planned(f"{line} {int(one['longest'] * scale)}")["fit"]["memory_bytes"]
            for scale in (1, 1.05)
        )
        assert fitting <= 0.95 * 0.3 * GIB < longer


def test_the_verdict_for_documents_whose_length_is_fixed(planned):
    shape = "--layers 2 --heads 2 --head-dim 8 --vocab 64 --ranks 2 --mask documents:600,424"
    text = planned(f"{shape} --fsdp --checkpointing --tile-tokens 256 --gpu-memory 1")
    assert "An estimate, from a step of LlamaLike" in text and "+ --offload-checkpoints" in text
    assert text.endswith("1,024 tokens fit in 95% of 1 GiB as given.\n")


def test_a_config_needs_no_transformers(planned, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "find_spec", lambda name: None)
    document = planned(f"--config {config_file(tmp_path)} --seq-len 64 --ranks 2 --json")
    assert document["fit"]["model"] == "LlamaLike"
    assert document["prediction"]["strategies"]["auto"]["memory"] == document["fit"]["memory"]


def test_a_model_that_cannot_be_built_still_gets_its_time(tmp_path, capsys):
    folder = config_file(tmp_path, model_type="unheard_of", auto_map={"AutoConfig": "own.Config"})
    assert main(["plan", "--config", str(folder), "--seq-len", "64", "--json"]) == 0
    out, err = capsys.readouterr()
    step = json.loads(out)["prediction"]["strategies"]["auto"]
    assert "no estimate of memory" in err and step["step_seconds"] and step["memory_bytes"] is None
