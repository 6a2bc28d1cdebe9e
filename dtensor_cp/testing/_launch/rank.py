"""What a rank of `LocalRanks` runs: it joins the group, and answers each request that comes."""

import atexit
import faulthandler
import gc
import multiprocessing
import os
import random
import shutil
import signal
import sys
import threading
import time
import unittest
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dtensor_cp.testing._launch import messages
from dtensor_cp.testing._launch.errors import failure


@contextmanager
def loading_for_good() -> Iterator[None]:
    """Hides what is made within from the garbage collector, which saves a quarter of an import."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # or Triton's bindings report leaks


def main(folder: str, rank: int) -> None:
    """Answers requests until told to exit. A rank that raises stays, so that no peer fails too."""
    _set_up_process(folder, rank)
    job = None
    while (request := _next_request(Path(folder, f"request-{rank}"))) != messages.EXIT:
        codec = messages.Codec()
        try:
            request.adopt_surroundings()
            job = job or _new_job(request, folder, rank)
            outcome = messages.Outcome(_run(request, job, codec))
        except BaseException as error:
            when = time.monotonic()
            report = str(failure(rank, job.phase if job else "importing torch"))
            outcome = messages.Outcome(_portable(error, codec), report, when)
        sys.stdout.flush()
        sys.stderr.flush()
        messages.write(Path(folder, f"outcome-{rank}"), outcome)
    if job is not None:
        job.leave()


def _set_up_process(folder: str, rank: int) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        if (path := Path(folder, f"{name}-{rank}")).exists():  # the caller copies it from there
            os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
            stream = open(descriptor, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
            setattr(sys, name, stream)
    threading.Thread(target=_exit_with_parent, args=(folder,), daemon=True).start()
    faulthandler.enable()
    os.environ["LOCAL_RANK"] = str(rank)


def _exit_with_parent(folder: str) -> None:
    """Ends this rank if its parent is killed outright, and so can clean up nothing."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def _next_request(path: Path) -> Any:
    while (request := messages.take(path)) is None:
        time.sleep(messages.POLL_S)
    return request


def _new_job(request: messages.RankRequest, folder: str, rank: int) -> Any:
    with loading_for_good():
        from dtensor_cp.testing._launch.job import Job

    return Job(rank, local_rank=rank, store_file=os.path.join(folder, "store"), **request.job)


def _run(request: messages.RankRequest, job: Any, codec: messages.Codec) -> bytes:
    import torch

    if not torch.distributed.is_initialized():
        job.join()
    job.phase = "loading the function"
    function = codec.load_function(request.function)
    job.phase = "running the function"
    # The same seeds on all ranks, so that they build the same model.
    torch.manual_seed(0)
    random.seed(0)
    if (numpy := sys.modules.get("numpy")) is not None:
        numpy.random.seed(0)
    result = function(job)
    job.phase = "returning its result"
    value = codec.dump_result(result)
    job.phase = "waiting for the other ranks to finish"
    if torch.distributed.is_initialized():
        job.barrier()  # so that the timeout also covers a rank that stops after its last collective
    return value


def _portable(error: BaseException, codec: messages.Codec) -> bytes:
    pytest = sys.modules.get("pytest")
    if pytest is not None and isinstance(error, pytest.skip.Exception):
        error = unittest.SkipTest(error.msg)  # pytest takes this as a skip too, and it pickles
    with suppress(Exception):
        return codec.dump_result(error)
    return b""
