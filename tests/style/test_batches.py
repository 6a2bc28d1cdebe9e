"""`share_batches` and `no_context_parallel`."""

import copy
import itertools
from collections import UserDict

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from dtensor_cp import ContextParallel, masks, no_context_parallel, plan, share_batches
from tests.helpers.harness import assert_matches, assert_same_gradients, randint, randn, ranks


def grid(names=("dp", "cp")):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=names)
    return mesh["dp"], mesh["cp"]


def listed(batches):
    return [batch.tolist() for batch in batches]


class Numbers(IterableDataset):
    def __init__(self, *bounds):
        self.numbers = range(*bounds)

    def __iter__(self):
        return iter(self.numbers)


@ranks(1, 3)
def test_loaders_that_are_shuffled_and_sized_differently(mesh):
    def loader(rank):
        generator = torch.Generator().manual_seed(rank)
        return DataLoader(range(7 + 3 * rank), 2, shuffle=True, generator=generator)

    shared, first = share_batches(loader(mesh.get_local_rank()), mesh), loader(0)
    assert len(shared) == 4
    epochs = [listed(shared), listed(shared)]
    assert epochs == [listed(first), listed(first)] and epochs[0] != epochs[1]


@ranks(2)
def test_any_batch_arrives_as_it_was(mesh):
    ids, planned = randint(9, 2, 5), plan(masks.causal(), 5, 2)
    tensors = [randn(3, 4).T, randn(4)[::4], randn(1).expand(3), randn(0, 2), randn(), ids > 4]
    tensors += [randn(2, dtype=torch.bfloat16), randn(2, dtype=torch.complex64).conj()]
    batch = UserDict(ids=ids, labels=ids, tensors=tensors, text=["a", None], plan=planned)
    batch["leaf"] = randn(2).requires_grad_()
    (got,) = share_batches(None if mesh.get_local_rank() else [batch], mesh)
    assert type(got) is UserDict and got["text"] == ["a", None] and got["labels"] is got["ids"]
    assert got["plan"].placement == planned.placement and got["leaf"].requires_grad
    torch.testing.assert_close([got["ids"], *got["tensors"]], [ids, *tensors], rtol=0, atol=0)


@ranks(4)
@pytest.mark.parametrize("names", [("dp", "cp"), ("cp", "dp")])
def test_groups_read_their_own_streams_and_stop_together(mesh, names):
    dp, cp = grid(names)
    start = 100 * dp.get_local_rank()
    stream = Numbers(start, start + 4 + 3 * dp.get_local_rank() - 3 * cp.get_local_rank())
    shared = share_batches(DataLoader(stream, 2), cp, data_mesh=dp)
    for _ in range(2):
        assert listed(shared) == [[start, start + 1], [start + 2, start + 3]]
        assert listed(itertools.islice(shared, 1)) == [[start, start + 1]]
    with pytest.raises(TypeError, match="no length"):
        len(shared)
    sized = share_batches([0] * 3 * dp.get_local_rank(), cp, data_mesh=dp)
    assert len(sized) == 0 and not list(sized)


@ranks(4)
def test_a_sampler_must_split_over_the_data_dimension(mesh):
    (dp, cp), data = grid(), range(8)
    sampler = DistributedSampler(data, 2, dp.get_local_rank(), shuffle=False)
    shared = share_batches(DataLoader(data, 4, sampler=sampler), cp, data_mesh=dp)
    assert listed(shared) == [list(data[dp.get_local_rank() :: 2])]
    with pytest.raises(ValueError, match="would be skipped"):
        share_batches(DataLoader(data, sampler=DistributedSampler(data)), cp, data_mesh=dp)
    with pytest.raises(ValueError, match="different dimensions"):
        share_batches(data, cp, data_mesh=mesh)
    with pytest.raises(TypeError, match="needs a loader"):
        share_batches(data if dist.get_rank() else None, cp, data_mesh=dp)


@ranks(4)
@pytest.mark.parametrize("fault", ["raises", "cannot be sent"])
def test_a_failing_loader_raises_on_every_rank(mesh, fault):
    def batches():
        yield 1
        if dist.get_rank() == 2 and fault == "raises":
            raise OSError("a bad file")
        yield (n for n in ()) if dist.get_rank() == 2 else 2

    dp, cp = grid()
    shared = iter(share_batches(batches(), cp, data_mesh=dp))
    assert next(shared) == 1
    own = "a bad file" if fault == "raises" else "cannot pickle"
    with pytest.raises(Exception, match=own if dist.get_rank() == 2 else "failed on another rank"):
        next(shared)


@ranks(2)
def test_the_style_is_off_in_the_block_and_on_again_after_it(mesh):
    reference = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).double()
    model = parallelize_module(copy.deepcopy(reference), mesh, {"*": ContextParallel()})
    reference.load_state_dict(model.state_dict())
    own = randn(2, 3 + mesh.get_local_rank(), 4)
    with no_context_parallel(model):
        with no_context_parallel(model[0]):
            pass
        if mesh.get_local_rank() == 0:
            model(own)
        out = model(own)
        out.sum().backward()
    reference(own).sum().backward()
    assert type(out) is torch.Tensor
    assert_matches(out, reference(own))
    assert_same_gradients(model, reference)
    with pytest.raises(KeyError), no_context_parallel(model):
        raise KeyError
    assert isinstance(model(randn(2, 3, 4)), DTensor)
    with pytest.raises(ValueError, match="Neither Sequential"), no_context_parallel(reference):
        pass
