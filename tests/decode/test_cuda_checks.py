"""The checks of decoding on a GPU, where the host may not wait, and NCCL ranks that are stuck."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

from dtensor_cp import ShardedKVCache, all_reduce_state, distribute_tensor, tree_decode
from dtensor_cp._kernels.triton import launching
from tests.helpers.decode_cases import attended
from tests.helpers.harness import ProcessTest, on_threads, randn

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["Triton", "plain ops"])
def inputs(request, monkeypatch):
    if request.param == "plain ops":
        monkeypatch.setattr(launching, "runs_on", lambda tensor: False)
    shapes = (2, 8, 1, 128), (2, 2, 300, 128), (8,)
    return [randn(*shape, seed=i, dtype=torch.bfloat16).cuda() for i, shape in enumerate(shapes)]


def assert_near(out, expected):
    torch.testing.assert_close(out.double(), expected, rtol=2**-6, atol=2**-8)


@pytest.mark.parametrize("world_size", [2, 5])
def test_another_query_gives_nan_and_then_an_error(inputs, world_size):
    q, k, _ = inputs

    def run(mesh):
        own = q * (1 + 2**-7 * (dist.get_rank() % 2))  # rounding
        assert_near(tree_decode(q, k, k, mesh), attended(q, k, k))
        assert tree_decode(own, k, k, mesh).isfinite().all()
        own[1, 3] = q[1, 3 + (dist.get_rank() == 1)]
        out = tree_decode(own, k, k, mesh)
        assert out[1, 3].isnan().all() and out.isnan().sum() == 128
        with pytest.raises(RuntimeError, match="earlier call, which gave NaN: q differs"):
            tree_decode(q, k, k, mesh)

    on_threads(world_size, run, "cuda")


def test_other_dtypes_give_nan_and_then_an_error(inputs):
    def run(mesh):
        out = inputs[0].to((torch.float16, torch.bfloat16)[dist.get_rank()], copy=True)
        lse = out[..., 0].float()
        all_reduce_state(out, lse, mesh)
        assert out.isnan().all() and lse.isnan().all()
        with pytest.raises(RuntimeError, match=r"the dtype of out is torch\.bfloat16"):
            all_reduce_state(out, lse, mesh)

    on_threads(2, run, "cuda")


def test_a_step_with_a_cache_never_waits_for_the_device(inputs):
    q, k, sinks = inputs
    real = torch.ones(2, 300, dtype=torch.bool, device="cuda")

    def run(mesh):
        cache = ShardedKVCache(mesh)
        cache.append(k, k)
        for next_mode in ("error", "default"):
            out = cache.attend(q, sinks=sinks, attention_mask=real)
            dist.all_reduce(q.new_zeros(1))  # the mode is shared by the threads
            torch.cuda.set_sync_debug_mode(next_mode)
            dist.all_reduce(q.new_zeros(1))
        return out

    try:
        outs = on_threads(2, run, "cuda")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_near(outs[0], attended(q, k, k, sinks=sinks.double()))


def test_a_captured_step_is_checked_in_each_replay(inputs, monkeypatch):
    """Rank 0 captures. Its peer's message is a copy of its own, with a float that can be spoilt."""
    q, k, sinks = inputs
    factor = torch.ones((), device="cuda")

    def all_to_all_single(received, sent, *_):
        received.copy_(sent)
        received.view(2, -1).view(torch.float32)[1, 1].mul_(factor)  # the first query's norm

    def capture(mesh):
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph, stream=stream):
            out = tree_decode(q, k, k, mesh, sinks=sinks)
        q.copy_(q.flip(1))
        graph.replay()
        assert_near(out, attended(q, *[torch.cat([k, k], 2)] * 2, sinks=sinks.double()))
        factor.fill_(2)
        graph.replay()
        assert out[0, 0].isnan().all() and out.isnan().sum() == 128
        with pytest.raises(RuntimeError, match="earlier call, which gave NaN: q differs"):
            tree_decode(q, k, k, mesh, sinks=sinks)

    def warm_up(mesh):
        tree_decode(q, k, k, mesh, sinks=sinks)
        dist.all_reduce(q.new_zeros(1))
        return capture(mesh) if dist.get_rank() == 0 else None

    monkeypatch.setattr(dist, "all_to_all_single", all_to_all_single)
    on_threads(2, warm_up, "cuda")


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
class TestNccl(ProcessTest):
    world_size = 2

    @classmethod
    def backend_str(cls, *device):
        return "nccl"

    def test_a_metric_on_one_rank(self):
        torch.cuda.set_device(self.rank)
        mesh = DeviceMesh.from_group(dist.new_group(), "cuda")
        x = distribute_tensor(randn(1, 12, 16).cuda(), mesh, [Shard(1)])
        with pytest.raises(RuntimeError, match=r"(?s)different collectives.*x.mean\(\)"):
            if self.rank == 0:
                x.mean().item()
            x.full_tensor().cpu()
