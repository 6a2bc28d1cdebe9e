"""Attention's speed as a share of ideal: the single-device fused kernel divided by the ranks.

    OMP_NUM_THREADS=1 python benchmarks/attention.py [CASE ...] [--nproc N] [--repeats N]

Each result is checked before it is timed. Rivals take turns within each repeat, a time is that of
the slowest rank, and the table gives the median ratio, the ratio of the best times, and the range.
The single device is rank 0, while the others sleep.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor
from torch.distributed.tensor import Placement
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention as sdpa

from dtensor_cp import LoadBalancedShard, ZigZagShard, attention, distribute_tensor, masks
from dtensor_cp._cli.job import Job
from dtensor_cp._cli.launcher import launch

PACKED = [2900, 310, 1450, 95, 780, 1210, 400, 1047]
Row = tuple[str, ...]


def seconds(job: Job, work: Callable[[], Any], alone: bool = False) -> float:
    def timed() -> float:
        start = time.perf_counter()
        work()
        if job.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    job.barrier()
    return job.largest((job.alone(timed) or 0) if alone else timed())


def compared(name: str, rival: str, pairs: list[tuple[float, float]], scale: float = 1) -> Row:
    ours, theirs = zip(*pairs, strict=True)
    ratios = [rival_s / own_s * scale for own_s, rival_s in pairs]
    figures = median(ours), median(theirs), median(ratios), min(theirs) / min(ours) * scale
    return name, rival, *(f"{x:.3f}" for x in figures), f"{min(ratios):.2f} to {max(ratios):.2f}"


def inputs(job: Job, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> list[Tensor]:
    """q, k, v and the output's gradient."""
    torch.manual_seed(0)
    return [torch.randn(shape).to(job.device, dtype) for _ in range(4)]


def step(
    attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, grad: Tensor
) -> list[Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
    out = attend(*leaves)
    return [out, *torch.autograd.grad(out, leaves, grad)]


def by_document(lengths: list[int], tensors: list[Tensor]) -> Callable[[], list[list[Tensor]]]:
    """Causal SDPA for each document. Cutting them out is not timed."""
    if tensors[0].device.type == "cpu":  # where fp32 is far faster than half precision
        tensors = [tensor.float() for tensor in tensors]
    parts = [[part.contiguous() for part in t.split(lengths, 2)] for t in tensors]
    return lambda: [step(partial(sdpa, is_causal=True), *one) for one in zip(*parts, strict=True)]


def check(actual: Any, expected: Tensor, tolerance: float) -> None:
    actual = actual.full_tensor() if hasattr(actual, "full_tensor") else actual
    limit = tolerance * float(expected.detach().abs().max())
    torch.testing.assert_close(actual.to(expected.dtype), expected, rtol=0, atol=limit)


def against_ideal(
    job: Job,
    repeats: int,
    name: str,
    lengths: list[int],
    placement: Placement,
    attend: Callable[..., Tensor],
    tensors: list[Tensor] | None = None,
    whole_keys: bool = False,
) -> list[Row]:
    tensors = tensors or inputs(job, (1, 4, sum(lengths), 64))
    sharded = [distribute_tensor(t, job.mesh, [placement], src_data_rank=None) for t in tensors]
    if whole_keys:
        sharded[1:3] = tensors[1:3]
    ours, single = partial(step, attend, *sharded), by_document(lengths, tensors)
    for actual, parts in zip(ours(), zip(*single(), strict=True), strict=True):
        check(actual, torch.cat(parts, 2), 1e-5 if actual.dtype == torch.float32 else 2e-3)
    # A control: what the machine gives a perfect split that sends nothing, with all ranks busy.
    split = by_document(lengths, [t.chunk(job.size, 1)[job.rank] for t in tensors])
    runs = [
        (seconds(job, ours), seconds(job, single, alone=True), seconds(job, split))
        for _ in range(repeats)
    ]
    return [
        compared(name, "ideal", [(own, alone) for own, alone, _ in runs], 1 / job.size),
        compared(name, "split by heads", [(own, control) for own, _, control in runs]),
    ]


def causal(job: Job, repeats: int) -> list[Row]:
    attend = partial(sdpa, is_causal=True)
    return against_ideal(job, repeats, "causal", [8192], ZigZagShard(2), attend)


def packed(job: Job, repeats: int) -> list[Row]:
    mask = masks.documents(PACKED)
    placement = LoadBalancedShard.for_mask(2, mask, 8192, job.size)
    blocks = create_block_mask(mask, None, None, 8192, 8192, job.device)
    calls = {
        "packed": partial(attention, mask=mask),
        "packed, as a BlockMask": partial(flex_attention, block_mask=blocks),
    }
    return [
        row
        for name, f in calls.items()
        for row in against_ideal(job, repeats, name, PACKED, placement, f)
    ]


def torch_flex(job: Job, repeats: int) -> list[Row]:
    """Forward only, which is all that torch's context-parallel flex path runs on a CPU."""
    from torch.distributed.tensor.experimental._context_parallel import _attention as theirs
    from torch.distributed.tensor.experimental._context_parallel import _load_balancer as balancers
    from torch.distributed.tensor.parallel import parallelize_module

    mask, (q, k, v, _) = masks.documents(PACKED), inputs(job, (1, 4, 8192, 64))
    numbers = torch.arange(len(PACKED)).repeat_interleave(torch.tensor(PACKED)).to(job.device)

    def mask_mod(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (numbers[i] == numbers[j]) & (j <= i)

    class Flex(torch.nn.Module):
        forward = staticmethod(torch.compile(flex_attention, dynamic=False))

    style = theirs._ContextParallel(2, theirs._ContextParallel.AttentionType.FLEX)
    module = parallelize_module(Flex(), job.mesh, style)
    blocks = create_block_mask(mask_mod, 1, 1, 8192, 8192, job.device)
    expected = torch.cat([out[0] for out in by_document(PACKED, [q, k, v, q])()], 2).detach()
    settings = {
        "none": None,
        "head-tail": balancers._HeadTailLoadBalancer(8192, job.size, job.device),
        "PTRR": balancers._PTRRLoadBalancer(blocks, job.size),
    }
    rivals = {}
    for name, balancer in settings.items():
        *local, wanted, local_blocks = theirs._context_parallel_shard(
            job.mesh, [q, k, v, expected, blocks], [2] * 5, balancer
        )
        rivals[name] = partial(module, *(t.contiguous() for t in local), block_mask=local_blocks)
        check(rivals[name](), wanted, 1e-5)

    placement = LoadBalancedShard.for_mask(2, mask, 8192, job.size)
    sharded = [distribute_tensor(t, job.mesh, [placement]) for t in (q, k, v)]
    calls = {
        "packed, forward": partial(attention, *sharded, mask),
        "packed, forward, as a BlockMask": partial(flex_attention, *sharded, block_mask=blocks),
    }
    for call in calls.values():
        check(call(), expected, 1e-5)
    everyone = {**calls, **rivals}
    runs = [{name: seconds(job, f) for name, f in everyone.items()} for _ in range(repeats)]
    best = min(rivals, key=lambda name: median(run[name] for run in runs))
    return [
        compared(name, f"torch flex, {best}", [(run[name], run[best]) for run in runs])
        for name in calls
    ]


def whole_keys(job: Job, repeats: int) -> list[Row]:
    """12 documents, B=16, H=16, fp16: Q under a given table, K and V on every rank."""
    cuts = torch.randperm(4095, generator=torch.Generator().manual_seed(0))[:11].sort().values + 1
    lengths = torch.tensor([0, *cuts, 4096]).diff().tolist()
    table = [list(range(rank, 32, job.size)) for rank in range(job.size)]
    attend = partial(attention, mask=masks.documents(lengths))
    tensors, placement = inputs(job, (16, 16, 4096, 64), torch.float16), LoadBalancedShard(2, table)
    return against_ideal(job, repeats, "whole K/V", lengths, placement, attend, tensors, True)


CASES = {case.__name__: case for case in (causal, packed, torch_flex, whole_keys)}


def run(names: list[str], repeats: int, job: Job) -> str:
    rows = [row for name in names for row in CASES[name](job, repeats)]
    table = tabulate(
        rows,
        ["case", "against", "ours, s", "rival, s", "ratio", "of bests", "range"],
        disable_numparse=True,
    )
    setup = f"{job.size} ranks on {job.device.type}, {torch.get_num_threads()} thread(s) each"
    return f"torch {torch.__version__}, {setup}\n\n{table}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of: {', '.join(CASES)}")
    parser.add_argument("--nproc", type=int)
    parser.add_argument("--repeats", type=int, default=9)
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"unknown case {min(unknown)!r}")
    if report := launch(partial(run, args.cases or ["causal", "packed"], args.repeats), args.nproc):
        print(report)
