"""What a Trainer needs to run on the ranks of a `ProcessTest`."""

import contextlib
import os
from unittest import mock

import accelerate
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh


@contextlib.contextmanager
def job(processes):
    """What torchrun tells a job of this many processes."""
    rank = dist.get_rank()
    told = {"WORLD_SIZE": processes, "RANK": rank, "LOCAL_RANK": rank if processes > 1 else -1}
    told |= {"LOCAL_WORLD_SIZE": processes, "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": 1}
    told["CI"] = 1  # TRL then reports nothing to its makers
    with mock.patch.dict(os.environ, {name: str(value) for name, value in told.items()}):
        try:
            yield
        finally:
            accelerate.state.AcceleratorState._reset_state(True)
            accelerate.state.GradientState._reset_state()


def logged(trainer, name):
    return torch.tensor([entry[name] for entry in trainer.state.log_history if name in entry])


def context_mesh(groups, names=("dp", "cp")):
    shape = [groups if name == "dp" else dist.get_world_size() // groups for name in names]
    return init_device_mesh("cpu", tuple(shape), mesh_dim_names=names)["cp"]


def fsdp_on_cpus():
    """Accelerate runs DDP there in place of ``fsdp``. This makes it choose as it does on GPUs."""
    state = accelerate.state
    stock = state.AcceleratorState.__init__

    def choose(self, *args, fsdp_plugin=None, **kwargs):
        stock(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            self.fsdp_plugin, self.distributed_type = fsdp_plugin, accelerate.DistributedType.FSDP
            state.PartialState._shared_state["distributed_type"] = self.distributed_type

    return mock.patch.object(state.AcceleratorState, "__init__", choose)
