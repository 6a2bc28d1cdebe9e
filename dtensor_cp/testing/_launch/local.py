"""Local processes that stay joined in a group, and run the functions that they are sent.

Note [Why not torch.multiprocessing.spawn]
That reports the first rank to exit, often one that merely lost its peer. It leaves ranks running on
Ctrl-C, and tells orphans to stop with a signal that a rank inside a collective never acts on.
"""

import math
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn

from dtensor_cp.testing._launch import messages
from dtensor_cp.testing._launch.errors import RankError, death, naming_the_stopped
from dtensor_cp.testing._launch.server import Server, current_server

_GLOO_GREETING = re.compile(r"\[Gloo\] Rank \d+ is connected to .*\n")
_SETTLE_S = 0.3  # for a death to show, after a peer has reported its effect
_EXIT_S = 10  # for a rank that has finished to exit by itself
_LONGEST_POLL_S = 0.2


@dataclass
class LocalRanks:
    """Ranks that start with the first call. A failure ends them, and the next call gets new."""

    size: int
    device_type: str | None  # this and the next two are `Job`'s
    timeout: timedelta
    shares_gpus: bool = False
    # A command's ranks are never forks, and write straight to stderr, which may be a terminal.
    for_command: bool = False
    _server: Server | None = field(default=None, init=False)

    def call(self, function: Callable[[Any], Any]) -> list[Any]:
        """Each rank's ``function(mesh)``. Raises the first failure of any rank."""
        return self.run(lambda job: function(job.mesh))

    def run(self, work: Callable[[Any], Any]) -> list[Any]:
        """Each rank's ``work(job)``. Raises the first failure of any rank."""
        self._codec = messages.Codec()
        job = {key: getattr(self, key) for key in ("size", "device_type", "timeout", "shares_gpus")}
        request = messages.RankRequest(
            self._codec.dump_function(work), job | {"local_size": self.size}
        )
        try:
            if self._server is None:
                self._start()
            self._send(request)
            return [self._codec.load_result(outcome.value) for outcome in self._outcomes()]
        except BaseException:
            self.close()
            raise

    def finish(self) -> None:
        """Lets the ranks exit by themselves, so that their libraries can clean up."""
        self._send(messages.EXIT)
        self.close(_EXIT_S)

    def close(self, grace_s: float = 0) -> None:
        server, self._server = self._server, None
        if server is not None:
            with suppress(RankError):  # a server that has ended took its ranks with it
                server.request("end", self._folder, grace_s)
            shutil.rmtree(self._folder, ignore_errors=True)

    def _start(self) -> None:
        self._folder = tempfile.mkdtemp(prefix="dtensor-cp-")
        self._server = current_server()
        self._outputs = [
            _RankOutput(Path(self._folder, f"{stream}-{rank}"), stream)
            for rank in range(self.size)
            for stream in ("stdout", "stderr")
            if not self.for_command
        ]
        fork = not self.for_command and _may_fork()
        self._pids = self._server.start(self._folder, self.size, fork)

    def _send(self, message: messages.RankRequest | str) -> None:
        for rank in range(self.size):
            messages.write(Path(self._folder, f"request-{rank}"), message)

    def _outcomes(self) -> list[messages.Outcome]:
        """Waits for all ranks. A death is raised before the errors that it causes in peers."""
        assert self._server is not None
        outcomes: list[Any] = [None] * self.size
        failed: list[messages.Outcome] = []
        deadline = math.inf  # ranks finish together, so the first to do so starts the clock
        start = time.monotonic()
        try:
            while not all(outcomes):
                if time.monotonic() > deadline:
                    late = f"rank {outcomes.index(None)} did not finish within the timeout"
                    raise naming_the_stopped(f"{late}, though another did.", self._pids)
                # Less and less often, so that a long benchmark has the cores to itself.
                time.sleep(min(messages.POLL_S + (time.monotonic() - start) / 50, _LONGEST_POLL_S))
                for output in self._outputs:
                    output.pass_on()
                for rank, status in enumerate(self._server.request("statuses", self._folder)):
                    if status is not None:
                        raise death(rank, status)
                    path = Path(self._folder, f"outcome-{rank}")
                    outcomes[rank] = outcomes[rank] or messages.take(path)
                if any(outcomes):
                    deadline = min(deadline, time.monotonic() + self.timeout.total_seconds())
                failed = sorted((o for o in outcomes if o and o.failure), key=lambda o: o.time)
                if failed and time.monotonic() > failed[0].time + _SETTLE_S:
                    break
        finally:
            for output in self._outputs:
                output.pass_on(to_the_end=True)
        if failed:
            self._raise(failed[0])
        return outcomes

    def _raise(self, outcome: messages.Outcome) -> NoReturn:
        report, error = naming_the_stopped(outcome.failure, self._pids), None
        with suppress(Exception):
            error = self._codec.load_result(outcome.value)
        if isinstance(error, Exception):  # a rank's SystemExit is not meant for the caller
            raise error from report
        raise report


def _may_fork() -> bool:
    """False with a GPU: a library that looks for one as it loads makes it unusable in forks."""
    import torch

    return sys.platform == "linux" and not torch.accelerator.is_available()


class _RankOutput:
    """Copies a rank's output to Python's stream, which is what a notebook or pytest shows."""

    def __init__(self, path: Path, stream: str) -> None:
        path.touch()
        self._path, self._stream, self._offset = path, stream, 0

    def pass_on(self, to_the_end: bool = False) -> None:
        """Copies complete lines, so that ranks do not mix. A carriage return ends one too."""
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._offset)
            data = file.read()
            end = len(data) if to_the_end else max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
            self._offset += end
            if text := _GLOO_GREETING.sub("", data[:end].decode(errors="replace")):
                print(text, end="", file=getattr(sys, self._stream), flush=True)
