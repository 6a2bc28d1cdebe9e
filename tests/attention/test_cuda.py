"""The whole path on a GPU. Threaded ranks share one device; NCCL needs a device for each rank."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.testing._internal.distributed.fake_pg import FakeStore

from dtensor_cp import (
    ContextParallel,
    ZigZagShard,
    all_reduce_state,
    attention,
    distribute_tensor,
    masks,
    tree_decode,
)
from dtensor_cp._attention import work
from dtensor_cp._checks import checksums
from dtensor_cp._checks.generators import torch_generator
from dtensor_cp._core.collectives import Ranks
from tests.helpers.harness import (
    ProcessTest,
    assert_matches,
    assert_same_gradients,
    on_threads,
    randint,
    randn,
    whole,
)
from tests.helpers.models import Block, dense_attention, initialized

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def check_block(mesh):
    reference = initialized(Block(rotary=False), torch.float32).cuda()
    model = parallelize_module(copy.deepcopy(reference), mesh, ContextParallel())
    for length in (1, 5, 31, 1000):
        x = randn(2, length, 16, dtype=torch.float32).cuda()
        outputs = [module(x) for module in (model, reference)]
        for out in outputs:
            out.square().mean().backward()
        assert_matches(*outputs)
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("world_size", [1, 3])
def test_block(world_size):
    on_threads(world_size, check_block, "cuda")


@pytest.mark.parametrize("world_size", [2, 8])
@pytest.mark.parametrize("masked", [False, True])
def test_bf16_is_within_twice_the_error_of_one_device(world_size, masked):
    inputs = [randn(1, 4, 4099, 64, seed=i, dtype=torch.bfloat16).cuda() for i in range(4)]
    mask = torch.ones(4099, 4099, dtype=torch.bool, device="cuda").tril().triu(-700)

    def results(q, k, v, grad_out):
        q, k, v = (t.detach().requires_grad_() for t in (q, k, v))
        out = sdpa(q, k, v, mask) if masked else sdpa(q, k, v, is_causal=True)
        return [whole(t) for t in (out, *torch.autograd.grad(out, (q, k, v), grad_out))]

    exact, single = results(*(t.double() for t in inputs)), results(*inputs)

    def run(mesh):
        ours = results(*(distribute_tensor(t, mesh, [ZigZagShard(2)]) for t in inputs))
        for got, one_device, truth in zip(ours, single, exact, strict=True):
            assert (got - truth).abs().max() <= 2 * (one_device - truth).abs().max()

    on_threads(world_size, run, "cuda")


@pytest.mark.parametrize("strategy", ["auto", "sparse", "ring", "all_gather", "ulysses", "hybrid"])
def test_each_strategy_on_packed_documents(strategy):
    lengths = [700, 1, 31, 90, 1200, 26]
    visible = torch.block_diag(*(torch.ones(n, n) for n in lengths)).tril().bool().cuda()
    shapes = [(2, heads, sum(lengths), 64) for heads in (9, 3, 3, 9)]
    inputs = [randn(*shape, seed=i, dtype=torch.float16).cuda() for i, shape in enumerate(shapes)]

    def results(attend, q, k, v, grad_out):
        leaves = [t.detach().requires_grad_() for t in (q, k, v)]
        out = attend(*leaves)
        return [whole(t) for t in (out, *torch.autograd.grad(out, leaves, grad_out))]

    exact = results(lambda *t: dense_attention(*t, visible)[0], *(t.double() for t in inputs))
    single = results(lambda *t: sdpa(*t, visible, enable_gqa=True), *inputs)

    def run(mesh):
        sharded = (distribute_tensor(t, mesh, [ZigZagShard(2)]) for t in inputs)
        ours = results(
            lambda *t: attention(*t, masks.documents(lengths), strategy=strategy), *sharded
        )
        for got, one_device, truth in zip(ours, single, exact, strict=True):
            assert (got - truth).abs().max() <= 2 * (one_device - truth).abs().max()

    on_threads(4, run, "cuda")


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(64, 512), nn.Linear(256, 64)

    def forward(self, ids, labels, mask, capped):
        q, k, v = self.embedding(ids).unflatten(-1, (8, 64)).transpose(1, 2).split([4, 2, 2], 1)
        cap = (lambda s, b, h, i, j: 20 * torch.tanh(s / 20)) if capped else None
        logits = self.head(attention(q, k, v, mask, score_mod=cap).transpose(1, 2).flatten(2))
        return F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())


def packed_step(mesh, capped, **options):
    """A model, a function that runs one step, and its inputs."""
    model = initialized(Packed(), torch.bfloat16).cuda()
    parallelize_module(model, mesh, ContextParallel(strategy="sparse", **options))
    ids, mask = randint(64, 2, 2048).cuda(), masks.documents([700, 1, 31, 90, 1200, 26])

    def step():
        loss = model(ids, ids, mask, capped)
        loss.backward()
        return loss.detach()

    return model, step, ids


@pytest.mark.parametrize("capped", [False, True])
def test_once_its_plan_is_cached_a_step_never_waits_for_the_device(capped):
    def run(mesh):
        _, step, ids = packed_step(mesh, capped)
        for next_mode in ("error", "default"):
            step()
            dist.all_reduce(ids.new_zeros(1))  # the mode is shared by the threads
            torch.cuda.set_sync_debug_mode(next_mode)
            dist.all_reduce(ids.new_zeros(1))

    try:
        on_threads(2, run, "cuda")
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("capped", [False, True])
def test_a_step_is_captured_in_a_cuda_graph(monkeypatch, capped):
    """One rank of two, whose messages all come back as halves."""

    def all_to_all_single(received, sent, *args, **kwargs):
        received.fill_(0.5)
        return SimpleNamespace(wait=lambda: None)

    monkeypatch.setattr(dist, "all_to_all_single", all_to_all_single)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        torch.manual_seed(0)
        model, step, ids = packed_step(init_device_mesh("cuda", (2,)), capped)
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            step()
        model.zero_grad()
        with torch.cuda.graph(graph, stream=stream):
            loss = step()
        work._work.cache_clear()  # the graph must keep what it reads
        torch.cuda.empty_cache()
        ids.copy_(randint(64, 2, 2048, seed=1))
        graph.replay()
        replayed = [t.clone() for t in (loss, model.head.weight.grad, model.embedding.weight.grad)]
        model.zero_grad()
        eager = step(), model.head.weight.grad, model.embedding.weight.grad
        torch.testing.assert_close(replayed, list(eager))
    finally:
        dist.destroy_process_group()


def test_the_check_of_the_ranks_is_captured_too(monkeypatch):
    """One process answers for both ranks."""
    monkeypatch.setattr(dist, "all_to_all_single", lambda received, sent, **_: received.copy_(sent))
    ids, graph = randint(64, 2, 99).cuda(), torch.cuda.CUDAGraph()
    generator = torch_generator(ids.device)
    before = generator.digest(), checksums.checksum(ids)
    with torch.cuda.graph(graph):
        assert generator.digest() == before[0]
        comparison = checksums.Comparison({"ids": ids}, Ranks(None, 0, 2))
        comparison.take_first_ranks_values()
        assert not comparison.differing()
    graph.replay()
    torch.cuda.synchronize()


def test_ranks_with_other_ids_all_raise_before_backward():
    def run(mesh):
        _, step, ids = packed_step(mesh, capped=False)
        step()
        own = ids[1, 7].fill_(dist.get_rank()).clone()
        with pytest.raises(ValueError, match="Ranks disagree: ids differs"):
            step()
        assert ids[1, 7] == own

    on_threads(2, run, "cuda")


def test_thousands_of_single_tokens_take_little_memory():
    lengths = [1] * 16384 + [2] * 2048
    q, k, v = (
        torch.randn(1, sum(lengths), h, 128, device="cuda", dtype=torch.bfloat16)
        .transpose(1, 2)
        .requires_grad_()
        for h in (32, 8, 8)
    )
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    out = attention(q, k, v, masks.documents(lengths))
    torch.autograd.grad(out, (q, k, v), out)
    assert torch.cuda.max_memory_allocated() - before < 16 * q.nbytes
    assert torch.equal(out[:, ::4, :16384], v[:, :, :16384])


@pytest.mark.parametrize("queries", [1, 3])
def test_decoding_never_waits_for_the_device(queries):
    q, k = (
        torch.randn(2, *sizes, 128, device="cuda").bfloat16() for sizes in ((8, queries), (2, 900))
    )

    def run(mesh):
        for next_mode in ("error", "default"):
            out = tree_decode(q, k, k, mesh, lengths=[900, 5], window=300)
            all_reduce_state(out, out[..., 0].float(), mesh)
            dist.all_reduce(q.new_zeros(1))  # the mode is shared by the threads
            torch.cuda.set_sync_debug_mode(next_mode)
            dist.all_reduce(q.new_zeros(1))

    try:
        on_threads(2, run, "cuda")
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
class TestNccl(ProcessTest):
    world_size = 2

    @classmethod
    def backend_str(cls, *device):
        return "nccl"

    def test_block(self):
        torch.cuda.set_device(self.rank)
        check_block(init_device_mesh("cuda", (2,)))
