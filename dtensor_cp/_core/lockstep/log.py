"""The collectives that this rank has started on one group."""

import contextlib
import json
import mmap
import os
import sys
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from types import FrameType
from zlib import crc32

import torch
import torch.distributed as dist

from dtensor_cp._compat.groups import queues_collectives
from dtensor_cp._core.lockstep.hosts import meeting
from dtensor_cp._core.lockstep.report import Entry

_PACKAGES = os.path.dirname(torch.__file__), str(Path(__file__).parents[2])
_LIBRARIES = contextlib.__file__, *(folder + os.sep for folder in _PACKAGES)
_KEPT = 256  # entries
_ROWS = 1024  # a host may be this many collectives ahead of its GPU, and so of the other ranks


class CollectiveLog:
    """A rank's latest collectives on a group, and their checksum. Making one is a collective."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.group, self.members = weakref.ref(group), dist.get_process_group_ranks(group)
        self.is_queued = queues_collectives(group)
        self.entries: deque[Entry] = deque(maxlen=_KEPT)
        self.position = 0, 0  # how many it has started, and their checksum
        self.is_inside = False  # whether the host is starting one, or waiting for one
        self.is_complete = True  # whether it has seen all that have run
        self.is_ordered = True  # whether one thread has started all, apart from autograd's
        self.fault: str | None = None  # what this rank has found
        self.verdict: str | None = None  # what all ranks raise
        with meeting(group, device) as self.hosts:
            self.board = SharedChecksums(self.hosts.name, self.hosts.rank, self.hosts.size)
            # The watchdog needs a connection of its own, and keys that it never has to wait for.
            self.store: dist.Store | None = self.hosts.store.clone()  # type: ignore[attr-defined]
            self.store.add("alarms", 0)
            self.store.set(f"position/{self.hosts.rank}", json.dumps([self.position, {}]))
        self.board.unlink()

    def add(self, kind: str, details: Mapping[str, object], thread: int | None) -> bool:
        """Logs a collective, and says whether it may start. ``thread`` runs the user's code."""
        frame = _users_frame(sys._getframe())
        if frame is None and thread is not None:  # as in backward on a GPU
            frame = _users_frame(sys._current_frames().get(thread))
        file, line = (frame.f_code.co_filename, frame.f_lineno) if frame else ("", 0)
        number, checksum = self.position[0] + 1, crc32(kind.encode(), self.position[1])
        self.entries.append((number, kind, details, file, line))
        self.position = number, checksum
        return self.board.post(number, checksum)


def _users_frame(frame: FrameType | None) -> FrameType | None:
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return frame


class SharedChecksums:
    """The latest checksums of a group's ranks on one machine, in shared memory.

    Each word holds the number of a collective, and below it a checksum of 32 bits.
    """

    def __init__(self, name: int, rank: int, size: int) -> None:
        folder = "/dev/shm" if os.path.isdir("/dev/shm") else tempfile.gettempdir()
        self._path = os.path.join(folder, f"dtensor_cp-{name}")
        self._rank, self._size, self._fence = rank, size, threading.Lock()
        nbytes = 8 * _ROWS * size
        try:
            with open(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
                file.write(bytes(nbytes))  # a sparse file would crash us later, if space ran out
                file.flush()
                memory = mmap.mmap(file.fileno(), nbytes)
        except OSError:  # as if each rank had a machine of its own
            memory = mmap.mmap(-1, nbytes)
        self._words = memoryview(memory).cast("Q")

    def unlink(self) -> None:
        """Removes the file, once all ranks have opened it. The memory goes with the last one."""
        with contextlib.suppress(OSError):
            os.unlink(self._path)

    def post(self, number: int, checksum: int) -> bool:
        """Writes a checksum, and says whether all ranks that have come as far have the same."""
        start, own = number % _ROWS * self._size, _word(number, checksum)
        with self._fence:  # the reads must not overtake the write
            self._words[start + self._rank] = own
        for word in set(self._words[start : start + self._size]):
            if word != own and word and word >> 32 == own >> 32:
                return False
        return True

    def contradicts(self, number: int, checksum: int) -> bool:
        """Whether this rank has posted another checksum for that collective."""
        own, word = self._words[number % _ROWS * self._size + self._rank], _word(number, checksum)
        return own != word and own >> 32 == word >> 32


def _word(number: int, checksum: int) -> int:
    return number % 2**32 << 32 | checksum
