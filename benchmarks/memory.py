"""A rank's peak memory in a Llama's training step: its logits, more ranks, and the two options.

    OMP_NUM_THREADS=1 python benchmarks/memory.py [logits] [ranks] [options] [--repeats N]

It runs rank 0 on the CPU, in fp32, with collectives that do nothing. A peak counts the tensors that
the step makes, gradients included. Times are medians of the process's CPU time, taken in turns.
"""

import argparse
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from statistics import median
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from tabulate import tabulate
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import parallelize_module
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import LlamaConfig, LlamaForCausalLM

from dtensor_cp import ContextParallel
from dtensor_cp._attention import exchange
from dtensor_cp._compat.experimental import TensorMemory
from dtensor_cp._memory import host
from dtensor_cp._ops import head

VOCABULARY, TOKENS, MIB = 32_000, 4096, 2**20  # the tokens are those of one rank


@contextmanager
def first_rank_of(size: int) -> Iterator[None]:
    done = argparse.Namespace(wait=lambda: None)
    dist.init_process_group("fake", rank=0, world_size=size, store=FakeStore())
    with mock.patch.multiple(
        dist,
        all_reduce=lambda *args, **kwargs: done,
        all_to_all_single=lambda received, *args, **kwargs: (received.zero_(), done)[1],
    ):
        yield
    dist.destroy_process_group()


def llama(hidden: int, layers: int, vocabulary: int = VOCABULARY, **options: Any) -> nn.Module:
    sizes = {"hidden_size": hidden, "intermediate_size": 7 * hidden // 2, "vocab_size": vocabulary}
    heads = {"num_attention_heads": hidden // 64, "num_key_value_heads": max(hidden // 256, 1)}
    config = LlamaConfig(num_hidden_layers=layers, use_cache=False, **sizes, **heads)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    style = ContextParallel(**options)
    return parallelize_module(LlamaForCausalLM(config), mesh, style, src_data_rank=None)


def step(model: nn.Module, tokens: int = TOKENS) -> float:
    model.zero_grad()
    ids = torch.randint(model.config.vocab_size, (1, tokens * dist.get_world_size()))
    start = time.process_time()
    model(input_ids=ids, labels=ids).loss.backward()
    return time.process_time() - start


def peak(model: nn.Module, tokens: int = TOKENS) -> float:
    with TensorMemory() as meter:
        step(model, tokens)
    return meter.peak / MIB


def unseen(size: int, dtype: torch.dtype) -> Tensor:
    """Memory that the meter does not count."""
    return torch.frombuffer(bytearray(max(size, 1) * dtype.itemsize), dtype=dtype)[:size]


def logits(repeats: int) -> str:
    whole = mock.patch.object(head, "MIN_ELEMENTS", math.inf)
    copy, rows = TOKENS * VOCABULARY * 4 / MIB, []
    with first_rank_of(2):
        for hidden in (64, 256):
            baseline, model = llama(hidden, layers=1), llama(hidden, layers=1)
            with whole:
                before = peak(baseline)
            after, ratios = peak(model), []
            for _ in range(repeats):
                with whole:
                    seconds = step(baseline)
                ratios.append(step(model) / seconds)
            rows.append([hidden, before / copy, after / copy, median(ratios)])
    headers = ["hidden size", "whole logits, copies", "in tiles, copies", "time in tiles / whole"]
    return tabulate(rows, headers, floatfmt=".2f")


def ranks(repeats: int) -> str:
    rows: list[list[float]] = []
    for size in (2, 20):
        with first_rank_of(size):
            model = llama(64, layers=2, vocabulary=1024)
            with mock.patch.object(
                exchange, "new_buffer", lambda like, n, dtype=None: unseen(n, dtype or like.dtype)
            ):
                own = peak(model)
            rows.append([size, size * TOKENS, peak(model), own, own / rows[0][3] if rows else 1])
    headers = ["ranks", "tokens", "peak, MiB", "without K/V in flight", "against 2 ranks"]
    return tabulate(rows, headers, floatfmt=".3f")


def options(repeats: int) -> str:
    tiles, offload, rows = {"tile_tokens": 256}, {"offload_checkpoints": True}, []
    for given in ({}, tiles, offload, tiles | offload):
        with first_rank_of(2), ExitStack() as patches:
            model, on_host = llama(64, layers=16, vocabulary=1024, **given), []
            model.activation_checkpointing_enable()

            def buffer(like: Tensor, sizes: list[int] = on_host) -> Tensor:
                sizes.append(like.nbytes)
                return unseen(like.numel(), like.dtype)

            patches.enter_context(mock.patch.object(host, "host_buffer", buffer))
            rows.append([", ".join(given) or "none", peak(model), sum(on_host) / MIB])
    return tabulate(rows, ["options", "peak, MiB", "on the host, MiB"], floatfmt=".1f")


if __name__ == "__main__":
    tables = {table.__name__: table for table in (logits, ranks, options)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(tables)}; by default all")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    for name in arguments.tables or tables:
        print(tables[name](arguments.repeats), end="\n\n", flush=True)
