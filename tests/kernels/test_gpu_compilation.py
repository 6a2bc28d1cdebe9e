"""Every Triton kernel, ours and Inductor's, compiles for GPUs that are not here."""

import re
import subprocess
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import create_block_mask

from dtensor_cp import (
    ZigZagShard,
    all_reduce_state,
    attention,
    distribute_tensor,
    masks,
    merge_states,
    tree_decode,
)
from dtensor_cp._compat import flash
from dtensor_cp._kernels import flex as flex_backend
from dtensor_cp._kernels.triton import launching
from dtensor_cp.masks._causal import Causal
from tests.attention.test_score_mod_functions import Clipped, Scaled
from tests.helpers import stand_ins
from tests.helpers.harness import on_threads, randn
from tests.helpers.stand_ins import HOPPER, INTERPRETED, gpu

triton = pytest.importorskip("triton")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(INTERPRETED or torch.cuda.is_available(), reason="for machines with no GPU"),
    pytest.mark.parametrize("capability", [80, 90, 100]),
]
SHARED_MEMORY = 99 * 1024  # the least that such a GPU gives a block


@pytest.fixture
def driver(monkeypatch, tmp_path, capability):
    from triton.backends.compiler import GPUTarget

    fake = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
    )
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(stand_ins, "_gradients", lambda _, *tensors: tensors[:3])  # no kernel runs
    monkeypatch.setattr(triton.runtime.driver, "_active", fake)


def spilled_bytes(kernel, folder):
    from triton.backends.nvidia.compiler import get_ptxas

    arch = re.search(r"\.target (\w+)", kernel.asm["ptx"])[1]
    (folder / "kernel.ptx").write_text(kernel.asm["ptx"])
    ptxas = get_ptxas(kernel.metadata.target.arch).path
    command = [ptxas, "-v", f"-arch={arch}", "kernel.ptx"]
    report = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    return int(re.search(r"(\d+) bytes spill stores", report)[1])


def step(mask, dtype, head_dim, ranks=2, length=300, **options):
    def run(mesh):
        inputs = (randn(1, length, h, head_dim, dtype=dtype).transpose(1, 2) for h in (12, 3, 3))
        leaves = [distribute_tensor(t, mesh, [ZigZagShard(2)]).requires_grad_() for t in inputs]
        state = attention(*leaves, mask, **options)
        sum(t.sum() for t in (state if options.get("return_lse") else [state])).backward()

    on_threads(ranks, run)


def compile_decoding(q, k, mesh):
    for sinks in (None, q[0, :, 0, 0]):
        tree_decode(q, k, k, mesh, sinks=sinks)
    all_reduce_state(q.clone(), q[..., 0].float(), mesh)


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_ours(driver, tmp_path, capability, dtype, head_dim):
    compiled, lock = {}, threading.Lock()

    def compile_only(name, grid, *args, **constants):
        with lock:
            kernel = launching.kernel(name).warmup(
                *args, grid=grid, enable_fp_fusion=True, **constants
            )
        compiled[kernel.hash] = name, kernel

    def like(*numbers):
        return lambda *args, **_: [torch.empty_like(args[i]) for i in numbers]

    with (
        gpu(HOPPER),
        mock.patch.object(launching, "launch", compile_only),
        mock.patch.object(launching, "processors", lambda _: 132),
        mock.patch.object(
            flash, "varlen_flash", lambda q, *_, **__: (q, q[..., 0].T.float(), 0, 0, 0)
        ),
        mock.patch.object(flash, "varlen_flash_backward", like(1, 2, 3)),
    ):
        step(masks.documents([100, 200]), torch.bfloat16, head_dim, ranks=4, strategy="hybrid:2")
        step(masks.sliding_window(50), torch.float16, head_dim, strategy="sparse")
        step(None, dtype, head_dim, ranks=3, strategy="all_gather", return_lse=True)
        q, k = randn(2, 8, 1, head_dim, dtype=dtype), randn(2, 2, 60000, head_dim, dtype=dtype)
        tree_decode(q, k, k)
        tree_decode(q.expand(-1, -1, 9, -1), k, k, softcap=5.0)
        on_threads(3, lambda mesh: compile_decoding(q, k, mesh))
        merge_states([q, q], [q[..., 0].float()] * 2)

    assert len({name for name, _ in compiled.values()}) == 8
    assert max(kernel.metadata.shared for _, kernel in compiled.values()) <= SHARED_MEMORY
    assert not [(n, size) for n, k in compiled.values() if (size := spilled_bytes(k, tmp_path))]


def flex_cases():
    slopes, holes = randn(12, dtype=torch.float32), randn(300, 300) > 0
    blocks = create_block_mask(lambda b, h, i, j: holes[i, j], None, None, 300, 300, "cpu", 32)
    return {
        "capped ALiBi": (
            masks.documents([100, 200]),
            {"score_mod": lambda s, b, h, i, j: 30 * torch.tanh(s / 30) - slopes[h] * (i - j)},
        ),
        "custom function": (
            masks.causal(),
            {"score_mod": lambda s, b, h, i, j: Scaled.apply(Clipped.apply(s), 2, slopes[h])},
        ),
        "BlockMask": (blocks, {"return_lse": True}),
        "additive": (randn(300, 300, dtype=torch.bfloat16), {}),
        "two runs": ((masks.sliding_window(9) | Causal(-99)) & masks.documents([20, 280]), {}),
    }


@pytest.mark.skipif(not torch.version.cuda, reason="fake CUDA tensors need torch's CUDA build")
@pytest.mark.parametrize(
    ("case", "head_dim"), [*((c, 128) for c in flex_cases()), ("two runs", 192)]
)
def test_inductors(driver, capability, case, head_dim):
    calls = {}

    def noting(variant):
        return lambda *groups: variant.attend(*calls.setdefault(variant, groups))

    mask, options = flex_cases()[case]
    with (
        gpu(HOPPER),
        mock.patch.object(launching, "launch", lambda *_, **__: None),
        mock.patch.object(flex_backend, "_compiled", noting),
    ):
        step(mask, torch.bfloat16, head_dim, ranks=1, **options)
    assert len(calls) == 2
    for variant, groups in calls.items():
        kernels = inductor_kernels(variant, groups, capability)
        assert sum("triton_tem_" in name for name in kernels) == 1 and len(kernels) <= 4


def inductor_kernels(variant, groups, capability):
    """Compiles, but loads nothing. It gives the names of the kernels."""
    from torch._dynamo.device_interface import CudaInterface
    from torch._inductor import config
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.codecache import PyCodeCache
    from torch._inductor.compile_fx import compile_fx
    from torch._inductor.runtime import triton_helpers
    from torch._inductor.runtime.hints import DeviceProperties
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    names, major = [], capability // 10
    DeviceProperties.create.__func__.cache_clear()

    def compile_only(self, name, source, device_str="cuda"):
        kernel = getattr(PyCodeCache.load(source), name)
        kernel.precompile(warm_cache_only=True)
        needed = min(
            result.kernel.metadata.shared
            if hasattr(result.kernel, "metadata")
            else result.kernel.shared
            for result in kernel.compile_results
        )
        assert needed <= (163 if capability == 80 else 227) * 1024
        names.append(name)

    properties = SimpleNamespace(
        name="GPU", major=major, minor=0, multi_processor_count=132, warp_size=32, gcnArchName="",
        regs_per_multiprocessor=65536, max_threads_per_multi_processor=2048,
        max_threads_per_block=1024, total_memory=2**36, L2_cache_size=2**25,
    )  # fmt: skip
    mode = FakeTensorMode(shape_env=ShapeEnv(duck_shape=False))
    real = [tensor for group in groups for tensor in group]
    shapes = [shape_of(mode.from_tensor(t, static_shapes=False), t) for t in real]

    def flat(*tensors):
        rest = iter(tensors)
        return variant.attend(*([next(rest) for _ in group] for group in groups))

    # Autograd, which finds the score_mod's derivative, does not run on fake CUDA tensors.
    with mode:
        on_host, on_gpu = (
            [
                torch.empty(s, dtype=t.dtype, device=device)
                for s, t in zip(shapes, real, strict=True)
            ]
            for device in ("cpu", "cuda")
        )
        graph = make_fx(flat)(*on_host)
    for part in graph.modules():
        for node in part.graph.nodes:
            if "device" in node.kwargs:
                node.update_kwarg("device", on_gpu[0].device)
        part.recompile()
    with (
        mock.patch.object(torch.cuda, "get_device_properties", lambda *_: properties),
        mock.patch.object(CudaInterface, "get_device_properties", lambda *_: properties),
        mock.patch.object(CudaInterface.Worker, "get_device_properties", lambda *_: properties),
        mock.patch.object(torch.cuda, "get_device_capability", lambda *_: (major, 0)),
        mock.patch.object(CudaInterface, "is_bf16_supported", lambda *_, **__: True),
        mock.patch.object(triton_helpers, "set_driver_to_gpu", lambda: None),
        mock.patch.object(torch.cuda, "current_device", lambda: 0),
        mock.patch.object(torch.utils._triton, "has_triton", lambda: True),
        mock.patch("torch._inductor.scheduler.has_triton", lambda: True),
        mock.patch.object(AsyncCompile, "triton", compile_only),
        config.patch(
            compile_threads=1, joint_graph_constant_folding=False, force_disable_caches=True
        ),
    ):
        compile_fx(graph, on_gpu)
    return names


def shape_of(fake, real):
    dynamic = getattr(real, "_dynamo_weak_dynamic_indices", ())
    return [(fake if dim in dynamic else real).size(dim) for dim in range(real.ndim)]
