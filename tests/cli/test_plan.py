"""``dtensor-cp plan``."""

import json
import shlex
import sys

import pytest
import torch
from expecttest import assert_expected_inline

from dtensor_cp import Profile, masks
from dtensor_cp._cli.main import main
from dtensor_cp._cli.mask_syntax import ParsedMask
from dtensor_cp._cli.plan import EXAMPLES
from tests.helpers import mask_cases as cases


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*args, status=0):
        assert main(["plan", *map(str, args)]) == status
        out, err = capsys.readouterr()
        assert not (out if status else err)
        return err if status else out

    return run


@pytest.mark.parametrize(
    ("text", "mask"),
    [
        ("causal", masks.causal()),
        (" window : 1_024 ", masks.sliding_window(1024)),
        ("documents:3, 0,5", masks.documents([3, 0, 5])),
        ("bidirectional:3,5/8", masks.documents([[3, 5], [8]], causal=False)),
        ("block_causal:4, window=2", masks.block_causal(4, window=2)),
        ("neighborhood:8,3", masks.neighborhood([8], 3)),
        ("neighborhood:2x4x4,1x3x3,prefix=5", masks.neighborhood((2, 4, 4), (1, 3, 3), prefix=5)),
        ("sliding_tile:8x8,6,2,tile_order=1", masks.sliding_tile((8, 8), 6, 2, tile_order=True)),
        ("causal|prefix:2&window:3", masks.causal() | masks.prefix_lm(2) & masks.sliding_window(3)),
        (
            "(causal | (prefix:2)) & window:3",
            (masks.causal() | masks.prefix_lm(2)) & masks.sliding_window(3),
        ),
    ],
)
def test_syntax(text, mask):
    assert ParsedMask(text).mask == mask


def test_a_grid_gives_the_length(run):
    mask = "neighborhood:4x6x6,3,prefix=5,suffix=1"
    assert run("--mask", mask, "--ranks", 2).startswith(f"{mask}: 150 tokens on 2 ranks")


def test_table(run):
    text = run("--mask", "documents:600,100,324", "--ranks", 2)
    assert_expected_inline(
        text,
        """\
documents:600,100,324: 1,024 tokens on 2 ranks
One forward pass of one layer, with 4,096 bytes of K/V for each token

contiguous      work (pairs)    / mean    tokens    received     sent
------------  --------------  --------  --------  ----------  -------
rank 0               131,328     1.104       512     0.0 MiB  2.0 MiB
rank 1               106,672     0.896       512     2.0 MiB  0.0 MiB

zigzag      work (pairs)    / mean    tokens    received     sent
--------  --------------  --------  --------  ----------  -------
rank 0            83,200     0.699       512     0.3 MiB  1.0 MiB
rank 1           154,800     1.301       512     1.0 MiB  0.3 MiB

balanced      work (pairs)    / mean    tokens    received     sent
----------  --------------  --------  --------  ----------  -------
rank 0             119,316     1.003       488     0.0 MiB  1.9 MiB
rank 1             118,684     0.997       536     1.9 MiB  0.0 MiB

placement      most work    most tokens      share of        all
                  / mean         / mean    remote K/V    traffic
-----------  -----------  -------------  ------------  ---------
contiguous         1.104          1.000         0.500    2.0 MiB
zigzag             1.301          1.000         0.316    1.3 MiB
balanced           1.003          1.047         0.500    1.9 MiB

The planner chooses balanced.

On an H100, rank 0 runs stage 0 on the flash backend.
  Not native: it needs an x86 CPU, a C++ compiler, and fp32, bf16 or fp16.
  Not cudnn: it builds a graph for each shape, and these may not recur.
""",
    )


def test_json_against_the_dense_masks(run):
    layers = ["documents:70,30/100 & prefix:9", "full"]
    flags = ["--mask", layers[0], "--mask", layers[1], "--ranks", 3, "--kv-bytes", 10, "--json"]
    document = json.loads(run(*flags))
    placements, backends = document.pop("placements"), document.pop("backends")
    assert {(one["backend"], *one["declined"]) for one in backends} == {
        ("flash", "native", "cudnn")
    }
    head = {"format_version": 1, "masks": layers, "seq_len": 100, "ranks": 3, "kv_bytes": 10}
    assert document == head | {"chosen": "balanced"}
    assert list(placements) == ["contiguous", "zigzag", "balanced"]
    dense = (cases.documents([[70, 30], [100]]) & cases.prefix(100, 9)).dense
    for figures in placements.values():
        owned = [torch.cat([torch.arange(*run) for run in runs]) for runs in figures["runs"]]
        work = [int(dense[:, rows].sum()) + 2 * 100 * len(rows) for rows in owned]
        assert figures["work"] == work and figures["tokens"] == list(map(len, owned))
        assert figures["work_imbalance"] == pytest.approx(max(work) * 3 / sum(work))
        reads = [dense[:, rows].any(dim=(0, 1)).index_fill(0, rows, False) for rows in owned]
        keys = [int(read.sum()) + 100 - len(rows) for read, rows in zip(reads, owned, strict=True)]
        assert figures["bytes_received"] == [10 * n for n in keys]
        assert sum(figures["bytes_sent"]) == 10 * sum(keys)


def test_defaults(run):
    document = json.loads(run("--json"))
    assert (document["seq_len"], document["ranks"], document["chosen"]) == (131072, 8, "zigzag")
    assert document["placements"]["zigzag"]["remote_share"] == pytest.approx(0.75)


def test_a_prediction_goes_by_the_profile(run):
    free = {"call_time": 1e-30, "latency": 1e-30, "cross_latency": 1e-30}
    free |= dict.fromkeys(("memory_bandwidth", "bandwidth", "cross_bandwidth"), 1e30)
    speeds = {"attention_flops": 1e12, "gemm_flops": 2e12, "measured_ranks": 2, "measured_nodes": 1}
    Profile(**free, **speeds, ranks_per_node=2).save("p.json")
    flags = "--profile", "p.json", "--mask", "full", "--ranks", 32, "--strategy", "hybrid:4"
    document = json.loads(run(*flags, "--json"))
    predicted = document["prediction"]["strategies"]["hybrid:4"]
    tokens, weights = 2**17 / 32, 8_030_261_248
    multiplied = weights - 4096 * (128256 + 65)  # less the embedding and the norms
    attention = 32 * 3.5 * 4 * 4096 * tokens * 2**17 / 1e12
    assert predicted["step_seconds"] == pytest.approx(attention + 6 * tokens * multiplied / 2e12)
    assert predicted["memory"]["weights"] == 2 * weights and document["kv_bytes"] == 4096
    again = json.loads(run(*flags, "--checkpointing", "--json"))["prediction"]["strategies"]
    assert 1.25 < again["hybrid:4"]["step_seconds"] / predicted["step_seconds"] < 4 / 3
    assert again["hybrid:4"]["memory_bytes"] < predicted["memory_bytes"]
    text = run(*flags)
    assert "A prediction, not a measurement" in text and "between nodes is assumed" in text


def test_what_auto_chooses_and_why(run):
    text = run("--placement", "contiguous", "--heads", 16, "--head-dim", 64, "--batch", 2)
    assert '"auto" chooses ulysses' in text and "predicted to be the fastest" in text
    assert "with 4,096 bytes of K/V" in text and "16/8 heads of 64" in text


@pytest.mark.parametrize("ranks", [1, 12])
def test_one_token(run, ranks):
    assert "The planner chooses zigzag." in run("--seq-len", 1, "--ranks", ranks)
    assert "Predicted step" in run("--seq-len", 1, "--ranks", ranks, "--strategy", "auto")


@pytest.mark.parametrize(
    "example",
    [pytest.param(one, marks=[pytest.mark.slow] * ("--checkpointing" in one)) for one in EXAMPLES],
)
def test_examples(run, example):
    if "--plot" in example:
        pytest.importorskip("matplotlib")
    assert run(*shlex.split(example)[2:])


@pytest.mark.parametrize(("name", "start"), [("a.PNG", b"\x89PNG"), ("a.svg", b"<?xml")])
def test_plot(run, tmp_path, name, start):
    pytest.importorskip("matplotlib")
    json.loads(run("--mask", "documents:5,4/9", "--ranks", 11, "--plot", name, "--json"))
    assert (tmp_path / name).read_bytes().startswith(start)


def test_plot_into_a_missing_folder(run):
    pytest.importorskip("matplotlib")
    assert "cannot write 'no/a.png'" in run("--seq-len", 8, "--plot", "no/a.png", status=2)


def test_only_the_plot_needs_matplotlib(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install matplotlib" in run("--plot", "a.png", status=2)
    assert run("--seq-len", 8)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--mask", "windw:3"], "'windw' is not a mask. Choose from causal, full, window:SIZE"),
        (["--mask", ""], "a mask is missing"),
        (["--mask", "causal && full"], "a mask is missing"),
        (["--mask", "(causal"], "a ( is not closed"),
        (["--mask", "causal)"], "unexpected ')'"),
        (["--mask", "(" * 5000], "more than 200 parts"),
        (["--mask", "causal:3"], "write causal as causal"),
        (["--mask", "window"], "write window as window:SIZE"),
        (["--mask", "window:1,2"], "write window as window:SIZE"),
        (["--mask", "window:0"], "must be at least 1, but is 0"),
        (["--mask", f"prefix:{10**30}"], "Use smaller numbers"),
        (["--mask", "neighborhood:4x4"], "write neighborhood as neighborhood:TxHxW,WINDOW, and"),
        (["--mask", "neighborhood:4x4,3,window=2"], "and then any of prefix=N, suffix=N"),
        (["--mask", "neighborhood:4x4,3x3x3"], "a size for each dimension of the grid (4, 4)"),
        (["--mask", "neighborhood:4x4,3", "--seq-len", 8], "for 16 tokens, but the sequence has 8"),
        (["--mask", "block_causal:4x4"], "write block_causal as block_causal:SIZE"),
        (["--mask", f"block_causal:{10**30}"], "Use smaller numbers"),
        (["--mask", "documents:3,x"], "write documents as documents:N,N,..."),
        (["--mask", "documents:3,-1"], "must be at least 0, but is -1"),
        (["--mask", "documents:3/4"], "sum to 3 in batch row 0, but to 4 in row 1"),
        (["--mask", "documents:3,4", "--seq-len", 8], "sum to 7, but the sequence has 8 tokens"),
        (["--profile", "no.json"], "cannot read 'no.json'"),
        (["--profile", "a", "--device", "cpu"], "not allowed with"),
        (["--ranks", 0], "needs a whole number from 1 up"),
        (["--ranks", 100000], "at most 2,048 ranks"),
        (["--ranks", 10**12, "--strategy", "hybrid:7"], "at most 2,048 ranks"),
        (["--seq-len", 10**12], "at most 134,217,728 tokens"),
        (["--mask", "documents:1000000000"], "at most 134,217,728"),
        (["--model", "llama"], "choose from"),
        (["--model", "qwen3-8b", "--config", "."], "not allowed with"),
        (["--gpu-memory", "80GB"], "needs a number of GiB, such as 80"),
        (["--gpu-memory", "nan"], "needs a number of GiB"),
        (["--offload-checkpoints"], "does nothing without --checkpointing"),
        (["--plot", "a.txt"], "End the name with one of .png, .svg, .pdf"),
    ],
)
def test_bad_input_takes_one_line(run, flags, message):
    error = run(*flags, status=2)
    assert message in error and error.count("\n") == 1
