"""The collectives that this rank has started on one group."""

import contextlib
import json
import os
import sys
import weakref
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from types import FrameType
from zlib import crc32

import torch
import torch.distributed as dist

from dtensor_cp._compat.groups import queues_collectives
from dtensor_cp._core.lockstep.board import SharedChecksums
from dtensor_cp._core.lockstep.hosts import meeting
from dtensor_cp._core.lockstep.report import Entry

_PACKAGES = os.path.dirname(torch.__file__), str(Path(__file__).parents[2])
_LIBRARIES = contextlib.__file__, *(folder + os.sep for folder in _PACKAGES)
_KEPT = 256  # entries


class CollectiveLog:
    """Making one is a collective."""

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
            # The watcher needs a connection of its own, and keys that it never has to wait for.
            self.store: dist.Store | None = self.hosts.store.clone()  # type: ignore[attr-defined]
            self.store.add("alarms", 0)
            self.store.set(f"position/{self.hosts.rank}", json.dumps([self.position, {}]))
        self.board.unlink()

    def add(self, kind: str, facts: Mapping[str, object], thread: int | None) -> bool:
        """Whether the collective may start. ``thread`` is the one that runs the user's code."""
        frame = _users_frame(sys._getframe())
        if frame is None and thread is not None:  # as in backward on a GPU
            frame = _users_frame(sys._current_frames().get(thread))
        file, line = (frame.f_code.co_filename, frame.f_lineno) if frame else ("", 0)
        number, checksum = self.position[0] + 1, crc32(kind.encode(), self.position[1])
        self.entries.append((number, kind, facts, file, line))
        self.position = number, checksum
        return self.board.post(number, checksum)


def _users_frame(frame: FrameType | None) -> FrameType | None:
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return frame
