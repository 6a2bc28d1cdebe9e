"""``dtensor-cp trace``, against recordings of real steps."""

import json
import shlex
import shutil
import tempfile
from collections import Counter
from contextlib import redirect_stdout
from dataclasses import replace
from importlib.util import find_spec
from io import StringIO
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import parallelize_module

from dtensor_cp import ContextParallel, Profile
from dtensor_cp._cli.main import main
from dtensor_cp._cli.trace import EXAMPLES
from dtensor_cp._core import nodes
from dtensor_cp._core.nodes import ranks_per_node
from dtensor_cp._decode import schedule
from dtensor_cp._gradients import buckets
from dtensor_cp._tensor.context import ranks_of
from dtensor_cp.replay import Workload, record, replay
from dtensor_cp.replay._row import COLLECTIVES
from tests.helpers.harness import ProcessTest, randint

ROOT = Path(__file__).parents[2]
SMALL = {
    "num_hidden_layers": 2,
    "hidden_size": 48,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "intermediate_size": 40,
    "vocab_size": 50,
    "eos_token_id": None,
}


def collectives(workload):
    rows = (row for row in workload.stages[0] if row.operation in COLLECTIVES)
    return [(row.operation, row.group_size, row.size, row.splits) for row in rows]


def in_flight(workload):
    """For each collective, how many later ones start before it is waited for."""
    rows = workload.stages[0]
    return [
        sum(later.operation in COLLECTIVES for later in rows[i + 1 : i + 1 + (row.wait_after or 0)])
        for i, row in enumerate(rows)
        if row.operation in COLLECTIVES
    ]


def traced(config, *flags, profile=None):
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(StringIO()) as out:
        config.save_pretrained(folder)
        (profile or Profile.typical("cpu")).save(f"{folder}/profile.json")
        given = "--config", folder, "--profile", f"{folder}/profile.json", "--json"
        ranks = "--ranks", dist.get_world_size()
        assert main(["trace", f"{folder}/step.csv", *map(str, (*given, *ranks, *flags))]) == 0
        return Workload.load(f"{folder}/step.csv"), json.loads(out.getvalue())


@pytest.mark.skipif(not find_spec("transformers"), reason="needs transformers")
class TestAgainstRecordings(ProcessTest):
    world_size = 4

    def model(self, family="llama", style=None, dtype=torch.float32, **changes):
        from transformers import AutoConfig, AutoModelForCausalLM

        torch.manual_seed(0)
        config = AutoConfig.for_model(family, **SMALL | changes)
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
        return parallelize_module(model, self.mesh, ContextParallel(**style or {}))

    def compare(self, model, length, *flags, batch=1, profile=None, **inputs):
        ids = randint(50, batch, length)
        ranks_per_node(ranks_of(self.mesh), ids.device)  # as a first step would
        with record(self.mesh) as recording:
            model(input_ids=ids, labels=ids, use_cache=False, **inputs).loss.backward()
        shape = "--seq-len", length, "--batch", batch
        workload, summary = traced(model.config, *shape, *flags, profile=profile)
        assert collectives(workload) == collectives(recording.workload), flags
        assert in_flight(workload) == in_flight(recording.workload), flags
        assert summary["parameters"] == model.num_parameters()
        return workload, summary

    def test_every_strategy(self):
        positions = torch.cat([torch.arange(n) for n in (70, 9, 122)])[None]
        for name in ("auto", "sparse", "ring", "all_gather", "ulysses", "hybrid", "hybrid:2"):
            model, flags = self.model(style={"strategy": name}), ("--strategy", name)
            self.compare(model, 61, *flags, batch=2)
            self.compare(model, 201, *flags, "--mask", "documents:70,9,122", position_ids=positions)

    def test_auto_follows_the_profile(self):
        slow_kernel = replace(Profile.typical("cpu"), attention_flops=1e5)
        style = {"profile": slow_kernel, "placement": Shard(1)}
        model = self.model(style=style, num_attention_heads=4)
        _, summary = self.compare(model, 800, "--placement", "contiguous", profile=slow_kernel)
        assert summary["chosen"] == "ulysses"

    def test_fewer_tokens_and_heads_than_ranks(self):
        for name in ("ring", "ulysses"):
            model = self.model(style={"strategy": name}, num_attention_heads=2)
            self.compare(model, 3, "--strategy", name)

    def test_families_and_their_buckets(self):
        sliding = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
        families = [
            ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
            ("llama", {"dtype": torch.bfloat16}),
            ("mistral", {"sliding_window": 9}),
            ("mixtral", {"num_local_experts": 3}),
            ("qwen2", sliding),
            ("qwen3", {}),
        ]
        for (family, changes), size in zip(families, (3000, 7000, 14000) * 2, strict=True):
            with mock.patch.object(buckets, "_BUCKET_BYTES", size):
                self.compare(self.model(family, **changes), 64)

    def test_checkpointing_and_the_replay_of_a_trace(self):
        model = self.model(style={"strategy": "hybrid"})
        older = model.gradient_checkpointing_enable
        getattr(model, "activation_checkpointing_enable", older)()
        with mock.patch.object(buckets, "_BUCKET_BYTES", 9000):
            workload, _ = self.compare(model, 64, "--checkpointing", "--strategy", "hybrid")
        for compute in ("auto", "gemm"):
            ran = replay(workload, check=True, compute=compute).operations
            assert ran == Counter(row.operation for row in workload.stages[0])

    def test_decoding(self):
        model, ids = self.model().eval(), randint(50, 3, 40)
        model.generate(ids, max_new_tokens=2)
        for node, small in ((4, 2**19), (4, 0), (2, 2**19), (2, 0)):
            schedule.collectives.cache_clear()
            with (
                mock.patch.object(nodes, "_known", {self.mesh.get_group(): node}),
                mock.patch.object(schedule, "_SMALL_BYTES", small),
            ):
                recorded = []
                for tokens in (1, 3):
                    with record(self.mesh) as recording:
                        model.generate(ids, max_new_tokens=tokens)
                    recorded.append(collectives(recording.workload))
                flags = "--decode", "--batch", 3, "--iterations", 2, "--ranks-per-node", node
                assert recorded[0] + collectives(traced(model.config, *flags)[0]) == recorded[1]


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "samples", "samples")

    def run(flags, status=0):
        assert main(["trace", *shlex.split(flags)]) == status
        return capsys.readouterr()

    return run


@pytest.mark.parametrize("example", EXAMPLES)
def test_examples(run, example):
    out, err = run(example.removeprefix("dtensor-cp trace"))
    assert not err and "forward.attention" in out
    assert replay(Workload.load(example.split()[2]), scale=1e-3, dry_run=True).operations


def test_a_ring_of_many_ranks_by_hand(run):
    summary = json.loads(run("a.csv --ranks 48 --seq-len 9600 --strategy ring --json").out)
    assert summary["parameters"] == 8_030_261_248  # the default shape is Llama 3 8B's
    rows = Workload.load("a.csv").stages[0]
    fetches = [row for row in rows if row.stage == "forward.attention.fetch"]
    assert len(fetches) == 32 * 47 and not any("check_tokens" in row.stage for row in rows)
    # In zigzag order, a later rank reads one chunk of 100 tokens, and an earlier rank both.
    for owner, line in enumerate(fetches[4].splits):
        reader = (owner + 5) % 48
        assert line[reader] == sum(line) == 4096 * (100 if reader > owner else 200)
    gradients = sum(row.size for row in rows if row.stage == "backward.gradients")
    assert gradients == 4 * summary["parameters"]


@pytest.mark.parametrize("flags", ["", "--decode"])
def test_one_rank_only_computes(run, flags):
    run(f"a.csv --ranks 1 --layers 1 {flags}")
    assert not collectives(Workload.load("a.csv"))


def test_an_older_config_of_another_family(run):
    inner = SMALL | {"model_type": "gemma2", "sliding_window": 16, "hidden_size": 48.0}
    text = json.dumps({"torch_dtype": "float16", "text_config": inner})
    Path("config.json").write_text(text, encoding="utf-16")
    out, err = run("a.csv --config . --layers 4 --mask documents:30,34 --json")
    summary = json.loads(out)
    assert "'gemma2' model is taken to have layers like Llama's" in err
    assert summary["masks"] == ["(documents:30,34) & window:16", "documents:30,34"]
    assert (summary["dtype"], summary["model"]["layers"], summary["seq_len"]) == ("float16", 4, 64)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("--strategy hybrid:3", "does not divide the mesh of 8"),
        ("--strategy rng", "Unknown strategy 'rng'"),
        ("--heads 9 --kv-heads 2", "the KV heads must divide the heads"),
        ("--ranks 5000", "can cover 4,096 ranks"),
        ("--ranks 4000", "at most 2,048 ranks"),
        ("--seq-len 200000000", "at most 134,217,728 tokens"),
        ("--layers 99999999", "the limit for --layers is 4,096"),
        ("--layers 1 --mask causal --mask full", "2 masks for 1 layers"),
        ("--mask documents:3,4 --seq-len 8", "sum to 7, but the sequence has 8"),
        ("--mask documents:3,4 --seq-len 8 --decode", "sum to 7, but the sequence has 8"),
        ("--mask documents:3/3 --batch 3", "batch"),
        ("--iterations 1000000", "Lower --iterations"),
        ("--device cpu --ranks 1 --seq-len 1000000", "over 3,600 seconds"),
        ("--decode --strategy ring", "plays no part"),
        ("--config no.json", "cannot read 'no.json'"),
        ("--config a.csv", "would overwrite"),
        ("--profile samples/config.json", "not a usable profile"),
        ("--config samples/pipeline.csv", "pipeline.csv is not a usable config.json"),
        ({"vocab_size": None}, "it lacks vocab_size"),
        ({"hidden_size": "48"}, "hidden_size must be a whole number"),
        ({"num_hidden_layers": 10**9}, "the limit is 4,096 layers"),
        ({"layer_types": ["full_attention", "mamba"]}, "neither full nor sliding"),
        ({"kv_lora_rank": 512}, "latent attention"),
    ],
)
def test_bad_input_takes_one_line(run, given, message):
    if isinstance(given, dict):
        Path("config.json").write_text(json.dumps(SMALL | given))
        given = "--config config.json"
    out, err = run(f"a.csv {given}", status=2)
    assert message in err and err.count("\n") == 1 and not out and not Path("a.csv").exists()
