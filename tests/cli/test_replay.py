"""``dtensor-cp replay``."""

import csv
import gzip
import json
import os
import shlex
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from expecttest import assert_expected_inline

from dtensor_cp._cli.main import main
from dtensor_cp._cli.replay import EXAMPLES

ROOT = Path(__file__).parents[2]
AICB = ROOT.parent / "shared" / "aicb"
AICB_RUNS = {
    "gen_megatron_tp2_dp2.csv": "--tp 2 --nproc 4",
    "gen_megatron_tp2_dp2_sp_compute.csv": "--tp 2 --nproc 4",
    "gen_megatron_tp2_pp2_stage*.csv": "--tp 2 --nproc 4",
    "gen_moe_tp2_ep2_dp2.csv": "--tp 2 --ep 2 --nproc 4",
    "gen_zero2_dp4.csv": "--nproc 4",
    "gen_zero3_dp4.csv": "--nproc 4",
    "A100_*.csv": "--tp 2 --ep 2 --nproc 4 --scale 0.001",
    "G13B-*.csv": "--tp 2 --nproc 4 --scale 0.001",
    "L7B-D1-*.csv": "--nproc 4 --scale 0.001",
    "L7B-M1-*.csv": "--tp 2 --nproc 4 --scale 0.001",
    "L65B-*.csv.gz": "--nproc 8 --scale 0.001",
    "all_to_all_workload.csv": "--nproc 4 --scale 0.001",
}


@pytest.fixture
def run(capsys, monkeypatch):
    monkeypatch.chdir(ROOT)

    def run(*args, status=0):
        assert main(["replay", *map(str, args)]) == status
        return capsys.readouterr()

    return run


def python(*args, **variables):
    environment = {**os.environ, **variables}
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=environment)


def test_a_dry_run(run):
    out, err = run("samples/context_parallel.csv", "--dry-run")
    assert not err
    assert_expected_inline(
        out,
        """\
samples/context_parallel.csv: 4 ranks (tp 1, cp 4, ep 1, dp 1, pp 1), dry run

operation             group               size    count    total size
--------------------  ---------------  -------  -------  ------------
all_reduce            cp (4)               4 B        1           4 B
all_reduce (overlap)  cp (4)             1 MiB        1         1 MiB
all_gather            cp stride:2 (2)   64 KiB        1        64 KiB
all_to_all            cp block:2 (2)   128 KiB        1       128 KiB
all_to_all            cp (4)           512 KiB        1       512 KiB
all_to_all (overlap)  cp (4)           512 KiB        2         1 MiB
computation                                           2

The table covers 1 iteration, without initialisation.
Rank 0 would run 11 rows in all. A rank's buffers take up to 2 MiB.
""",
    )


@pytest.mark.parametrize("example", EXAMPLES)
def test_the_examples_are_valid(run, example):
    args = shlex.split(example.split(" replay ")[1].replace("--trace trace.json", ""))
    assert json.loads(run(*args, "--dry-run", "--json").out)["operations"]["epoch_end"] >= 2


def test_aicbs_flags_and_the_one_warning(run):
    flags = "--tensor_model_parallel_size 4 --pipeline_model_parallel 2 --context-parallel-size 3"
    flags += " --expert_model_parallel_size 5 --aiob_enable --nproc 240 --dry-run --json"
    out, err = run("samples/pipeline.csv", *flags.split())
    report = json.loads(out)
    assert [report[name] for name in ("tp", "cp", "ep", "dp", "pp")] == [4, 3, 5, 10, 2]
    assert report["operations"] == dict(all_reduce=4, epoch_end=2, isend=2, irecv=2)
    assert err.count("\n") == 1 and "warning: " in err and "tp is 4 here and 2 there" in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("missing.csv", "cannot read 'missing.csv'"),
        ("--nproc 3", "multiple of 2 ranks, not 3"),
        ("--tp 64", "need 128 ranks"),
        ("--scale 0", "scale needs a number above 0"),
        ("--scale 1e9", "samples/pipeline.csv, line 13, column msg_size: "),
        ("--csv samples/pipeline.csv", "would overwrite"),
        ("--csv nowhere/log.csv", "cannot write"),
        ("--report samples", "cannot write"),
        ("--plot plot.bmp", "End the name with"),
        ("--plot plot.png", "pip install matplotlib"),
        ("--dry-run --trace trace.json", "measures nothing"),
    ],
)
def test_a_mistake_ends_before_any_rank_starts(run, monkeypatch, flags, message):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delattr("dtensor_cp._cli.replay.launch")
    out, err = run("samples/pipeline.csv", *flags.split(), status=2)
    assert not out and message in err and err.count("\n") == 1


def test_a_run_needs_no_numpy_and_its_launcher_no_torch(tmp_path):
    (tmp_path / "numpy.py").write_text("raise ModuleNotFoundError(\"No module named 'numpy'\")")
    code = "import sys; from dtensor_cp._cli.main import main; sys.exit(main() or 'torch' in sys.modules)"
    outputs = [f"--{name}={tmp_path / name}" for name in ("csv", "trace", "report")]
    done = python(
        *("-c", code, "replay", "samples/data_parallel.csv", "--check", *outputs),
        PYTHONPATH=os.pathsep.join(map(str, (tmp_path, ROOT))),
    )
    assert done.returncode == 0, done.stderr
    assert "row" not in done.stderr and "numpy" not in done.stderr.lower()
    assert "The slowest rank is rank " in done.stdout and "Check passed" in done.stdout
    report = json.loads((tmp_path / "report").read_text())
    assert len(report["iteration_seconds"]) == 2 and report["operations"]["computation"] == 4
    assert len((tmp_path / "csv").read_text().splitlines()) == 24
    assert len(json.loads((tmp_path / "trace").read_text())["traceEvents"]) == 2 * (23 + 2)


def test_under_torchrun(tmp_path):
    pytest.importorskip("matplotlib")
    done = python(
        *("-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"),
        *("--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "dtensor_cp", "replay"),
        *("samples/pipeline.csv", "--check", "--json", "--plot", tmp_path / "plot.svg"),
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["checked"] and done.stderr.count("dtensor-cp: warning") == 1
    assert "isend, pp (2)" in (tmp_path / "plot.svg").read_text()


@pytest.mark.skipif(not AICB.is_dir(), reason="needs AICB's files in ../shared/aicb")
@pytest.mark.parametrize("mode", ["--dry-run", pytest.param("--check", marks=pytest.mark.slow)])
@pytest.mark.parametrize("pattern", AICB_RUNS)
def test_aicbs_files(run, pattern, mode):
    files = sorted(AICB.glob(pattern))
    out, err = run(*files, *AICB_RUNS[pattern].split(), mode, "--json")
    with (gzip.open if files[0].suffix == ".gz" else open)(files[0], "rt") as file:
        first_stage = file.read().split("comm_type")[1].splitlines()
    names = [cells[0] for cells in csv.reader(first_stage) if cells[0].startswith("CommType.")]
    assert json.loads(out)["operations"] == Counter(name.split(".")[1] for name in names)
    assert err.count("warning") == (not pattern.startswith(("gen_", "all_to_all")))
