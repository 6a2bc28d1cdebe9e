"""The whole path on a GPU. Threaded ranks share one device; NCCL needs a device for each rank."""

import copy

import pytest
import torch
from harness import ProcessTest, assert_matches, assert_same_gradients, on_threads, randn, whole
from models import Block, initialized
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.functional import scaled_dot_product_attention as sdpa

from dtensor_cp import ContextParallel, ZigZagShard, distribute_tensor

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


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
class TestNccl(ProcessTest):
    world_size = 2

    @classmethod
    def backend_str(cls, *device):
        return "nccl"

    def test_block(self):
        torch.cuda.set_device(self.rank)
        check_block(init_device_mesh("cuda", (2,)))
