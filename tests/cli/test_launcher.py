"""The launcher, on real processes. Run as a script, this file is a command that misbehaves."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest

from dtensor_cp._cli import main
from dtensor_cp._cli.launcher import launch, phases

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

ROOT = Path(__file__).parents[2]


def raises(job):
    job.phase = "the second step"
    if job.rank == 1:
        raise ValueError("the real cause")
    job.barrier()


def dies(job):
    if job.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    job.barrier()


def hangs(job):
    job.barrier()
    if job.rank == 1:
        print("ready", flush=True)
        time.sleep(600)
    job.barrier()


def outlasts_the_timeout_then_stops(job):
    job.alone(lambda: time.sleep(job.timeout.total_seconds() + 1))
    job.phase = "the second wait"
    job.alone(lambda: os.kill(os.getpid(), signal.SIGSTOP))


def shows_progress(job):
    with phases(job, 2) as begin:
        begin("the first half")
        begin(f"the second half on rank {job.rank}")


def noting_its_session(job):
    """The ranks and the process that starts them have a session of their own."""
    Path(os.environ["TMPDIR"], f"session-{os.getsid(0)}").touch()
    return work(job)


def processes_of(process, folder):
    sessions = {process.pid, *(int(path.name[8:]) for path in folder.glob("session-*"))}
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, _, _, its_session = stat.read_text().rpartition(")")[2].split()[:4]
            if int(its_session) in sessions and state != "Z":
                found.append(int(stat.parent.name))
    return found


def listening_addresses(pids):
    sockets = set()
    for descriptor in (fd for pid in pids for fd in Path(f"/proc/{pid}/fd").iterdir()):
        with suppress(OSError):
            sockets.add(os.readlink(descriptor))
    tables = [table.read_text() for table in Path("/proc/net").glob("tcp*")]
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    return {r[1].split(":")[0] for r in rows if r[3] == "0A" and f"socket:[{r[9]}]" in sockets}


@contextmanager
def started(work, folder, stderr=subprocess.PIPE):
    """Runs the command, and checks that it leaves no process and no rendezvous file behind."""
    with subprocess.Popen(
        [sys.executable, __file__, work.__name__],
        env={**os.environ, "PYTHONPATH": str(ROOT), "TMPDIR": str(folder)},
        stderr=stderr,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
            deadline = time.monotonic() + 60
            while processes_of(process, folder) and time.monotonic() < deadline:
                time.sleep(0.05)
            assert not processes_of(process, folder)
            assert not list(folder.glob("dtensor-cp-*"))
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def outcome(process):
    stderr = process.communicate(timeout=180)[1]
    return process.returncode, stderr


def wait_until_ready(process):
    assert "ready\n" in iter(process.stderr.readline, "")


def test_a_rank_that_raises_shows_its_traceback_alone(tmp_path):
    with started(raises, tmp_path) as process:
        status, stderr = outcome(process)
    assert status == 1
    assert "rank 1 failed (the second step)" in stderr
    assert stderr.count("Traceback") == 1
    assert stderr.endswith("ValueError: the real cause\n")


def test_a_killed_rank_is_named_rather_than_the_peer_that_lost_it(tmp_path):
    with started(dies, tmp_path) as process:
        status, stderr = outcome(process)
    assert status == 1
    assert "rank 1 was ended by signal 9" in stderr
    assert "Traceback" not in stderr


def test_idle_ranks_wait_as_long_as_rank_0_lives(tmp_path):
    with started(outlasts_the_timeout_then_stops, tmp_path) as process:
        status, stderr = outcome(process)
    assert status == 1
    assert "rank 0 was stopped by a signal" in stderr
    assert "rank 1 failed (the second wait)" in stderr


def test_ranks_listen_on_loopback_and_end_on_ctrl_c(tmp_path):
    with started(hangs, tmp_path) as process:
        wait_until_ready(process)
        addresses = listening_addresses(processes_of(process, tmp_path))
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        assert outcome(process) == (130, "dtensor-cp: interrupted\n")
    assert addresses and addresses <= {"0100007F", "00000000000000000000000001000000"}


def test_ranks_end_when_the_launcher_is_killed(tmp_path):
    with started(hangs, tmp_path) as process:
        wait_until_ready(process)
        process.kill()


def test_sigterm_ends_the_ranks(tmp_path):
    with started(hangs, tmp_path) as process:
        wait_until_ready(process)
        process.terminate()
        assert outcome(process) == (143, "")


def test_rank_0_shows_its_progress_on_a_terminal(tmp_path):
    screen, terminal = os.openpty()
    with open(screen, "rb", 0) as shown, open(terminal, "wb"):
        with started(shows_progress, tmp_path, terminal) as process:
            assert process.wait(180) == 0
        os.set_blocking(screen, False)
        text = (shown.read(4096) or b"").decode()
    assert "50%" in text and "second half on rank 0" in text and "rank 1" not in text


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    work = globals()[sys.argv[1]]
    timeout = timedelta(seconds=6 if work is outlasts_the_timeout_then_stops else 600)
    main.COMMANDS[work.__name__] = SimpleNamespace(
        SUMMARY="",
        EXAMPLES=[""],
        add_flags=lambda parser: None,
        run=lambda args: launch(noting_its_session, 2, timeout=timeout),
    )
    sys.exit(main.main())
