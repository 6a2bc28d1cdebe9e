"""The errors that name a rank that has raised, died or stopped."""

import signal
import traceback
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


class RankError(Exception):
    """A rank's process raised or died. The message holds its traceback, if it left one.

    Example::

        with pytest.raises(RankError, match="rank 0 exited with status 3"):
            on_processes(1, lambda mesh: os._exit(3))
    """


def failure(rank: int, phase: str) -> RankError:
    """An error with the traceback of the exception that is being handled."""
    return RankError(f"rank {rank} failed ({phase}):\n{traceback.format_exc().rstrip()}")


def death(rank: int, status: int) -> RankError:
    if status >= 0:
        return RankError(f"rank {rank} exited with status {status} before it had finished.")
    hint = " The machine may have run out of memory." if status == -9 else ""
    name = signal.strsignal(-status)
    return RankError(f"rank {rank} was ended by signal {-status} ({name}).{hint}")


def naming_the_stopped(message: str, pids: Iterable[int | None]) -> RankError:
    """An error with a line for each stopped rank, which otherwise shows only as a timeout."""
    lines = []
    for rank, pid in enumerate(pids):
        with suppress(OSError):  # only Linux has the file
            if Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] == b"T":
                lines.append(f"rank {rank} was stopped by a signal, and no longer answered.")
    return RankError("\n".join([*lines, message]))
