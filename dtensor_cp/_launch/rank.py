"""A rank of `LocalRanks`: it joins the group, and runs each call that comes."""

import faulthandler
import os
import random
import sys
import time
import unittest
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist

from dtensor_cp._compat.groups import set_default_timeout
from dtensor_cp._launch import messages
from dtensor_cp._launch.errors import failure
from dtensor_cp._launch.job import Job


def take_calls(folder: str, rank: int, size: int) -> None:
    """Never returns. A rank that raises keeps its sockets open, so it causes no error elsewhere."""
    faulthandler.enable()
    os.environ["LOCAL_RANK"] = str(rank)
    job = None
    while True:
        while (call := messages.take(Path(folder, f"call-{rank}"))) is None:
            time.sleep(messages.POLL_S)
        store = os.path.join(folder, "store")
        job = job or Job(rank, size, rank, size, call.timeout, store, device_type=call.device)
        codec = messages.Codec()
        try:
            outcome = messages.Outcome(_run(call, job, codec))
        except BaseException as error:
            when = time.monotonic()
            report = str(failure(rank, job.phase))
            outcome = messages.Outcome(_portable(error, codec), report, when)
        sys.stdout.flush()
        sys.stderr.flush()
        messages.write(Path(folder, f"outcome-{rank}"), outcome)


def _run(call: messages.Call, job: Job, codec: messages.Codec) -> bytes:
    call.adopt_surroundings()
    if not dist.is_initialized():
        set_default_timeout(call.timeout)
        job.join()
    job.phase = "loading the function"
    function = codec.load_function(call.function)
    job.phase = "running the function"
    _seed()
    result = function(job.mesh)
    job.phase = "returning its result"
    value = codec.dump_result(result)
    job.phase = "waiting for the other ranks to finish"
    if dist.is_initialized():
        job.barrier()  # so that the timeout also covers a rank that stops after its last collective
    return value


def _seed() -> None:
    """The same on all ranks, so that they build the same model."""
    torch.manual_seed(0)
    random.seed(0)
    if (numpy := sys.modules.get("numpy")) is not None:
        numpy.random.seed(0)


def _portable(error: BaseException, codec: messages.Codec) -> bytes:
    pytest = sys.modules.get("pytest")
    if pytest is not None and isinstance(error, pytest.skip.Exception):
        error = unittest.SkipTest(error.msg)  # pytest takes this as a skip too, and it pickles
    with suppress(Exception):
        return codec.dump_result(error)
    return b""
