"""torch's symmetric memory: buffers that the GPUs of a group map into each other's memory."""

from typing import Any

import torch.distributed as dist


def workspace(group: dist.ProcessGroup, nbytes: int) -> Any:
    """The group's shared workspace, of at least ``nbytes``. Growing it is collective."""
    from torch.distributed import _symmetric_memory

    return _symmetric_memory.get_symm_mem_workspace(group.group_name, nbytes)
