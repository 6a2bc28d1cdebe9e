"""A process that starts ranks for its client, and ends them when the client goes.

Note [Why a server]
Importing torch takes seconds, and forking a process that has imported it takes milliseconds. The
caller itself cannot be forked: it may have threads, or a GPU. The fork server of `multiprocessing`
is one for the whole program, keeps the environment of its first use, and runs the main script again
in each child.
"""

import importlib
import multiprocessing
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from dtensor_cp.testing._launch import rank
from dtensor_cp.testing._launch.errors import RankError

# Slow to import, and safe to fork after. Users' modules are not: they may be edited between calls.
_ALWAYS = ("dtensor_cp.testing._launch.job", "dtensor_cp._style.style")
_IF_THE_CLIENT_HAS = (
    "pytest",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.pipelining",
    "transformers.modeling_utils",
    "transformers.trainer",
    "peft",
)
_MAIN = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


class Server:
    """The client's end. `request` calls a method of `_Groups` in the server.

    The server ends when this object is dropped, or the client exits.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.process: Any = subprocess.Popen(
            [sys.executable, "-c", _MAIN, *map(os.path.abspath, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the client, which then ends the ranks
        )
        self._close = weakref.finalize(self, _terminate, self.process, os.getpid())

    def start(self, folder: str, size: int, fork: bool) -> list[int]:
        modules = [*_ALWAYS, *(name for name in _IF_THE_CLIENT_HAS if name in sys.modules)]
        return self.request("start", folder, size, modules if fork else None)

    def request(self, *message: Any) -> Any:
        with self._lock:
            try:
                pickle.dump(message, self.process.stdin)
                self.process.stdin.flush()
                return pickle.load(self.process.stdout)
            except BaseException as error:  # Ctrl-C too: the next request would get this reply
                self._close()
                if isinstance(error, Exception):
                    raise RankError("The process that starts the ranks has ended.") from error
                raise


def _terminate(process: Any, client: int) -> None:
    if client == os.getpid():  # a fork of the client leaves the server alone
        with suppress(OSError), process:
            process.terminate()


def current_server() -> Server:
    """A running server with this process's environment, which libraries read as they load."""
    key = os.getpid(), frozenset(v for v in os.environ.items() if v[0] != "PYTEST_CURRENT_TEST")
    if _server_for(key).process.poll() is not None:
        _server_for.cache_clear()
    return _server_for(key)


@lru_cache(maxsize=1)
def _server_for(key: object) -> Server:
    return Server()


class _Groups:
    """The server's ranks, by the folder in which they meet."""

    def __init__(self) -> None:
        self.ranks: dict[str, list[Any]] = {}

    def start(self, folder: str, size: int, preloaded: Sequence[str] | None) -> list[int]:
        ranks = self.ranks[folder] = []
        for name in [name for name in preloaded or () if name not in sys.modules]:
            # A rank that needs it meets the same error, and reports it.
            with suppress(Exception), rank.loading_for_good():
                importlib.import_module(name)
        context: Any = multiprocessing.get_context("spawn" if preloaded is None else "fork")
        for number in range(size):
            process = context.Process(target=rank.main, args=(folder, number))
            process.start()
            ranks.append(process)
        return [process.pid for process in ranks]

    def statuses(self, folder: str) -> list[int | None]:
        return [process.exitcode for process in self.ranks[folder]]

    def end(self, folder: str, grace_s: float = 0) -> None:
        """Kills the ranks that meet in ``folder``, unless they exit within ``grace_s``."""
        for process in self.ranks.get(folder, ()):
            process.join(grace_s)
            with suppress(OSError, AttributeError):
                os.killpg(process.pid, signal.SIGKILL)  # with its data loader's workers
            process.kill()
        for process in self.ranks.pop(folder, ()):
            process.join()
        shutil.rmtree(folder, ignore_errors=True)


def serve() -> None:
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    groups = _Groups()

    def leave(*_: Any) -> None:
        for folder in list(groups.ranks):
            groups.end(folder)
        os._exit(0)

    signal.signal(signal.SIGTERM, leave)
    with suppress(EOFError, BrokenPipeError):
        while True:
            name, *args = pickle.load(requests)
            pickle.dump(getattr(groups, name)(*args), replies)
            replies.flush()
    leave()
