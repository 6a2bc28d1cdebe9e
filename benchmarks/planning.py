"""What planning costs, as a multiple of one CPU forward of causal SDPA at S=4096, H=4, D=64.

    python benchmarks/planning.py [--repeats N] [--cpu-time]

Each case runs in a fresh process with one thread, and no cache is warm. A repeat times the SDPA
call, then the mask and `plan`, then the schedule of the rank with the most remote keys, then the
lookup that each later layer makes. The table gives medians; documents are drawn anew each repeat.
"""

import argparse
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
from measuring import document_lengths
from tabulate import tabulate

from dtensor_cp import masks, plan
from dtensor_cp._planning.rank_plan import plan_rank
from dtensor_cp._planning.schedules import schedule_for
from dtensor_cp.placements import _layout_of

# Tokens, ranks, and the target for documents as a multiple of the SDPA call.
SIZES = [(2**17, 8, 1), (2**20, 64, 20)]
# The median and sigma of log-normal lengths.
MIXES = {"short documents": (1500, 1.0), "long-tailed documents": (4000, 1.6)}
MASKS = ["causal", "window of 4,096", *MIXES]
LOOKUPS = 1000


def make_mask(name: str, length: int, seed: int) -> Any:
    if name not in MIXES:
        return masks.causal() if name == "causal" else masks.sliding_window(4096)
    middle, sigma = MIXES[name]
    return masks.documents(document_lengths(middle, length, seed, sigma))


def clear_caches() -> None:
    for name, module in list(sys.modules.items()):
        if name.startswith("dtensor_cp."):
            for value in vars(module).values():
                if hasattr(value, "cache_clear"):
                    value.cache_clear()


def peak_mb() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


def repeat(
    name: str, length: int, ranks: int, seed: int, clock: Callable[[], float]
) -> list[float]:
    clear_caches()
    q = torch.randn(1, 4, 4096, 64)
    marks = [clock()]
    torch.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True)
    marks.append(clock())
    mask = make_mask(name, length, seed)
    made = plan(mask, length, ranks)
    marks.append(clock())
    rank = made.keys_received.index(max(made.keys_received))
    layout = _layout_of(made.placement, length, ranks)
    for calls in (1, LOOKUPS):
        for _ in range(calls):
            tiles = mask.tiles(length, length)
            plan_rank(tiles, layout.ascending, layout.ascending, rank, schedule_for("auto"))
        marks.append(clock())
    sdpa, planning, scheduling, lookups = (marks[i + 1] - marks[i] for i in range(4))
    return [sdpa, planning, scheduling, (planning + scheduling) / sdpa, lookups / LOOKUPS * 1e6]


def measure(name: str, length: int, ranks: int, args: argparse.Namespace) -> list[float]:
    torch.set_num_threads(1)
    plan(make_mask(name, 64, 0), 64, 2)  # finishes the imports
    before = peak_mb()
    plan(make_mask(name, length, 0), length, ranks)
    added = peak_mb() - before
    clock = time.process_time if args.cpu_time else time.perf_counter
    runs = [repeat(name, length, ranks, seed, clock) for seed in range(args.repeats)]
    return [*map(median, zip(*runs, strict=True)), added, peak_mb()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--cpu-time", action="store_true", help="steadier on a busy machine")
    args = parser.parse_args()
    rows = []
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for length, ranks, target in SIZES:
            for name in MASKS:
                figures = pool.apply(measure, (name, length, ranks, args))
                goal = target if name in MIXES else None
                rows.append([name, length, ranks, *figures[:4], goal, *figures[4:]])
    headers = ["mask", "tokens", "ranks", "SDPA\ns", "plan\ns", "one rank\ns", "both\n/ SDPA"]
    headers += ["target", "lookup\nus", "plan adds\nMB", "process\npeak MB"]
    formats = ["", "", "", ".3f", ".3f", ".3f", ".2f", "", ".1f", ".0f", ".0f"]
    print(tabulate(rows, headers, floatfmt=formats))


if __name__ == "__main__":
    main()
