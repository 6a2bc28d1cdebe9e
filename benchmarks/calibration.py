"""How close predicted attention time comes to measured, for shapes that the fit did not see.

    OMP_NUM_THREADS=1 python benchmarks/calibration.py [attention | step]
    bash benchmarks/throttled.sh 2 400mbit python benchmarks/calibration.py

A shared machine's speed drifts by more than the error in question. So after one calibration, its
kernel shapes and the unseen ones take turns for several rounds, and the kernel's costs are fitted
again to the medians of the former. The table shows the errors of both fits. A time is that of the
slowest rank, forward plus backward, in fp32 or on GPUs in bf16.
"step" times whole Transformers Llamas instead, against `dtensor-cp plan`.
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from statistics import median
from typing import Any

import torch
from measuring import seconds, step
from tabulate import tabulate
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import parallelize_module

from dtensor_cp import ContextParallel, Profile, attention, distribute_tensor, masks, plan
from dtensor_cp._cli.launcher import launch
from dtensor_cp._cli.main import main
from dtensor_cp._cli.mask_syntax import PACKED
from dtensor_cp.replay import calibrate
from dtensor_cp.replay._calibration import kernel
from dtensor_cp.testing._launch.job import Job

# A mask, a placement (None for the planner's), a strategy, then length, batch, heads, KV heads and
# head size. No shape is among those of the calibration.
CASES = {
    "causal, short": (masks.causal(), None, "auto", 384, 1, 6, 6, 64),
    "causal": (masks.causal(), None, "auto", 1536, 1, 9, 3, 64),
    "causal, long": (masks.causal(), None, "auto", 5000, 1, 2, 2, 80),
    "causal, batch of 3": (masks.causal(), None, "ring", 700, 3, 4, 1, 128),
    "causal, contiguous": (masks.causal(), Shard(1), "sparse", 2500, 1, 3, 3, 48),
    "causal, Ulysses": (masks.causal(), None, "ulysses", 1800, 1, 6, 2, 64),
    "full, all-gather": (None, None, "all_gather", 1200, 1, 3, 3, 96),
    "packed": (masks.documents(PACKED), None, "auto", 8192, 1, 2, 1, 64),
    "short documents": (masks.documents([30, 170, 75, 325] * 5), None, "auto", 3000, 1, 6, 2, 64),
    "window": (masks.sliding_window(600), None, "auto", 3600, 1, 6, 3, 64),
    "prefix": (masks.prefix_lm(500), None, "auto", 2000, 1, 5, 5, 32),
}


# Length, layers, hidden size, heads, KV heads and vocabulary.
MODELS = {"narrow Llama": (3072, 2, 256, 4, 2, 2000), "wide Llama": (768, 2, 640, 10, 2, 4000)}
Ready = tuple[str, float, Callable[[], Any]]  # the schedule, the prediction, and what to time


def attention_call(job: Job, case: tuple, profile: Profile) -> Ready:
    mask, placement, strategy, length, batch, heads, kv_heads, head_dim = case
    dtype = torch.bfloat16 if job.device.type == "cuda" else torch.float32
    shape = {"batch": batch, "heads": heads, "kv_heads": kv_heads, "head_dim": head_dim}
    options = {"placement": placement, "strategy": strategy, "profile": profile, "dtype": dtype}
    made = plan(mask, length, job.size, **options, **shape)
    torch.manual_seed(0)
    plain = [torch.randn(batch, length, n, head_dim) for n in (heads, kv_heads, kv_heads, heads)]
    sharded = [
        distribute_tensor(t.to(job.device, dtype), job.mesh, [made.placement], src_data_rank=None)
        for t in plain
    ]
    run = partial(step, partial(attention, mask=made), *(t.transpose(1, 2) for t in sharded))
    return made.chosen, made.estimates[strategy].seconds, run


def model_step(job: Job, case: tuple, profile: Profile) -> Ready:
    from transformers import AutoModelForCausalLM, LlamaConfig

    length, layers, hidden, heads, kv_heads, vocab = case
    config = LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=hidden,
        intermediate_size=3 * hidden,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        vocab_size=vocab,
    )
    torch.manual_seed(0)
    dtype = torch.bfloat16 if job.device.type == "cuda" else torch.float32
    model = AutoModelForCausalLM.from_config(config, dtype=dtype).to(job.device)
    parallelize_module(model, job.mesh, ContextParallel(profile=profile))
    ids = torch.randint(vocab, (1, length), device=job.device)
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(StringIO()) as out:
        model.config.save_pretrained(folder)
        profile.save(path := f"{folder}/profile.json")
        sizes = f"--seq-len={length}", f"--ranks={job.size}"
        main(["plan", "--config", folder, "--profile", path, *sizes, "--json"])
    predicted = json.loads(out.getvalue())["prediction"]

    def run() -> None:
        model.zero_grad()
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()

    return predicted["auto"]["chosen"], predicted["strategies"]["auto"]["step_seconds"], run


def run(args: argparse.Namespace, job: Job) -> str:
    prepare, cases = (model_step, MODELS) if args.table == "step" else (attention_call, CASES)
    dtype = torch.bfloat16 if job.device.type == "cuda" else torch.float32
    first = calibrate()
    works = {name: prepare(job, case, first) for name, case in cases.items()}
    known = [case for case, _ in kernel.time_cases(job.device, dtype, 1)]
    known_rounds, rounds = [], []
    for _ in range(args.rounds):
        known_rounds.append(kernel.timed(known, job.device, dtype, 1))
        rounds.append([[seconds(job, work) for _ in range(2)][1] for *_, work in works.values()])
    medians = zip(known, map(median, zip(*known_rounds, strict=True)), strict=True)
    refitted = kernel.fit_kernel(list(medians), dtype.itemsize, first)

    rows = []
    for (name, case), times in zip(cases.items(), zip(*rounds, strict=True), strict=True):
        predicted = works[name][1], prepare(job, case, refitted)[1]
        errors = [f"{one / median(times) - 1:+.0%}" for one in predicted]
        rows.append([name, works[name][0], f"{median(times) * 1e3:.1f}", *errors])
    headers = ["case", "schedule", "measured, ms", "error, fit before", "fit in turns"]
    table = tabulate(rows, headers, disable_numparse=True)
    return f"torch {torch.__version__}, {job.size} ranks on {job.device.type}\n{first}\n\n{table}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", nargs="?", choices=["attention", "step"], default="attention")
    parser.add_argument("--nproc", type=int)
    parser.add_argument("--rounds", type=int, default=11)
    args = parser.parse_args()
    if report := launch(partial(run, args), args.nproc):
        print(report)
