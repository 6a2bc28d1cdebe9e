"""The whole path on a GPU. Threaded ranks share one device; NCCL needs a device for each rank."""

import copy

import pytest
import torch
from harness import ProcessTest, assert_matches, assert_same_gradients, on_threads, randn, whole
from models import Block, dense_attention, initialized
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.functional import scaled_dot_product_attention as sdpa

from dtensor_cp import ContextParallel, ZigZagShard, attention, distribute_tensor, masks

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


def test_once_its_plan_is_cached_a_step_never_waits_for_the_device():
    def run(mesh):
        model = initialized(Block(rotary=False), torch.bfloat16).cuda()
        parallelize_module(model, mesh, ContextParallel(check_ranks=False))
        x = randn(2, 1000, 16, dtype=torch.bfloat16).cuda()
        for next_mode in ("error", "default"):
            model(x).square().mean().backward()
            torch.distributed.all_reduce(x.new_zeros(1))  # the mode is shared by the threads
            torch.cuda.set_sync_debug_mode(next_mode)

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
