"""Runs a function on ranks: local processes that it starts, or the torchrun job that it is in.

Note [Why not torch.multiprocessing.spawn]
That reports the first rank to exit, often one that merely lost its peer. It leaves ranks running on
Ctrl-C, and tells orphans to stop with a signal that a rank inside a collective never acts on. So we
use the spawn context beneath it, which also spares this process the import of torch.
"""

import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from dtensor_cp._cli.errors import RankError, UserError
from dtensor_cp._cli.quiet import ignore_missing_numpy, stdout_to_stderr
from dtensor_cp._launch.errors import SETTLE_S, death, failure, late, naming_the_stopped
from dtensor_cp._launch.loading import loading_for_good
from dtensor_cp._launch.server import exit_with_parent

if TYPE_CHECKING:
    from dtensor_cp._launch.job import Job

T = TypeVar("T")

DEFAULT_NPROC = 2
_TIMEOUT = timedelta(minutes=10)
_EXIT_S = 10  # for a rank that has finished to exit by itself


def launch(
    work: "Callable[[Job], T]",
    nproc: int | None = None,
    *,
    timeout: timedelta = _TIMEOUT,
    shares_gpus: bool = False,
) -> T | None:
    """Calls ``work(job)`` on every rank, and returns rank 0's result. Both must pickle.

    Under torchrun, the processes of the other ranks get None. ``timeout`` is the group's.
    """
    if (joined := torchrun_job()) is None:
        return _start_ranks(work, nproc or DEFAULT_NPROC, timeout, shares_gpus)
    rank, size = joined
    if nproc not in (None, size):
        raise UserError(f"--nproc is {nproc}, but this job has {size} ranks. Leave --nproc out.")
    from dtensor_cp._launch.job import Job

    local_rank = int(os.environ.get("LOCAL_RANK", rank))
    job = Job(rank, size, local_rank, int(os.environ.get("LOCAL_WORLD_SIZE", size)), timeout)
    job.shares_gpus = shares_gpus
    with stdout_to_stderr(), _naming_the_phase(job):
        result = job.run(work)
    return result if rank == 0 else None


def torchrun_job() -> tuple[int, int] | None:
    """This process's rank and the job's size, if torchrun started it."""
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        return None
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


@contextmanager
def _naming_the_phase(job: "Job") -> Iterator[None]:
    try:
        yield
    except (UserError, RankError):
        raise
    except Exception as error:
        raise failure(job.rank, job.phase) from error


def _start_ranks(work: "Callable[[Job], T]", size: int, timeout: timedelta, shares_gpus: bool) -> T:
    context = multiprocessing.get_context("spawn")
    ranks: dict[Connection, BaseProcess] = {}
    with (
        _handling(signal.SIGTERM, lambda number, _: sys.exit(128 + number)),
        tempfile.TemporaryDirectory(prefix="dtensor-cp-") as folder,
    ):
        # Not an argument of the process: it would be unpickled before errors can be reported.
        Path(folder, "work").write_bytes(pickle.dumps(work))
        try:
            for rank in range(size):
                reader, writer = context.Pipe(duplex=False)
                args = rank, size, timeout, shares_gpus, folder, writer
                process = context.Process(target=_rank_main, args=args, name=f"rank {rank}")
                # Ranks inherit this, so Ctrl-C reaches only us, even while they start.
                with _handling(signal.SIGINT, signal.SIG_IGN), writer:
                    process.start()
                    ranks[reader] = process
            result: T = _results(ranks, timeout)[0]
            for started in ranks.values():
                started.join(_EXIT_S)
            return result
        finally:
            with _handling(signal.SIGINT, signal.SIG_IGN):
                for started in ranks.values():
                    started.kill()
                for pipe, started in ranks.items():
                    started.join()
                    pipe.close()


@contextmanager
def _handling(number: signal.Signals, handler: Any) -> Iterator[None]:
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


def _results(ranks: dict[Connection, BaseProcess], timeout: timedelta) -> list[Any]:
    """Each rank's result, or the failure that began it all.

    A rank that raises keeps its sockets open, so it causes no error elsewhere. A rank that dies
    does, so a death goes before any error reported with it.
    """
    results: dict[Connection, Any] = {}
    errors: list[Exception] = []
    while pending := [pipe for pipe in ranks if pipe not in results]:
        patience = SETTLE_S if errors else timeout.total_seconds() if results else None
        ready: list[Any] = wait(pending, patience)
        if not ready:
            errors.append(late(list(ranks).index(pending[0])))
            break
        for pipe in ready:
            try:
                error, results[pipe] = pipe.recv()
            except (EOFError, OSError):
                ranks[pipe].join(_EXIT_S)
                raise death(list(ranks).index(pipe), ranks[pipe].exitcode or 0) from None
            if error is not None:
                errors.append(error)
    if errors and isinstance(errors[0], RankError):
        raise naming_the_stopped(errors[0], (process.pid for process in ranks.values()))
    if errors:
        raise errors[0]
    return [results[pipe] for pipe in ranks]


def _rank_main(
    rank: int, size: int, timeout: timedelta, shares_gpus: bool, folder: str, pipe: Connection
) -> None:
    watcher = threading.Thread(target=exit_with_parent, args=(folder,), daemon=True)
    watcher.start()
    ignore_missing_numpy()
    try:
        with loading_for_good():
            from dtensor_cp._launch.job import Job

        job = Job(rank, size, rank, size, timeout, store_file=os.path.join(folder, "store"))
        job.shares_gpus = shares_gpus
        with stdout_to_stderr(), _naming_the_phase(job):
            result = job.run(pickle.loads(Path(folder, "work").read_bytes()))
            pipe.send((None, result if rank == 0 else None))
        return
    except (UserError, RankError) as error:
        pipe.send((error, None))
    except Exception:
        pipe.send((failure(rank, "importing torch"), None))
    watcher.join()  # until the launcher ends us; see _results
