"""Each GPU backend on the same work, and what a new packing adds to a step.

    python benchmarks/backends.py [--head-dim 128]

One device, 16,384 tokens, 32/8 heads, bf16, forward plus backward. A backend's time includes its
glue. For a new packing, one rank of 8 runs 32 layers of 131,072 tokens; its messages never travel.
"""

import argparse
import time
from statistics import median
from unittest import mock

import torch
import torch.distributed as dist
from measuring import document_lengths
from tabulate import tabulate
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import parallelize_module
from torch.testing._internal.distributed.fake_pg import FakeStore

from dtensor_cp import ContextParallel, attention, masks
from dtensor_cp._attention import work
from dtensor_cp._cli.bench.case import AttentionCase
from dtensor_cp._cli.bench.ideal import ours_alone
from dtensor_cp._cli.bench.settings import CaseText
from dtensor_cp._cli.bench.timing import TimedStep
from dtensor_cp._kernels import registry

GPU, TOKENS, LAYERS, RANKS, STEPS = torch.device("cuda", 0), 2**14, 32, 8, 6
NAMES = "cudnn", "flash", "flex"


def milliseconds(case: AttentionCase, name: str) -> float | None:
    """None if the backend declines."""
    own = [backend for backend in registry.BACKENDS if backend.name == name]
    step = TimedStep(ours_alone(case), case.tensors)
    work._work.cache_clear()
    with mock.patch.object(registry, "BACKENDS", own):
        try:
            step.times()
        except LookupError:
            return None
        return 1e3 * median(step.times().total for _ in range(5))


def compare_backends(head_dim: int) -> None:
    drawn = {n: ",".join(map(str, document_lengths(n, TOKENS))) for n in (1500, 200)}
    texts = {f"documents of {n:,}": f"documents:{lengths}" for n, lengths in drawn.items()}
    rows = []
    for title in ("causal", "packed", *texts, "window:4096", "window:1024"):
        case = AttentionCase(
            CaseText(texts.get(title, title), TOKENS, 1, 32, 8, head_dim, "bfloat16"), GPU
        )
        times = [milliseconds(case, name) for name in NAMES]
        rows.append([title, *times, case.flops / min(filter(None, times)) / 1e9])
    headers = ["mask", *(f"{name}, ms" for name in NAMES), "best, TFLOP/s"]
    print(tabulate(rows, headers, floatfmt=".2f"), flush=True)


class Layers(torch.nn.Module):
    """Attention and its projections, with the weights shared to save memory."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(64, 4096)
        self.qkv, self.out = torch.nn.Linear(4096, 6144), torch.nn.Linear(4096, 4096)

    def forward(self, ids: torch.Tensor, mask: object) -> torch.Tensor:
        x = self.embedding(ids)
        for _ in range(LAYERS):
            q, k, v = self.qkv(x).unflatten(-1, (48, 128)).transpose(1, 2).split([32, 8, 8], 1)
            x = x + self.out(attention(q, k, v, mask).transpose(1, 2).flatten(2))
        return x.mean()


def compare_packings() -> None:
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
    model = Layers().to(GPU, torch.bfloat16)
    parallelize_module(model, init_device_mesh("cuda", (RANKS,)), ContextParallel())
    ids, rows = torch.randint(64, (1, RANKS * TOKENS), device=GPU), []

    def run(packings: list[list[int]]) -> float:
        """The time of a step. The clock starts on the device, behind one that is not timed."""
        marks = []
        for packing in packings:
            model(ids, masks.documents(packing)).backward()
            marks.append(torch.cuda.current_stream().record_event(torch.cuda.Event(True)))
        torch.cuda.synchronize()
        return marks[0].elapsed_time(marks[-1]) / (len(marks) - 1)

    for middle in (1500, 200):
        packings = [document_lengths(middle, RANKS * TOKENS, seed) for seed in range(STEPS + 2)]
        run(packings[:2])
        new, known = run(packings[2:]), run(packings[2:])
        start = time.perf_counter()
        model(ids, masks.documents(packings[-1])).backward()
        rows.append([f"documents of {middle:,}", known, new, 1e3 * (time.perf_counter() - start)])
    print(tabulate(rows, ["mask", "known plan, ms", "new packing, ms", "host, ms"], floatfmt=".1f"))
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--head-dim", type=int, default=128)
    compare_backends(parser.parse_args().head_dim)
    print()
    compare_packings()
