"""Process groups: their store, their end, torch's threaded one, and the timeout of later ones."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from dtensor_cp import _compat

_UNUSED_TAG = 2**31 - 2


def store_of(group: dist.ProcessGroup) -> dist.Store:
    """The group's store. ``get_group_store`` does not know that of a threaded group."""
    return dist.distributed_c10d._get_process_group_store(group)


def queues_collectives(group: dist.ProcessGroup) -> bool:
    """Whether the host goes on while a collective waits for the other ranks, as with NCCL."""
    return "ccl" in dist.get_backend_config(group)


def is_destroyed(group: dist.ProcessGroup | None) -> bool:
    """Whether the group is gone. Of a threaded group, only its own thread could tell."""
    if group is None or _is_threaded(group):
        return group is None
    try:
        dist.get_backend(group)
    except ValueError:
        return True
    return False


def interrupt(group: dist.ProcessGroup) -> None:
    """Ends the group's collectives, from any thread. The group cannot be used again."""
    with suppress(RuntimeError, ValueError):
        if _is_threaded(group):
            group.exception_handle(None)  # type: ignore[attr-defined]
            return
        has_gloo = "cpu:gloo" in dist.get_backend_config(group)
        group.abort()
        # Gloo ignores that, but closes all its connections when a receive times out.
        for peer in range(group.size()) if has_gloo else ():
            with suppress(RuntimeError):  # always: it times out, or the peer has closed already
                if peer != group.rank():
                    unsent = [torch.empty(1, device="cpu")]
                    group.recv(unsent, peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def _is_threaded(group: dist.ProcessGroup) -> bool:
    return type(group).__name__ == "ProcessLocalGroup"


def set_default_timeout(timeout: timedelta) -> None:
    """Sets the timeout of later groups, such as a mesh's. Only for processes that we start."""
    dist.distributed_c10d.default_pg_timeout = timeout
    dist.distributed_c10d.default_pg_nccl_timeout = timeout


@contextmanager
def threaded_backend() -> Iterator[Callable[[BaseException], None]]:
    """Each thread may be a rank of the backend "threaded". Yields what ends the ranks that wait."""
    from torch.testing._internal.distributed import multi_threaded_pg as threaded

    # In torch 2.11, fake modes crash once the first thread that entered one has ended.
    with _compat.fake_mode():
        pass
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
