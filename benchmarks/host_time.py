"""The host time that the style adds, on a Llama so small that its compute is negligible.

    OMP_NUM_THREADS=1 python benchmarks/host_time.py [--repeats N]

It runs rank 0 of two with collectives that do nothing. A layer's time is the slope
between a shallow and a deep model, forward plus backward. Models take turns, and times are medians.
"""

import argparse
import time
from copy import deepcopy
from statistics import median

import torch
import torch.distributed as dist
from tabulate import tabulate
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import parallelize_module
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import LlamaConfig, LlamaForCausalLM

from dtensor_cp import ContextParallel

SHALLOW, DEEP = 2, 18
IDS = torch.arange(16)[None]


def llama(layers: int) -> nn.Module:
    sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, **sizes, **heads))


def step(model: nn.Module) -> float:
    model.zero_grad()
    start = time.thread_time()
    model(input_ids=IDS, labels=IDS, use_cache=False).loss.backward()
    return time.thread_time() - start


def models() -> dict[tuple[str, int], nn.Module]:
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    done = argparse.Namespace(wait=lambda: None)
    dist.all_reduce = lambda *args, **kwargs: done
    dist.all_to_all_single = lambda received, *args, **kwargs: (received.zero_(), done)[1]
    mesh, made = init_device_mesh("cpu", (2,)), {}
    for layers in (SHALLOW, DEEP):
        made["plain", layers] = plain = llama(layers)
        made["styled", layers] = parallelize_module(deepcopy(plain), mesh, ContextParallel())
    return made


def run(repeats: int) -> str:
    candidates = models()
    runs = [{key: step(model) for key, model in candidates.items()} for _ in range(repeats + 3)][3:]
    times = {key: 1000 * median(run[key] for run in runs) for key in candidates}
    layer = {
        n: (times[n, DEEP] - times[n, SHALLOW]) / (DEEP - SHALLOW) for n in ("plain", "styled")
    }
    rest = {name: times[name, SHALLOW] - SHALLOW * layer[name] for name in layer}
    rows = [
        [part, own["plain"], own["styled"], own["styled"] / own["plain"] - 1]
        for part, own in (("each layer", layer), ("the rest of a step", rest))
    ]
    return tabulate(rows, ["", "plain, ms", "styled, ms", "added / plain"], floatfmt=".2f")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=40)
    print(run(parser.parse_args().repeats))
