"""Fits to made-up times, whose right answer is known, and the commands that calibrate."""

import json
import os
from dataclasses import replace
from itertools import accumulate

import pytest

from dtensor_cp import Profile
from dtensor_cp._cli.main import main
from dtensor_cp.replay import Result, Row, Workload, calibrate, replay
from dtensor_cp.replay._calibration import kernel
from dtensor_cp.replay._calibration.fitting import fit_links
from dtensor_cp.replay._timeline import Run, Timeline

CPU, GPU = Profile.typical("cpu"), Profile.typical("cuda")
SIZES = [2**10, 2**18, 2**22]


def as_if_run(timed_rows, hosts, **sizes):
    """Each row runs three times, and one of those is far slower."""
    rows, seconds = zip(*timed_rows, strict=True)
    plan = replay(Workload(rows * 3), dry_run=True, world_size=len(hosts), **sizes)._plan
    marks = list(
        accumulate(step for s in (*seconds, *[9] * len(rows), *seconds) for step in (0, s))
    )
    timelines = [Timeline(plan.schedules[0], marks)] * len(hosts)
    return Result(plan, Run(timelines, list(hosts), "cpu", "gloo", "2"))


@pytest.mark.parametrize("base", [CPU, GPU], ids=["cpu", "gpu"])
@pytest.mark.parametrize("turns", [1, 2])
def test_one_node(base, turns):
    def timed(n, back):
        row = Row("all_to_all", "cp", splits=[[0, n], [n * back, 0]])
        return row, 1e-4 + n * (turns if back else 1) / 5e7

    slow_sum = Row("all_reduce", "cp", 2**22), 5.0
    rows = [*(timed(n, back) for n in SIZES for back in (0, 1)), slow_sum]
    profile = fit_links(as_if_run(rows, "aa"), base)
    assert (profile.latency, profile.bandwidth) == pytest.approx((1e-4, 5e7))
    assert profile.full_duplex == (turns == 1) and profile.measured_nodes == 1
    assert profile.cross_bandwidth == profile.bandwidth  # an assumed link is never the faster


def test_two_nodes_from_a_training_jobs_collectives():
    rows = [(Row("all_gather", "tp", n), 2e-5 + n * 3 / 4 / 1e11) for n in SIZES]
    rows += [(Row("all_reduce", "dp", n), 7e-5 + n / 4e9) for n in SIZES]
    rows += [(Row("broadcast", "dp", 2**20), 1.0), (Row("computation", seconds=1), 1.0)]
    profile = fit_links(as_if_run(rows, "aaaabbbb", tp=4), GPU)
    fitted = profile.latency, profile.bandwidth, profile.cross_latency, profile.cross_bandwidth
    assert fitted == pytest.approx((2e-5, 1e11, 7e-5, 4e9))
    assert (profile.ranks_per_node, profile.measured_nodes, profile.full_duplex) == (4, 2, True)


def test_a_rate_limit_with_a_burst():
    rows = [
        (Row("all_to_all", "dp", 2 * n), 2e-4 + max(n - 2**17, 0) / 5e7)
        for n in (2**10, 2**16, 2**18, 2**20, 2**21)
    ]
    profile = fit_links(as_if_run(rows, "aa"), GPU)
    assert (profile.latency, profile.bandwidth, profile.burst) == pytest.approx((2e-4, 5e7, 2**17))


def test_one_size_between_single_ranks():
    profile = fit_links(as_if_run([(Row("all_to_all", "dp", 2**21), 0.1)], "ab"), GPU)
    assert profile.cross_latency + 2**20 / profile.cross_bandwidth == pytest.approx(0.1)
    assert (profile.bandwidth, profile.ranks_per_node) == (GPU.bandwidth, 1)


def test_the_kernels_cases_set_its_costs_apart():
    costs = {"attention_flops": 3e10, "memory_bandwidth": 2e9, "score_time": 2e-9}
    costs |= {"call_time": 3e-4, "setup_time": 1e-3, "message_time": 5e-4}
    truth = replace(GPU, **costs, latency=1e-30, bandwidth=1e30)
    times = [(case, case.predicted(truth, 4)) for case in kernel.cases(2048)]
    fitted = kernel.fit_kernel(times, 4, GPU)
    unseen = kernel.KernelCase(times[0][0].mask, 900, 9, 3, 80)
    free = replace(fitted, latency=1e-30, bandwidth=1e30)
    assert unseen.predicted(free, 4) == pytest.approx(unseen.predicted(truth, 4), rel=0.02)
    assert {name: getattr(fitted, name) for name in costs} == pytest.approx(costs, rel=0.15)


def test_it_needs_ranks():
    with pytest.raises(RuntimeError, match="needs a process group"):
        calibrate()
    with pytest.raises(TypeError, match="what replay returned"):
        calibrate("profile.json")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Workload([Row("all_reduce", "dp", n) for n in SIZES] * 3).save("job.csv")
    return tmp_path


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("calibrate p.json --nproc 1", "at least 2"),
        ("calibrate no/p.json", "cannot write 'no/p.json'"),
        ("replay job.csv --save-profile p.json --scale 0.01", "Raise --scale"),
        ("replay job.csv --save-profile p.json --tp 2", "this replay has none"),
        ("replay job.csv --save-profile p.json --check", "distorts times"),
        ("replay job.csv --save-profile p.json --dry-run", "measures nothing"),
        ("replay job.csv --save-profile job.csv", "would overwrite"),
    ],
)
def test_what_cannot_be_fitted_is_refused_before_ranks_start(folder, capsys, flags, message):
    assert main(flags.split()) == 2
    assert message in capsys.readouterr().err and os.listdir() == ["job.csv"]


def test_a_profile_is_written_through_a_link(folder):
    os.symlink("real.json", "link.json")
    CPU.save("link.json")
    assert os.path.islink("link.json") and Profile.load("real.json") == CPU


@pytest.mark.slow
@pytest.mark.parametrize("command", ["calibrate", "replay job.csv --save-profile"])
def test_from_ranks_to_a_prediction(folder, capsys, command):
    assert main([*command.split(), "p.json"]) == 0
    assert capsys.readouterr().out
    assert main(["plan", "--profile", "p.json", "--ranks", "16", "--json"]) == 0
    predicted = json.loads(capsys.readouterr().out)["prediction"]
    assert predicted["profile"]["measured_ranks"] == 2
    assert predicted["strategies"]["auto"]["step_seconds"] > 0
