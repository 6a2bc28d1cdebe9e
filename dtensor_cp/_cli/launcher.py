"""Runs a command's work on ranks: new local processes, or the torchrun job that it is in."""

import os
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

from dtensor_cp._cli.flags import DEFAULT_NPROC, UserError
from dtensor_cp._cli.outputs import stdout_to_stderr
from dtensor_cp.testing._launch.errors import RankError, failure
from dtensor_cp.testing._launch.local import LocalRanks

if TYPE_CHECKING:
    from dtensor_cp.testing._launch.job import Job

T = TypeVar("T")


def launch(
    work: "Callable[[Job], T]",
    nproc: int | None = None,
    *,
    timeout: timedelta = timedelta(minutes=10),
    shares_gpus: bool = False,
) -> T | None:
    """Calls ``work(job)`` on every rank, and returns rank 0's result. Both must pickle.

    Under torchrun, the processes of the other ranks get None. ``timeout`` is the group's.
    """

    def on_rank(job: "Job") -> T | None:
        result = work(job)
        return result if job.rank == 0 else None

    if (joined := torchrun_job()) is None:
        ranks = LocalRanks(nproc or DEFAULT_NPROC, None, timeout, shares_gpus, for_command=True)
        return _run_locally(on_rank, ranks)
    rank, size = joined
    if nproc not in (None, size):
        raise UserError(f"--nproc is {nproc}, but this job has {size} ranks. Leave --nproc out.")
    from dtensor_cp.testing._launch.job import Job

    local = int(os.environ.get("LOCAL_RANK", rank)), int(os.environ.get("LOCAL_WORLD_SIZE", size))
    return _run_in_job(on_rank, Job(rank, size, *local, timeout, shares_gpus=shares_gpus))


def torchrun_job() -> tuple[int, int] | None:
    """This process's rank and the job's size, if torchrun started it."""
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        return None
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def _run_locally(work: "Callable[[Job], T]", ranks: LocalRanks) -> T:
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        result, *_ = ranks.run(work)
        ranks.finish()
        return result
    except Exception as error:
        if isinstance(error, UserError | RankError) or not isinstance(error.__cause__, RankError):
            raise
        raise error.__cause__ from None  # which has the rank's traceback
    finally:
        signal.signal(signal.SIGTERM, previous)


def _run_in_job(work: "Callable[[Job], T]", job: "Job") -> T:
    try:
        with stdout_to_stderr():
            job.join()
            job.phase = "running the function"
            result = work(job)
            job.leave()
        return result
    except (UserError, RankError):
        raise
    except Exception as error:
        raise failure(job.rank, job.phase) from error


def progress_bar(job: "Job", total: int, **options: Any) -> Any:
    """A tqdm bar that shows only on rank 0, and only if stderr is a terminal."""
    from tqdm import tqdm

    tqdm.set_lock(threading.RLock())  # its default is a semaphore, which a killed rank would leak
    columns, rows = shutil.get_terminal_size()  # tqdm draws nothing on a terminal without a size
    options |= {"ncols": columns - 1, "nrows": rows, "leave": False}
    return tqdm(total=total, disable=bool(job.rank) or None, **options)


@contextmanager
def phases(job: "Job", total: int) -> Iterator[Callable[[str], None]]:
    """Yields ``begin(phase)``, which names the next phase in the progress bar and in any error."""
    with progress_bar(
        job, total, bar_format="{percentage:3.0f}%|{bar:20}| {elapsed} {desc}"
    ) as bar:

        def begin(phase: str) -> None:
            job.phase = phase
            bar.set_description_str(phase)
            bar.n += 1  # without drawing, since the phase has only begun

        yield begin
