"""Local processes that stay joined in a group, and run the functions that they are sent."""

import codecs
import math
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.distributed.device_mesh import DeviceMesh

from dtensor_cp._launch import messages
from dtensor_cp._launch.errors import SETTLE_S, RankError, death, late, naming_the_stopped
from dtensor_cp._launch.server import Server

_GLOO_GREETING = re.compile(r"\[Gloo\] Rank \d+ is connected to .*\n")


class LocalRanks:
    """The processes start with the first call. A failure ends them, and the next call gets new."""

    def __init__(self, size: int, device: str, timeout: timedelta) -> None:
        self._size, self._device, self._timeout = size, device, timeout
        self._server: Server | None = None

    def call(self, function: Callable[[DeviceMesh], Any]) -> list[Any]:
        """Each rank's ``function(mesh)``, or the failure that began it all."""
        self._codec = messages.Codec()
        call = messages.Call(self._codec.dump_function(function), self._device, self._timeout)
        try:
            if self._server is None:
                self._start()
            for rank in range(self._size):
                messages.write(Path(self._folder, f"call-{rank}"), call)
            return [self._codec.load_result(outcome.value) for outcome in self._outcomes()]
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        server, self._server = self._server, None
        if server is not None:
            server.release(self._folder)
            shutil.rmtree(self._folder, ignore_errors=True)

    def _start(self) -> None:
        self._folder = tempfile.mkdtemp(prefix="dtensor-cp-")
        self._server = Server.acquire()
        self._relays = [
            _Attached(Path(self._folder, f"{stream}-{rank}"), stream)
            for rank in range(self._size)
            for stream in ("stdout", "stderr")
        ]
        self._pids = self._server.start(self._folder, self._size, _may_fork())

    def _outcomes(self) -> list[messages.Outcome]:
        """A rank that dies causes errors in its peers, so a death goes before those."""
        assert self._server is not None
        outcomes: list[Any] = [None] * self._size
        failed: list[messages.Outcome] = []
        deadline = math.inf  # ranks finish together, so the first to do so starts the clock
        try:
            while not all(outcomes):
                if time.monotonic() > deadline:
                    raise naming_the_stopped(late(outcomes.index(None)), self._pids)
                time.sleep(messages.POLL_S)
                for relay in self._relays:
                    relay.pass_on()
                for rank, status in enumerate(self._server.request("statuses", self._folder)):
                    if status is not None:
                        raise death(rank, status)
                    path = Path(self._folder, f"outcome-{rank}")
                    outcomes[rank] = outcomes[rank] or messages.take(path)
                if any(outcomes):
                    deadline = min(deadline, time.monotonic() + self._timeout.total_seconds())
                failed = sorted((o for o in outcomes if o and o.failure), key=lambda o: o.time)
                if failed and time.monotonic() > failed[0].time + SETTLE_S:
                    break
        finally:
            for relay in self._relays:
                relay.pass_on(to_the_end=True)
        if failed:
            self._raise(failed[0])
        return outcomes

    def _raise(self, outcome: messages.Outcome) -> NoReturn:
        report, error = naming_the_stopped(RankError(outcome.failure), self._pids), None
        with suppress(Exception):
            error = self._codec.load_result(outcome.value)
        if isinstance(error, Exception):  # a rank's SystemExit is not meant for the caller
            raise error from report
        raise report


def _may_fork() -> bool:
    """A library that looks for a GPU as it loads would leave the forks unable to use one."""
    return sys.platform == "linux" and not torch.accelerator.is_available()


class _Attached:
    """Copies a rank's output to Python's stream, which is what a notebook or pytest shows."""

    def __init__(self, path: Path, stream: str) -> None:
        path.touch()
        self._path, self._stream, self._offset, self._rest = path, stream, 0, ""
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def pass_on(self, to_the_end: bool = False) -> None:
        """Whole lines, so that the ranks' do not mix. A progress bar's end in a return."""
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._offset)
            self._rest += self._decoder.decode(file.read())
            self._offset = file.tell()
        text = self._rest
        end = len(text) if to_the_end else max(text.rfind("\n"), text.rfind("\r")) + 1
        text, self._rest = _GLOO_GREETING.sub("", text[:end]), text[end:]
        if text:
            print(text, end="", file=getattr(sys, self._stream), flush=True)
