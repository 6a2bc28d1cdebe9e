"""What the tests of training stacks share: meshes, wrappers, and a count of the reductions."""

from contextlib import contextmanager
from functools import cache
from unittest import mock

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from dtensor_cp import ContextParallel
from tests.helpers.harness import randint
from tests.helpers.models import LanguageModel, initialized

IDS = randint(23, 4, 13)


@cache
def grid(*names):
    """Two ranks along each name. Ranks of the first dimension are not neighbours."""
    return init_device_mesh("cpu", (2,) * len(names), mesh_dim_names=names)


def styled(model, mesh, **options):
    return parallelize_module(model, mesh["cp"], ContextParallel(**options))


def sharded(model, mesh, **options):
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def tensor_parallel(model, mesh):
    plan = {f"blocks.*.{n}": ColwiseParallel() for n in ("attention.w[qkv]", "up")}
    plan |= {f"blocks.*.{n}": RowwiseParallel() for n in ("attention.wo", "down")}
    return parallelize_module(model, mesh["tp"], plan)


def own_rows(ids, mesh):
    return ids.chunk(2)[mesh["dp"].get_local_rank()]


def train_step(model, ids):
    loss, _ = model(ids, ids)
    loss.backward()
    return loss


def trained(*batches, **options):
    """One process, after backward over each whole batch."""
    reference = initialized(LanguageModel(**options))
    for ids in batches or [IDS]:
        train_step(reference, ids)
    return reference


@contextmanager
def gradient_sums(mesh):
    """Lists the sizes of our all-reduces, less those of the loss, which are single numbers."""
    sizes, all_reduce, ours = [], dist.all_reduce, mesh["cp"].get_group()

    def recording(tensor, op=None, group=None, **options):
        # FSDP2 names its op.
        if group is ours and op is None and tensor.numel() > 1:
            sizes.append(tensor.numel())
        return all_reduce(tensor, dist.ReduceOp.SUM if op is None else op, group, **options)

    with mock.patch.object(dist, "all_reduce", recording):
        yield sizes
