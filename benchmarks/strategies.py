"""How close "auto" comes to the best fixed strategy, and how much transfer the executor hides.

    OMP_NUM_THREADS=1 python benchmarks/strategies.py [choice | overlap] [--calibrate]
    bash benchmarks/throttled.sh 2 200mbit python benchmarks/strategies.py ...

Forward plus backward in fp32. Each result is checked before it is timed. Candidates take turns
within each repeat, a time is that of the slowest rank, and the tables give medians. Short
sequences get three times the repeats.
"""

import argparse
import random
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from measuring import seconds, step
from tabulate import tabulate
from torch.distributed.tensor import Shard

from dtensor_cp import Profile, attention, distribute_tensor, masks, plan
from dtensor_cp._cli.launcher import launch
from dtensor_cp._cli.mask_syntax import PACKED
from dtensor_cp._planning.schedules import STRATEGIES
from dtensor_cp.replay import calibrate
from dtensor_cp.testing._launch.job import Job

HEAD_DIM = 64


def cases(length: int) -> dict[str, tuple[Any, Any, int, int]]:
    """Each a mask, a placement (None for the planner's), and the query and KV heads."""
    lengths = [n * length // sum(PACKED) for n in PACKED]
    packed = masks.documents([*lengths[:-1], length - sum(lengths[:-1])])
    return {
        "causal": (masks.causal(), None, 4, 4),
        "causal, 9/3 heads": (masks.causal(), None, 9, 3),
        "causal, contiguous": (masks.causal(), Shard(1), 4, 4),
        "packed": (packed, None, 4, 4),
        "packed, contiguous": (packed, Shard(1), 4, 4),
        "window": (masks.sliding_window(length // 8), None, 4, 4),
    }


def prepared(job: Job, case: tuple, length: int, profile: Profile) -> tuple[Any, dict]:
    """The plan, and a checked step for each strategy."""
    mask, placement, heads, kv_heads = case
    shape = {"heads": heads, "kv_heads": kv_heads, "head_dim": HEAD_DIM, "dtype": torch.float32}
    made = plan(mask, length, job.size, placement=placement, profile=profile, **shape)
    torch.manual_seed(0)
    sizes = heads, kv_heads, kv_heads, heads
    plain = [torch.randn(1, length, n, HEAD_DIM).to(job.device) for n in sizes]
    sharded = [
        distribute_tensor(t, job.mesh, [made.placement], src_data_rank=None).transpose(1, 2)
        for t in plain
    ]
    expected = step(partial(attention, mask=mask), *(t.transpose(1, 2) for t in plain))
    steps = {}
    for name in STRATEGIES:
        steps[name] = partial(step, partial(attention, mask=made, strategy=name), *sharded)
        for actual, wanted in zip(steps[name](), expected, strict=True):
            limit = 1e-5 * float(wanted.detach().abs().max())
            torch.testing.assert_close(actual.full_tensor(), wanted, rtol=0, atol=limit)
    return made, steps


def medians(job: Job, candidates: dict[str, Callable[[], Any]], repeats: int) -> dict[str, float]:
    # In a new order each time, the same on all ranks: each inherits the heap of the one before.
    orders = (random.Random(i).sample(list(candidates), len(candidates)) for i in range(repeats))
    runs = [{name: seconds(job, candidates[name]) for name in order} for order in orders]
    return {name: median(run[name] for run in runs) for name in candidates}


def choice(job: Job, args: argparse.Namespace, profile: Profile) -> str:
    rows = []
    for length in args.lengths or [1024, 4096]:
        for name, case in cases(length).items():
            made, steps = prepared(job, case, length, profile)
            if job.size == 2:  # where these two are the same as "sparse" and "ulysses"
                del steps["ring"], steps["hybrid"]
            times = medians(job, steps, args.repeats * (3 if length <= 1024 else 1))
            best = min(list(times.values())[1:])
            figures = [made.estimates["auto"].seconds, *times.values()]
            ratio = f"{times['auto'] / best:.2f}"
            rows.append([name, length, made.chosen, *(f"{s * 1e3:.0f}" for s in figures), ratio])
    headers = ["case", "length", "chosen", "predicted, ms", *times, "auto / best"]
    return tabulate(rows, headers, disable_numparse=True)


def overlap(job: Job, args: argparse.Namespace, profile: Profile) -> str:
    """Times a step, its messages alone, and the step with messages that go nowhere."""
    rows = []
    for length in args.lengths or [4096]:
        both = prepared(job, cases(length)["causal"], length, profile)[1]["auto"]
        with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
            both()

        def transfer(calls: Any = spy.call_args_list) -> None:
            for call in calls:
                dist.all_to_all_single(*call.args, **call.kwargs).wait()

        def compute(run: Any = both) -> None:
            def nowhere(received: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
                received.zero_()
                return argparse.Namespace(wait=lambda: None)

            with mock.patch.object(dist, "all_to_all_single", nowhere):
                run()

        times = medians(job, {"compute": compute, "transfer": transfer, "both": both}, args.repeats)
        hidden = (times["compute"] + times["transfer"] - times["both"]) / times["transfer"]
        shares = f"{times['transfer'] / times['compute']:.2f}", f"{hidden:.0%}"
        rows.append([length, *(f"{s * 1e3:.0f}" for s in times.values()), *shares])
    headers = ["length", "compute, ms", "transfer", "both", "transfer / compute", "hidden"]
    return tabulate(rows, headers, disable_numparse=True)


def run(args: argparse.Namespace, job: Job) -> str:
    profile = calibrate() if args.calibrate else Profile.typical(job.device.type)
    table = (choice if args.table == "choice" else overlap)(job, args, profile)
    return f"torch {torch.__version__}, {job.size} ranks on {job.device.type}\n\n{table}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", nargs="?", choices=["choice", "overlap"], default="choice")
    parser.add_argument("--lengths", type=int, nargs="+")
    parser.add_argument("--calibrate", action="store_true", help="or else assume typical speeds")
    parser.add_argument("--nproc", type=int)
    parser.add_argument("--repeats", type=int, default=7)
    args = parser.parse_args()
    if report := launch(partial(run, args), args.nproc):
        print(report)
