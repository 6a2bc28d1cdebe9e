"""Measures one decoding step against one process, a ring, and the memory's bandwidth."""

from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa

from dtensor_cp import Profile, merge_states, tree_decode
from dtensor_cp._cli.bench.case import require_right, tolerance_of
from dtensor_cp._cli.bench.report import BenchRow, BenchTable
from dtensor_cp._cli.bench.settings import CaseText, Settings
from dtensor_cp._cli.bench.timing import bytes_received, peak_memory, ratio, seconds
from dtensor_cp._kernels.interface import Scores
from dtensor_cp._kernels.registry import decoded_state
from dtensor_cp.testing._launch.job import Job

_OURS, _READ = "dtensor_cp, tree_decode", "summing K and V"
_GRAPH_BYTES, _IN_A_ROW = 2**30, 10


def measure(text: CaseText, settings: Settings, profile: Profile, job: Job) -> BenchTable:
    text = text._replace(seq_len=max(text.seq_len // job.size, 1) * job.size)
    k, v = _shard(text, job, job.rank)
    q = 4 * torch.randn(
        (text.batch, text.heads, 1, text.head_dim), generator=torch.Generator().manual_seed(0)
    ).to(k)
    together: dict[str, Callable[[], Tensor]] = {
        _OURS: partial(tree_decode, q, k, v, job.mesh),
        "K/V round a ring": partial(_ring, q, k, v, job),
    }
    alone: dict[str, Callable[[], Tensor]] = {}
    expected = torch.empty_like(q, dtype=torch.float64)
    if job.rank == 0:
        shards = [(k, v), *(_shard(text, job, rank) for rank in range(1, job.size))]
        keys, values = (torch.cat(parts, 2) for parts in zip(*shards, strict=True))
        del shards
        folded = q.view(text.batch, text.kv_heads, -1, text.head_dim)
        alone["SDPA on one device"] = partial(sdpa, q, keys, values, enable_gqa=True)
        if text.heads > text.kv_heads:
            alone["the same, with heads as rows"] = partial(sdpa, folded, keys, values)
        by_head = zip(*(t.split(1, 1) for t in (folded, keys, values)), strict=True)
        expected = torch.cat([sdpa(a.double(), b.double(), c.double()) for a, b, c in by_head], 1)
    dist.broadcast(expected := expected.reshape(q.shape).contiguous(), src=0)
    allowed = tolerance_of(q.dtype) * float(expected.abs().max())
    errors = (work().reshape(q.shape) - expected for work in (together | alone).values())
    require_right(job.largest(float(torch.stack(list(errors)).abs().max()) / allowed))
    together[_READ] = lambda: k.sum() + v.sum()

    times: dict[str, list[float]] = {name: [] for name in (*together, *alone)}

    def time_alone() -> None:
        for name, work in alone.items():
            times[name].append(seconds(work, job.device))

    for _ in range(settings.repeats):
        job.alone(time_alone)
        together[_READ]()  # the other ranks have slept, and start slowly
        for name, work in together.items():
            job.barrier()
            times[name].append(job.largest(seconds(work, job.device)))

    rows = {
        name: BenchRow(name, own, slowdown=ratio(own, times[_OURS])) for name, own in times.items()
    }
    rows[_OURS].share_of_bandwidth = ratio(times[_READ], times[_OURS])
    for name in list(together)[:2]:
        rows[name].bytes_received = bytes_received(together[name], job)
        rows[name].peak_bytes = int(job.largest(peak_memory(together[name], job.device)))
    rate = job.size * (k.nbytes + v.nbytes) / median(times[_READ])
    note = f"The bandwidth is that of all ranks summing their K and V: {rate / 1e9:,.1f} GB/s."
    table = BenchTable(
        str(text).removeprefix("causal, "), text._asdict(), list(rows.values()), [note]
    )
    if job.device.type == "cuda" and job.size == 1:
        _add_graph(table, q, k, v, settings.repeats)
    return table


def _add_graph(table: BenchTable, q: Tensor, k: Tensor, v: Tensor, repeats: int) -> None:
    """Adds a row for layers in one CUDA graph, with more K/V than the GPU's cache holds."""
    size, source = k.nbytes + v.nbytes, torch.ones(_GRAPH_BYTES // 4, device=q.device)
    layers = [(k.clone(), v.clone()) for _ in range(min(max(_GRAPH_BYTES // size, 1), 64))]
    graph, target = torch.cuda.CUDAGraph(), torch.empty_like(source)
    with torch.cuda.graph(graph):
        for layer in layers:
            tree_decode(q, *layer)

    def each(work: Callable[[], Any]) -> list[float]:
        in_a_row = partial(seconds, lambda: [work() for _ in range(_IN_A_ROW)], q.device)
        return [in_a_row() / _IN_A_ROW for _ in range(1 + repeats)][1:]

    rate = 2 * source.nbytes / median(each(partial(target.copy_, source)))
    steps = [total / len(layers) for total in each(graph.replay)]
    row = BenchRow(
        f"{_OURS}, in a CUDA graph", steps, share_of_bandwidth=size / median(steps) / rate
    )
    table.rows.insert(1, row)
    table.notes.append(f"For the graph, it is that of a large copy: {rate / 1e9:,.1f} GB/s.")


def _shard(text: CaseText, job: Job, rank: int) -> tuple[Tensor, Tensor]:
    generator = torch.Generator(job.device).manual_seed(rank)
    shape = 2, text.batch, text.kv_heads, text.seq_len // job.size, text.head_dim
    both = torch.rand(shape, generator=generator, device=job.device).sub_(0.5)
    k, v = both.to(getattr(torch, text.dtype))
    return k, v


def _ring(q: Tensor, k: Tensor, v: Tensor, job: Job) -> Tensor:
    """Decodes by passing each K/V shard round all ranks, overlapped with attention to the last."""
    send, receive = (
        [len(k) * (peer == (job.rank + way) % job.size) for peer in range(job.size)]
        for way in (1, -1)
    )
    states, held = [], [k, v]
    for hop in range(1, job.size + 1):
        coming = [torch.empty_like(tensor) for tensor in held if hop < job.size]
        moves: list[Any] = [
            dist.all_to_all_single(new, old, receive, send, async_op=True)
            for new, old in zip(coming, held, strict=False)
        ]
        states.append(decoded_state(q, held[0], held[1], None, Scores()))
        for move in moves:
            move.wait()
        held = coming
    outs, lses = zip(*states, strict=True)
    return merge_states(outs, lses)[0].to(q.dtype)
