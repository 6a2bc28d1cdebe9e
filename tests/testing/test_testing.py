"""`dtensor_cp.testing`, as a user's tests, scripts and notebooks call it."""

import importlib.util
import os
import signal
import subprocess
import sys
import time
import unittest
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from dtensor_cp import GatherWarning, ZigZagShard, distribute_tensor
from dtensor_cp.testing import RankError, on_processes, on_threads, ranks
from tests.helpers.harness import ProcessTest

both_runners = pytest.mark.parametrize("run", [on_threads, on_processes])
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def zigzag(mesh):
    return distribute_tensor(torch.arange(8), mesh, [ZigZagShard(0)])


def on_rank_1(action):
    """The other ranks wait for it in a collective."""

    def function(mesh):
        if mesh.get_rank() == 1:
            action()
        dist.all_reduce(torch.ones(1))

    return function


def throw(error):
    raise error


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@both_runners
def test_results_come_by_rank(run):
    shards = run(2, lambda mesh: zigzag(mesh).to_local())
    assert [shard.tolist() for shard in shards] == [[0, 1, 6, 7], [2, 3, 4, 5]]


@both_runners
def test_one_ranks_error_ends_the_others_and_keeps_its_class(run):
    class OwnError(Exception):
        pass

    with pytest.raises(OwnError, match="the real cause") as caught:
        run(3, on_rank_1(lambda: throw(OwnError("the real cause"))), timeout=timedelta(hours=1))
    if run is on_processes:
        assert "rank 1 failed (running the function)" in str(caught.value.__cause__)
        assert "in throw\n    raise error" in str(caught.value.__cause__)


@both_runners
def test_bad_arguments(run):
    with pytest.raises(TypeError, match="number of ranks, and then a function"):
        run(zigzag, 2)
    with pytest.raises(ValueError, match="at least 1"):
        run(0, zigzag)
    with pytest.raises(TypeError, match="timedelta"):
        run(2, zigzag, timeout=5)


def test_threads_that_wait_for_ever_time_out():
    with pytest.raises(TimeoutError, match=r"Ranks \[0, 2\] have not finished"):
        on_threads(
            3,
            lambda mesh: mesh.get_rank() == 1 or dist.all_reduce(torch.ones(1)),
            timeout=timedelta(seconds=2),
        )
    assert on_threads(2, lambda mesh: mesh.size()) == [2, 2]


@pytest.mark.parametrize(
    "action, expected, message",
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), RankError, "rank 1 was ended by signal 9"),
        (lambda: os._exit(0), RankError, "rank 1 exited with status 0"),
        (lambda: sys.exit(3), RankError, "SystemExit: 3"),
        (lambda: throw(ValueError(x for x in ())), RankError, "ValueError: <generator"),
        (lambda: pytest.fail("on purpose"), RankError, "on purpose"),
        (lambda: pytest.skip("not here"), unittest.SkipTest, "not here"),
        (lambda: warnings.warn("sort", GatherWarning, stacklevel=1), GatherWarning, "sort"),
    ],
)
def test_other_ends_of_a_process(action, expected, message):
    with pytest.raises(expected, match=message):
        on_processes(2, on_rank_1(action))


@on_linux
def test_a_rank_that_stops_after_its_last_collective_is_named_and_ended(capsys):
    def stops(mesh):
        print(os.getpid())
        if mesh.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGSTOP)

    with pytest.raises(RuntimeError) as caught:
        on_processes(2, stops, timeout=timedelta(seconds=4))
    assert str(caught.value.__cause__).startswith("rank 1 was stopped by a signal")
    pids = capsys.readouterr().out.split()
    assert len(pids) == 2 and not any(map(is_running, pids))


def test_a_class_that_returns_is_left_as_it_was():
    class Local:
        def method(self): ...

    method = Local.method
    assert type(on_processes(1, lambda mesh: Local())[0]) is Local
    assert Local.method is method


def test_a_rank_that_hangs_after_leaving_the_group_is_named():
    def hangs(mesh):
        dist.barrier()
        dist.destroy_process_group()
        time.sleep(600 * int(os.environ["LOCAL_RANK"]))

    with pytest.raises(RankError, match="rank 1 did not finish within the timeout"):
        on_processes(2, hangs, timeout=timedelta(seconds=4))


def test_a_module_that_is_not_on_the_path(tmp_path, monkeypatch):
    (path := tmp_path / "far.py").write_text("class A: n = 7\ndef work(mesh): return A.n")
    spec = importlib.util.spec_from_file_location("far_away.far", path)
    monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    assert on_processes(1, module.work) == [7]


def test_a_dtensor_is_not_a_result():
    with pytest.raises(TypeError, match="full_tensor"):
        on_processes(2, lambda mesh: {"x": zigzag(mesh)})


def test_output_arrives_in_whole_lines(capsys):
    def talks(mesh):
        print("größe", end=" ", flush=True)
        dist.barrier()
        print(mesh.get_rank())
        os.write(2, b"no newline")

    on_processes(2, talks)
    out, err = capsys.readouterr()
    assert sorted(out.splitlines()) == ["größe 0", "größe 1"]
    assert err.count("no newline") == 2


def test_ranks_are_seeded_alike_and_see_edits_to_modules(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    expected = torch.rand((), generator=torch.Generator().manual_seed(0))
    for value in (1, 22):
        (tmp_path / "edited.py").write_text(f"value = {value}")
        results = on_processes(2, lambda mesh: (__import__("edited").value, torch.rand(())))
        assert results == [(value, expected)] * 2


@pytest.mark.slow
def test_new_interpreters_and_a_changed_environment(monkeypatch):
    on_processes(1, lambda mesh: None)
    monkeypatch.setattr("dtensor_cp.testing._launch.local._may_fork", lambda: False)
    monkeypatch.setenv("A_NEW_VARIABLE", "set")
    assert on_processes(2, lambda mesh: os.environ["A_NEW_VARIABLE"]) == ["set"] * 2


@pytest.mark.parametrize("factor", [3])
@ranks(1, 2, processes=True)
def test_the_decorator_passes_parameters_and_fixtures(mesh, factor, tmp_path):
    assert tmp_path.is_dir() and factor == 3
    assert zigzag(mesh).full_tensor().tolist() == list(range(8))


class TestMethods:
    @ranks(3)
    def test_the_decorator_takes_a_method(self, mesh):
        assert isinstance(self, TestMethods) and mesh.size() == 3


class FailsFirst(ProcessTest):
    __test__ = False
    world_size = 2

    def test_a(self):
        on_rank_1(lambda: throw(ValueError("the real cause")))(self.mesh)

    def test_b(self):
        assert self.rank == dist.get_rank()


def test_our_own_process_tests_report_a_failure_and_go_on():
    result = unittest.defaultTestLoader.loadTestsFromTestCase(FailsFirst).run(unittest.TestResult())
    ((test, traceback),) = result.errors
    assert test.id().endswith("test_a") and "ValueError: the real cause" in traceback
    assert result.testsRun == 2 and not result.failures and not result.skipped


SCRIPT = """
import os, signal, time
from dtensor_cp.testing import on_processes

def sleeps(mesh):
    print(os.getpid(), os.getppid())
    time.sleep(600)

signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    on_processes(2, sleeps)
except KeyboardInterrupt:
    print("interrupted", on_processes(2, lambda mesh: mesh.get_rank()), flush=True)
on_processes(2, sleeps)
"""


@on_linux
def test_a_script_goes_on_after_ctrl_c_and_leaves_nothing_when_killed(tmp_path):
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    options = {"stdout": subprocess.PIPE, "text": True, "env": environment}
    with subprocess.Popen([sys.executable, "-c", SCRIPT], **options) as script:
        try:
            first = [script.stdout.readline().split()[0] for _ in range(2)]
            script.send_signal(signal.SIGINT)
            assert script.stdout.readline() == "interrupted [0, 1]\n"
            assert not any(map(is_running, first))
            pids = [pid for _ in range(2) for pid in script.stdout.readline().split()]
            os.kill(int(pids[0]), signal.SIGSTOP)
        finally:
            script.kill()
    deadline = time.monotonic() + 60
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(is_running, pids))
    assert not list(tmp_path.glob("dtensor-cp-*"))


CELLS = [
    """
import torch
from torch.distributed.tensor.parallel import parallelize_module
from dtensor_cp import ContextParallel
from dtensor_cp.testing import on_processes

class Twice(torch.nn.Module):
    def forward(self, x):
        return 2 * x

x = torch.ones(1, 6)
""",
    """
def total(mesh):
    print("hello from", mesh.get_rank())
    return parallelize_module(Twice(), mesh, ContextParallel())(x).sum().item(), Twice()

[(value, type(module) is Twice) for value, module in on_processes(2, total)]
""",
    "def fails(mesh):\n    return 1 / mesh.get_rank()",
    "on_processes(2, fails)",
]


@pytest.mark.slow
def test_a_notebook():
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(c) for c in CELLS])
    nbclient.NotebookClient(notebook, timeout=180, allow_errors=True).execute()
    *printed, result = notebook.cells[1].outputs
    lines = "".join(output.text for output in printed).splitlines()
    assert sorted(lines) == ["hello from 0", "hello from 1"]
    assert result.data["text/plain"] == "[(12.0, True), (12.0, True)]"
    (error,) = notebook.cells[3].outputs
    assert error.ename == "ZeroDivisionError"
    assert "return 1 / mesh.get_rank()" in "".join(error.traceback)
