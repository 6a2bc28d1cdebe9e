"""What replay adds to a bare loop of the same collectives, and what loading a long file costs.

    python benchmarks/replay.py overhead [--nproc N] [--seconds N]
    python benchmarks/replay.py load

overhead: a round times a few bare calls and a replay of the same, each after a warm-up call, in an
order that alternates. A replay's time is its iteration's, which leaves out the set-up before it.
The table gives the median of the rounds' ratios, with its 95% confidence interval. Rows that sleep
for no time show the runner's own cost, free of the network's noise.

load: each file is read in a fresh process. Its rows either repeat, as a training job's do, or all
differ in size and label, which is the worst case.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

from tabulate import tabulate

from dtensor_cp._cli.bench.timing import ratio, ratio_interval
from dtensor_cp._cli.launcher import launch
from dtensor_cp.replay import Row, Workload, replay

CALLS = {2**20: 8, 2**23: 3}  # in a round, by size
OPERATIONS = ["all_reduce", "all_gather", "all_to_all", "broadcast"]
LENGTHS = [100_000, 1_000_000]


def bare_loop(operation, size, job):
    import torch
    import torch.distributed as dist

    # No more memory than the call needs, as in a replay, so that the caches are as warm.
    length = size // 2 // job.size * job.size
    more = {"all_gather": length // job.size, "all_to_all": length}.get(operation, 0)
    full, other = torch.zeros(length + more, dtype=torch.bfloat16).split([length, more])
    parts = list(full.chunk(job.size))
    call = {
        "all_reduce": partial(dist.all_reduce, full),
        "all_gather": partial(dist.all_gather, parts, other),
        "all_to_all": partial(dist.all_to_all_single, other, full),
        "broadcast": partial(dist.broadcast, full, 0),
    }[operation]
    job.barrier()
    call()
    start = time.perf_counter()
    for _ in range(CALLS[size]):
        call()
    return job.largest(time.perf_counter() - start)


def replayed(operation, size, job):
    row = Row(operation, "dp", size)
    return replay(Workload([row, Row("epoch_end"), *[row] * CALLS[size]])).iteration_seconds[0]


def overhead(seconds, job):
    if job.device.type == "cuda":
        raise SystemExit("This benchmark is for gloo. Set CUDA_VISIBLE_DEVICES to nothing.")
    table = []
    for operation in OPERATIONS:
        for size, calls in CALLS.items():
            times, start = {bare_loop: [], replayed: []}, time.monotonic()
            while job.largest(time.monotonic() - start) < seconds:
                for timed in (bare_loop, replayed, replayed, bare_loop):
                    times[timed].append(timed(operation, size, job))
            bare, ours = times.values()
            figures = ratio(ours, bare), *(ratio_interval(ours, bare) or (None, None))
            table.append([operation, size >> 20, len(bare), median(bare) / calls * 1e3, *figures])
    headers = ["operation", "MiB", "rounds", "bare (ms a call)", "replay / bare", "from", "to"]
    idle = Workload([Row("computation", seconds=0)] * 10_000)
    each = median(replay(idle).iteration_seconds[0] for _ in range(5)) / 10_000
    return f"{tabulate(table, headers, floatfmt='.3f')}\n\nAn idle row: {each * 1e6:.2f} µs"


def write_file(path, length, distinct):
    Workload([Row("barrier")]).save(path)
    with open(path, "a") as file:
        for i in range(length - 1):
            n = i if distinct else i % 400
            file.write(
                f"CommType.all_reduce,CommGroup.tp_group,8,{4096 + 2 * n},backward.Linear.{n},"
                "None,None,,None,None,None,1\n"
            )


def load(path):
    start = time.process_time()
    workload = Workload.load(path)
    seconds = time.process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    return seconds, seconds / len(workload.stages[0]) * 1e6, peak


def loading():
    table = []
    with tempfile.TemporaryDirectory() as folder:
        for distinct in (False, True):
            for length in LENGTHS:
                write_file(path := Path(folder, "workload.csv"), length, distinct)
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    figures = pool.apply(load, [path])
                table.append(["all differ" if distinct else "repeat", length, *figures])
    headers = ["rows", "count", "CPU seconds", "µs a row", "peak MB"]
    return tabulate(table, headers, floatfmt=".1f", intfmt=",")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["overhead", "load"])
    parser.add_argument("--nproc", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=10, help="for each line of the table")
    args = parser.parse_args()
    print(loading() if args.what == "load" else launch(partial(overhead, args.seconds), args.nproc))
