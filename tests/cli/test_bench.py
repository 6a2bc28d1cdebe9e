"""``dtensor-cp bench``: what it checks and counts. Nothing here depends on a time."""

import json
import shlex

import pytest
import torch

from dtensor_cp import Profile
from dtensor_cp._attention import buffers
from dtensor_cp._cli.bench import attention, command, ideal
from dtensor_cp._cli.bench.case import AttentionCase, Probe, WrongResult
from dtensor_cp._cli.bench.emulation import Emulation
from dtensor_cp._cli.bench.report import BenchReport
from dtensor_cp._cli.bench.settings import CaseText, Settings
from dtensor_cp._cli.bench.timing import peak_memory, ratio_interval
from dtensor_cp._cli.main import build_parser, main
from tests.helpers.models import dense_attention

CPU = Profile.typical("cpu")


def case_of(mask, length=200, heads=6, kv_heads=3):
    return AttentionCase(
        CaseText(mask, length, 2, heads, kv_heads, 8, "float32"), torch.device("cpu")
    )


@pytest.fixture
def report(capsys):
    def run(line):
        assert main(["bench", *shlex.split(line), "--repeats", "2", "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def rows_of(table):
    return {row["name"]: row for row in table["rows"]}


def test_attention_on_two_ranks(report, tmp_path):
    plot = tmp_path / "times.svg"
    made = report(f"--mask causal window:9 --seq-len 64 --strategy ring ulysses --plot {plot}")
    causal, window = map(rows_of, made["tables"])
    assert (made["format_version"], made["ranks"], made["emulated"]) == (1, 2, False)
    token = 4 * 64 * 4  # bytes of one of q, k, v and the output
    # Rank 0 fetches 32 keys twice, and gets the gradients of 16 back.
    assert causal["dtensor_cp, ring"]["bytes_received"] == (2 * 32 + 16) * 2 * token
    assert causal["dtensor_cp, ulysses"]["bytes_received"] == 8 * 32 * token // 2
    assert causal["all-gather + masked SDPA"]["bytes_received"] == 4 * 32 * token
    ours = causal["dtensor_cp, ring"]
    assert ours["flops"] * sum(ours["seconds"]) / 2 == pytest.approx(14 * 4 * 64 * 64 * 65 / 2)
    assert ours["slowdown"] == 1 and ours["imbalance"] == 1 and ours["peak_bytes"] > 32 * token
    assert ideal.OURS_ALONE in window and "of ideal" in plot.read_text()


@pytest.mark.slow
def test_a_video_model_beside_diffusers_own_context_parallelism(report):
    pytest.importorskip("diffusers")
    even, odd = report("step --model video --seq-len 256 45 --peers")["tables"]
    ours, peer, single = even["rows"]
    assert peer["name"] == "diffusers, ulysses"
    assert ours["activation_bytes"] < min(
        peer["activation_bytes"], 0.65 * single["activation_bytes"]
    )
    assert len(odd["rows"]) == 2 and "must be divisible" in odd["notes"][-1]


def test_a_step_and_decoding(report):
    ours, single = report("step --seq-len 64")["tables"][0]["rows"]
    assert 0.45 < ours["activation_bytes"] / single["activation_bytes"] < 0.6
    short, long = map(rows_of, report("decode --seq-len 64 640 --heads 8/2")["tables"])
    tree, ring = "dtensor_cp, tree_decode", "K/V round a ring"
    assert short[tree]["bytes_received"] == long[tree]["bytes_received"] == 8 * (129 + 4) * 4
    assert long[ring]["bytes_received"] == 320 * 2 * 2 * 128 * 4


@pytest.mark.parametrize("strategy", ["auto", "ring", "all_gather", "ulysses", "hybrid:2"])
@pytest.mark.parametrize("mask", ["causal", "documents:150,3,47", "window:30"])
def test_emulated_ranks_get_the_true_messages(mask, strategy):
    case = case_of(mask)
    emulation = Emulation(case, case.plan(8, strategy, CPU))
    assert emulation.sample(99) == list(range(8)) and emulation.exposed_seconds >= 0
    for rank in emulation.sample(3):
        emulation.checked_step(rank)  # raises unless it matches fp64


def test_a_large_emulation_samples_ranks_and_says_so(monkeypatch):
    monkeypatch.setattr(attention, "_LONGEST_STEP_S", 1e-4)
    settings = Settings("attention", [], ["auto"], ["auto"], 1, False, 16, None, None, None)
    table = attention.emulate(case_of("causal", 512), settings, CPU)
    assert table.title.endswith("emulated") and len(table.rows) == 2
    assert "3 of the ranks ran" in table.notes[0] and "from its rate at" in table.notes[1]


@pytest.mark.parametrize(
    ("repeats", "places"),  # from tables of the sign test
    [(1, None), (5, None), (6, (1, 6)), (8, (1, 8)), (9, (2, 8)), (20, (6, 15)), (100, (40, 61))],
)
def test_the_interval_of_a_ratio(repeats, places):
    drift = [2**i for i in range(repeats)]
    times = [(repeats - i) * factor for i, factor in enumerate(drift)]
    assert ratio_interval(times, drift) == places


@pytest.mark.parametrize("repeats", [5, 6])
def test_a_share_comes_with_its_interval_if_the_repeats_allow(repeats):
    settings = Settings("attention", [], ["auto"], ["auto"], repeats, False, 2, None, None, None)
    table = attention.emulate(case_of("causal", 32), settings, CPU)
    made, row = BenchReport("attention", 2, True, "cpu", 1, "", [table]), table.rows[0]
    interval = json.loads(made.as_json())["tables"][0]["rows"][0]["share_interval"]
    if repeats == 5:
        assert interval is None and "interval" not in made.as_text()
    else:
        low, high = interval
        assert low <= row.share_of_ideal <= high and f"{low:.0%} to {high:.0%}" in made.as_text()


def test_a_wrong_result_is_not_timed(monkeypatch):
    case = case_of("causal")
    monkeypatch.setattr(buffers, "zeros_to_accumulate", torch.ones_like)
    with pytest.raises(WrongResult):
        Emulation(case, case.plan(4, "ring", CPU)).checked_step(1)


def test_the_probe_is_the_definition_and_notices_a_nan():
    case, everything = case_of("prefix:20"), torch.arange(200)
    probe = Probe(case, everything)
    *inputs, grad_out = (t.detach().requires_grad_() for t in probe.tensors)
    visible = (everything <= everything[:, None]) | (everything < 20)
    out, _ = dense_attention(*inputs, visible)
    results = [out, *torch.autograd.grad(out, inputs, grad_out)]
    assert probe.error(results, everything) < 0.1
    results[3][0, 0, 0, 0] = torch.nan
    assert probe.error(results, everything) > 1


@pytest.mark.parametrize(
    ("mask", "lengths"),
    [("causal", [200]), ("documents:1,199", [1, 199]), ("window:9", None), ("full", None)],
)
def test_each_candidate_for_the_ideal_is_right(mask, lengths):
    case = case_of(mask)
    assert case.documents == lengths
    for _, pieces in ideal.candidates(case):
        ideal.checked_step(pieces(), case, Probe(case, torch.arange(200)))


def test_packed_repeats_its_documents():
    assert case_of("packed", 8192 + 3000).documents[6:] == [400, 1047, 2900, 100]


def test_peak_memory_counts_what_is_alive_at_once():
    given = torch.ones(1000)

    def work():
        for _ in range(5):
            (given[:500] + 1).sum(), given.mul_(1)

    assert 2000 <= peak_memory(work, given.device) <= 2004


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--heads 9/2", "2 KV heads do not divide 9"),
        ("step --mask causal", "`bench step` takes no --mask"),
        ("--emulate 8 --peers", "Leave out --peers"),
        ("--plot times.txt", "End the name with"),
        ("--mask windoe:3", "'windoe' is not a mask"),
        ("--emulate 4 --strategy hybrid:3", "does not divide the mesh of 4"),
    ],
)
def test_bad_input(capsys, line, message):
    assert main(["bench", *line.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("example", command.EXAMPLES)
def test_the_examples_parse(example):
    assert command._cases(build_parser().parse_args(shlex.split(example)[1:]))


@pytest.mark.slow
def test_the_peers_that_are_installed_give_the_right_output(report):
    (table,) = report("--mask causal --seq-len 2048 --heads 4/2 --peers")["tables"]
    assert any(name.startswith("torch context_parallel") for name in rows_of(table))
    assert not [note for note in table["notes"] if note.startswith("Left out")]
