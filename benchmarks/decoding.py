"""One decoding step of `tree_decode`, against one process, a ring, and the memory's bandwidth.

    OMP_NUM_THREADS=1 python benchmarks/decoding.py [--keys N ...] [--nproc N] [--repeats N]

Each result is checked before it is timed. Rivals take turns within each repeat, a time is that of
the slowest rank, and a ratio is the median of the repeats' ratios.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import median
from unittest import mock

import torch
import torch.distributed as dist
from attention import check, seconds
from tabulate import tabulate
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa

from dtensor_cp import merge_states, tree_decode
from dtensor_cp._cli.job import Job
from dtensor_cp._cli.launcher import launch
from dtensor_cp._decode.local import Scores, local_state

HEADS = (16, 16), (32, 8)
HEAD_DIM = 128


@dataclass(frozen=True)
class Measurement:
    times: list[dict[str, float]]  # for each repeat, the seconds of each rival
    cache_bytes: int  # over all ranks
    sent_bytes: int  # by one rank in a step
    ring_sent_bytes: int

    def seconds(self, rival: str) -> float:
        return median(repeat[rival] for repeat in self.times)

    def ratios(self, rival: str) -> list[float]:
        """Above 1 where we are faster. Against "read", it is our share of the bandwidth."""
        return [repeat[rival] / repeat["ours"] for repeat in self.times]


def ring_decode(q: Tensor, k: Tensor, v: Tensor, job: Job) -> Tensor:
    """Each shard visits every rank, and travels while the one before it is attended to."""
    states, held = [], [k, v]
    for hop in range(job.size):
        moves, coming = [], [torch.empty_like(tensor) for tensor in held]
        if hop < job.size - 1:
            send, receive = (
                [len(k) * (peer == (job.rank + way) % job.size) for peer in range(job.size)]
                for way in (1, -1)
            )
            moves = [
                dist.all_to_all_single(new, old, receive, send, async_op=True)
                for new, old in zip(coming, held, strict=True)
            ]
        states.append(local_state(q, *held, None, Scores()))
        for move in moves:
            move.wait()
        held = coming
    return merge_states(*zip(*states, strict=True))[0].to(q.dtype)


def bytes_sent(step: Callable[[], Tensor], job: Job) -> int:
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as collective:
        step()
    calls = (call.args for call in collective.call_args_list)
    return sum(
        sent.nbytes // len(sent) * (sum(sizes) - sizes[job.rank]) for _, sent, _, sizes, *_ in calls
    )


def measure(job: Job, heads: int, kv_heads: int, keys: int, repeats: int) -> Measurement:
    def shard(rank: int) -> list[Tensor]:
        torch.manual_seed(rank)
        shape = 1, kv_heads, keys // job.size, HEAD_DIM
        return [torch.rand(shape, device=job.device).sub_(0.5) for _ in "kv"]

    k, v = shard(job.rank)
    shards = [(k, v), *map(shard, range(1, job.size))] if job.rank == 0 else [(k, v)]
    whole = [torch.cat(parts, 2) for parts in zip(*shards, strict=True)]
    del shards
    torch.manual_seed(0)
    q = 4 * torch.randn(1, heads, 1, HEAD_DIM, device=job.device)
    folded = q.view(1, kv_heads, -1, HEAD_DIM)
    together = {
        "ours": partial(tree_decode, q, k, v, job.mesh),
        "read": lambda: (k.sum(), v.sum()),
        "ring": partial(ring_decode, q, k, v, job),
    }
    alone = {
        "sdpa": partial(sdpa, q, *whole, enable_gqa=True),
        "folded sdpa": partial(sdpa, folded, *whole),
    }
    expected = alone["sdpa"]()
    dist.broadcast(expected, src=0)
    for name in ("ours", "ring"):
        check(together[name](), expected, 1e-4)
    times = [
        {name: seconds(job, work, name in alone) for name, work in (alone | together).items()}
        for _ in range(repeats)
    ]
    sent = (bytes_sent(together[name], job) for name in ("ours", "ring"))
    return Measurement(times, job.size * (k.nbytes + v.nbytes), *sent)


def column(result: Measurement) -> dict[str, str]:
    def spread(rival: str, form: str) -> str:
        ratios = result.ratios(rival)
        return f"{median(ratios):{form}} ({min(ratios):{form}} to {max(ratios):{form}})"

    return {
        "step, ms": f"{1000 * result.seconds('ours'):.1f}",
        "times one-process SDPA": spread("sdpa", ".2f"),
        "times that with folded heads": spread("folded sdpa", ".2f"),
        "times a ring": spread("ring", ".1f"),
        "bytes that a rank sends": f"{result.sent_bytes:,}",
        "the same, in a ring": f"{result.ring_sent_bytes:,}",
        "K/V read, GB/s": f"{result.cache_bytes / result.seconds('ours') / 1e9:.1f}",
        "a plain sum, GB/s": f"{result.cache_bytes / result.seconds('read') / 1e9:.1f}",
        "share of that bandwidth": spread("read", ".0%"),
    }


def run(lengths: list[int], repeats: int, job: Job) -> str:
    columns = {
        f"{heads}/{kv_heads} heads\n{keys:,} keys": column(
            measure(job, heads, kv_heads, keys, repeats)
        )
        for keys in lengths
        for heads, kv_heads in HEADS
    }
    rows = [
        [name, *(own[name] for own in columns.values())] for name in next(iter(columns.values()))
    ]
    setup = f"{job.size} ranks on {job.device.type}, {torch.get_num_threads()} thread(s) each"
    table = tabulate(rows, ["", *columns], disable_numparse=True)
    return f"torch {torch.__version__}, {setup}, fp32, head size {HEAD_DIM}\n\n{table}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--keys", type=int, nargs="+", default=[65_536])
    parser.add_argument("--nproc", type=int)
    parser.add_argument("--repeats", type=int, default=15)
    args = parser.parse_args()
    if report := launch(partial(run, args.keys, args.repeats), args.nproc):
        print(report)
