"""Placements as values, and tensors that carry them."""

import copy
import itertools
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.distributed.tensor as stock
from expecttest import assert_expected_inline
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from dtensor_cp import LoadBalancedShard, ZigZagShard, distribute_tensor, from_local
from tests.helpers.harness import assert_matches, on_threads, randn, ranks, shuffled


def message(error, function, *args, **kwargs):
    with pytest.raises(error) as caught:
        function(*args, **kwargs)
    return str(caught.value)


def expected_part(tensor, placement, mesh):
    rank, size = mesh.get_local_rank(), mesh.size()
    if isinstance(placement, Replicate):
        return tensor
    length = tensor.size(placement.dim)
    if isinstance(placement, Shard):
        own = torch.arange(length).split(-(-length // size))
        positions = own[rank] if rank < len(own) else own[0][:0]
    else:
        positions = placement.indices(length, size, rank)
    return tensor.index_select(placement.dim, positions)


@pytest.mark.parametrize("world_size", [1, 2, 3, 4, 8])
@pytest.mark.parametrize("length", [0, 1, 5, 16, 31, 1000])
def test_zigzag_pairs_early_and_late_chunks(length, world_size):
    chunks = torch.arange(length).tensor_split(2 * world_size)
    for rank in range(world_size):
        indices = ZigZagShard(1).indices(length, world_size, rank)
        assert indices.dtype == torch.int64
        assert indices.tolist() == [*chunks[rank].tolist(), *chunks[-1 - rank].tolist()]


def test_load_balanced_follows_its_table():
    placement = LoadBalancedShard(0, [[3, 0], [], [2, 1]], block_size=3)
    held = [placement.indices(10, 3, rank).tolist() for rank in range(3)]
    assert held == [[9, 0, 1, 2], [], [6, 7, 8, 3, 4, 5]]
    placement.indices(10, 3, 0).zero_()  # the caller's own copy
    assert placement.indices(10, 3, 0).tolist() == held[0]


def test_placements_are_values():
    def some():
        table = [[0, 3], [1, 2]]
        balanced = [(1, table), (2, table), (1, table, 64), (1, [[3, 0], [1, 2]])]
        return [ZigZagShard(1), ZigZagShard(2), *(LoadBalancedShard(*args) for args in balanced)]

    for (i, a), (j, b) in itertools.product(enumerate(some()), repeat=2):
        assert (a == b, a != b) == (i == j, i != j)
    for a, b in zip(some(), some(), strict=True):
        assert hash(a) == hash(b)
        assert pickle.loads(pickle.dumps(a)) == copy.deepcopy(a) == b
        assert a != Shard(a.dim) and Shard(a.dim) != a
        assert not (a.is_shard() or a.is_replicate() or a.is_partial())
    assert LoadBalancedShard(1, torch.tensor([[0, 3], [1, 2]])) == some()[2]
    assert_expected_inline(
        str(some()[1:3]),
        """[ZigZagShard(dim=2), LoadBalancedShard(dim=1, assignment=[[0, 3], [1, 2]], block_size=128)]""",
    )


def test_a_bad_assignment_names_its_fault():
    good = LoadBalancedShard(0, [[0], [1]], 4)
    faults = [
        message(ValueError, LoadBalancedShard, 0, [[0, 1], [1]]),
        message(ValueError, LoadBalancedShard, 0, [[0], [2]]),
        message(ValueError, LoadBalancedShard, 0, [[0], [-1]]),
        message(TypeError, LoadBalancedShard, 0, [0, 1]),
        message(TypeError, LoadBalancedShard, 0, torch.zeros(2, 1)),
        message(ValueError, LoadBalancedShard, 0, [[0]], 0),
        message(ValueError, good.indices, 8, 3, 0),
        message(ValueError, good.indices, 9, 2, 0),
        message(ValueError, good.indices, 4, 2, 0),
        message(ValueError, good.indices, 8, 2, 2),
    ]
    assert_expected_inline(
        "\n".join(faults),
        """\
assignment repeats block 1. List each block from 0 to the last exactly once.
assignment omits block 1. List each block from 0 to the last exactly once.
assignment holds the negative block -1. List each block from 0 to the last exactly once.
assignment must hold one list of integer block numbers for each rank, such as [[0, 3], [1, 2]], or be a 2-D integer tensor.
assignment must hold one list of integer block numbers for each rank, such as [[0, 3], [1, 2]], or be a 2-D integer tensor.
block_size must be at least 1, but is 0.
assignment lists blocks for 2 ranks, but there are 3. Give one list for each rank; a list may be empty.
assignment omits block 2: 9 tokens make 3 blocks of 4. List each of them once, or use ZigZagShard, which fits any length.
assignment lists 2 blocks: 4 tokens make 1 blocks of 4. List each of them once, or use ZigZagShard, which fits any length.
indices() needs seq_len >= 0 and 0 <= rank < world_size, but got seq_len=8, world_size=2, rank=2.""",
    )


@ranks(1, 2, 3, 8)
@pytest.mark.parametrize("length", [1, 5, 31])
def test_redistribute_between_any_two(mesh, length):
    x, weights = randn(3, length, 2).requires_grad_(), randn(3, length, 2, seed=1)
    kinds = [ZigZagShard(1), shuffled(1, length, mesh.size()), Shard(1), Replicate()]
    for source, target in itertools.product([*kinds, ZigZagShard(0)], repeat=2):
        before = distribute_tensor(x, mesh, [source])
        after = before.redistribute(mesh, [target])
        for tensor, placement in [(before, source), (after, target)]:
            assert isinstance(tensor, DTensor) and tensor.device_mesh == mesh
            assert (tensor.placements, tensor.shape) == ((placement,), x.shape)
            assert_matches(tensor.to_local(), expected_part(x, placement, mesh), 0)
            assert_matches(tensor.full_tensor(), x, 0)
        local_loss = (after.to_local() * expected_part(weights, target, mesh)).sum()
        (local_loss + (after.full_tensor() * weights).sum()).backward()
        assert isinstance(before.grad, DTensor) and before.grad.placements == (source,)
        assert_matches(before.grad, 2 * weights)


@ranks(1, 4)
@pytest.mark.parametrize("length", [1, 7, 16])
@pytest.mark.parametrize("give_shape", [True, False])
def test_from_local(mesh, length, give_shape):
    x = randn(2, length)
    for placement in [ZigZagShard(1), shuffled(1, length, mesh.size()), Shard(1)]:
        local = expected_part(x, placement, mesh).requires_grad_()
        sharded = from_local(local, mesh, [placement], shape=x.shape if give_shape else None)
        assert sharded.placements == (placement,)
        assert_matches(sharded, x, 0)
        sharded.full_tensor().square().sum().backward()
        assert_matches(local.grad, 2 * local)


@ranks(3)
def test_partial_gradients_and_other_dtypes(mesh):
    x = distribute_tensor(randn(7).requires_grad_(), mesh, [ZigZagShard(-1)])
    (x.full_tensor(grad_placements=[Partial()]).sum() * (mesh.get_local_rank() + 1)).backward()
    assert_matches(x.grad, torch.full((7,), 6.0, dtype=torch.float64))
    for dtype in (torch.bool, torch.int16, torch.bfloat16, torch.complex64):
        values = (randn(2, 7) * 3).round().to(dtype)
        assert torch.equal(distribute_tensor(values, mesh, [ZigZagShard(1)]).full_tensor(), values)


@ranks(3)
def test_src_data_rank(mesh):
    rank = mesh.get_local_rank()
    own = torch.full((6,), rank)
    for source, expected in [(0, [0] * 6), (2, [2] * 6), (None, [0, 1, 2, 2, 1, 0])]:
        x = distribute_tensor(own, mesh, [ZigZagShard(0)], src_data_rank=source)
        assert x.full_tensor().tolist() == expected


def test_only_what_changes_owner_travels(monkeypatch):
    sent, exchange = [], dist.all_to_all_single

    def counting(received, message, *args, **kwargs):
        sent.append(message.nbytes)
        return exchange(received, message, *args, **kwargs)

    def bytes_moved(source, target):
        def run(mesh):
            x = distribute_tensor(torch.zeros(8), mesh, [source], src_data_rank=None)
            x.redistribute(mesh, [target])

        sent.clear()
        on_threads(2, run)
        return sent

    monkeypatch.setattr(dist, "all_to_all_single", counting)
    assert bytes_moved(ZigZagShard(0), Shard(0)) == [2 * 4, 2 * 4]
    assert sorted(bytes_moved(Shard(0), LoadBalancedShard(0, [[0, 1, 2], [3]], 2))) == [0, 2 * 4]
    assert bytes_moved(ZigZagShard(0), LoadBalancedShard(0, [[3, 0], [2, 1]], 2)) == []
    assert bytes_moved(Replicate(), ZigZagShard(0)) == []


@ranks(2)
def test_a_slice_reports_the_positions_it_holds(mesh):
    x = distribute_tensor(torch.arange(10), mesh, [ZigZagShard(0)])[3:]
    (placement,) = x.placements
    assert (placement.indices(7, 2, mesh.get_local_rank()) + 3).tolist() == x.to_local().tolist()
    assert pickle.loads(pickle.dumps(placement)) == placement
    assert from_local(x.to_local(), mesh, [placement]).full_tensor().tolist() == [*range(3, 10)]


@ranks(2)
@pytest.mark.parametrize("placement", [ZigZagShard(0), LoadBalancedShard(0, [[1], [0]], 4)])
def test_stock_code_never_reads_our_placement_as_a_shard(mesh, placement):
    x = randn(8, 2)
    replicated, plain_shard = (
        stock.distribute_tensor(x, mesh, [p]) for p in (Replicate(), Shard(0))
    )

    def leaked():
        return DTensor.from_local(x[:4], mesh, [placement], shape=x.shape, stride=x.stride())

    for use in (
        lambda: stock.distribute_tensor(x, mesh, [placement]),
        lambda: DTensor.from_local(x[:4], mesh, [placement]),
        lambda: replicated.redistribute(mesh, [placement]),
        lambda: plain_shard.redistribute(mesh, [placement]),
        lambda: leaked().full_tensor(),
        lambda: leaked().redistribute(mesh, [Shard(0)]),
        lambda: leaked().sum(0).full_tensor(),
        lambda: leaked().cumsum(0).full_tensor(),
        lambda: stock.zeros(8, 2, device_mesh=mesh, placements=[placement]).full_tensor(),
    ):
        with pytest.raises(Exception):  # noqa: B017  (torch's own, which vary by version)
            use()
    ours = distribute_tensor(x, mesh, [placement])
    with pytest.raises(TypeError, match=r"Redistribute the tensor to Shard\(0\)"):
        ours.__create_write_items__("x", ours)
    with pytest.raises(TypeError, match="full_tensor"):
        pickle.dumps(ours)


def test_bad_input_names_its_cause():
    def run(mesh):
        x, grid = randn(4, 8), init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "cp"))
        uneven = x[:, : 1 + mesh.get_local_rank()]
        faults = [
            message(ValueError, distribute_tensor, x, grid, [Replicate(), ZigZagShard(1)]),
            message(ValueError, distribute_tensor, x, mesh, [ZigZagShard(2)]),
            message(TypeError, distribute_tensor, x, mesh, ZigZagShard(1)),
            message(ValueError, distribute_tensor, x, mesh, [ZigZagShard(1)], src_data_rank=4),
            message(ValueError, from_local, uneven, mesh, [ZigZagShard(1)]),
        ]
        return "\n".join(faults)

    messages = on_threads(4, run)
    assert len(set(messages)) == 1
    assert_expected_inline(
        messages[0],
        """\
The mesh must have one dimension, but has 2. Slice out the one for context parallelism, as in mesh["cp"].
ZigZagShard(dim=2) is out of range for a tensor of 2 dimensions. Give it the number of the sequence dimension.
placements must be a sequence, as in [ZigZagShard(dim=1)].
src_data_rank=4 is not a rank of this mesh. Pass one from 0 to 3, or None to keep each rank's own values.
Rank 0 has a shard of shape (4, 1), but ZigZagShard(dim=1) gives it (4, 3) of (4, 10). Cut each shard at the positions of `placement.indices`, and keep its other dimensions the same on all ranks.""",
    )
