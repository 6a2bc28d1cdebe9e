"""Process groups: their store, torch's threaded one, and the timeout of those made later."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist


def store_of(group: dist.ProcessGroup) -> dist.Store:
    return dist.distributed_c10d._get_process_group_store(group)


def set_default_timeout(timeout: timedelta) -> None:
    """A mesh's groups do not inherit the default group's timeout. Only for processes of our own."""
    dist.distributed_c10d.default_pg_timeout = timeout
    dist.distributed_c10d.default_pg_nccl_timeout = timeout


@contextmanager
def threaded_backend() -> Iterator[Callable[[BaseException], None]]:
    """Each thread may be a rank of the backend "threaded". Yields what ends the ranks that wait."""
    from torch.testing._internal.distributed import multi_threaded_pg as threaded

    excepthook = sys.excepthook  # each rank adds its prefix to it
    torch._C._distributed_c10d._set_thread_isolation_mode(True)  # type: ignore[attr-defined]
    threaded._install_threaded_pg()
    try:
        yield threaded.ProcessLocalGroup.exception_handle
    finally:
        sys.excepthook = excepthook
        threaded.ProcessLocalGroup.reset()
        threaded._uninstall_threaded_pg()
        torch._C._distributed_c10d._set_thread_isolation_mode(False)  # type: ignore[attr-defined]
