"""Counts the bytes that all-to-alls bring to each threaded rank. Every gather is one, too."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch.distributed as dist


@pytest.fixture
def received(monkeypatch):
    """A context manager, whose ``bytes`` are those that the calling rank receives inside it."""
    thread, exchange = threading.local(), dist.all_to_all_single

    def counted(output, *args, **kwargs):
        if hasattr(thread, "count"):
            thread.count.bytes += output.nbytes
            thread.count.calls += 1
        return exchange(output, *args, **kwargs)

    @contextmanager
    def counting():
        thread.count = SimpleNamespace(bytes=0, calls=0)
        yield thread.count
        del thread.count

    monkeypatch.setattr(dist, "all_to_all_single", counted)
    return counting
