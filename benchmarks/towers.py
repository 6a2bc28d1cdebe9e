"""A rank's peak memory and CPU time in a vision tower's and in T5's training step.

    OMP_NUM_THREADS=1 python benchmarks/towers.py [--ranks N] [--repeats N]

It runs rank 0 on the CPU, in fp32, with collectives that do nothing, against the unstyled model.
"""

import argparse
import time
from collections.abc import Callable
from statistics import median

import torch
from memory import MIB, first_rank_of
from tabulate import tabulate
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import parallelize_module
from transformers import AutoConfig, AutoModel, T5Config, T5ForConditionalGeneration
from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as qwen2_5

from dtensor_cp import ContextParallel
from dtensor_cp._compat.experimental import TensorMemory

IMAGES = torch.tensor([[1, 64, 48], [1, 32, 40], [6, 24, 32], [1, 16, 16], [1, 56, 56]])
SIZES = {"depth": 4, "hidden_size": 128, "intermediate_size": 512, "num_heads": 2, "patch_size": 4}
Case = tuple[nn.Module, Callable[[nn.Module], Tensor]]


def encode(tower: nn.Module) -> Tensor:
    patches = torch.ones(1, 3 * 2 * 4 * 4).expand(int(IMAGES.prod(1).sum()), -1)
    return tower(patches, IMAGES).pooler_output.sum()


def qwen2_5_vl() -> Case:
    options = {"out_hidden_size": 128, "window_size": 32, "fullatt_block_indexes": [3]}
    config = qwen2_5.Qwen2_5_VLVisionConfig(**SIZES, **options, attn_implementation="sdpa")
    return qwen2_5.Qwen2_5_VisionTransformerPretrainedModel(config), encode


def qwen3_vl() -> Case:
    options = {"out_hidden_size": 128, "deepstack_visual_indexes": []}
    config = AutoConfig.for_model("qwen3_vl_vision", **SIZES, **options)
    return AutoModel.from_config(config), encode


def t5() -> Case:
    sizes = {"d_model": 128, "d_ff": 512, "num_heads": 2, "num_layers": 2, "vocab_size": 256}
    config = T5Config(**sizes, decoder_start_token_id=0, dropout_rate=0.0, use_cache=False)
    ids = torch.randint(256, (1, 4096))
    return T5ForConditionalGeneration(config), lambda model: model(ids, labels=ids[:, :1024]).loss


def measure(case: Case, repeats: int) -> tuple[float, float]:
    """The peak in MiB, and the median CPU time."""
    (model, loss), seconds = case, []
    with TensorMemory() as meter:
        loss(model).backward()
    for _ in range(repeats):
        start = time.process_time()
        loss(model).backward()
        seconds.append(time.process_time() - start)
    return meter.peak / MIB, median(seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=3)
    arguments, rows = parser.parse_args(), []
    for make in (qwen2_5_vl, qwen3_vl, t5):
        whole = measure(make(), arguments.repeats)
        with first_rank_of(arguments.ranks):
            case, mesh = make(), init_device_mesh("cpu", (arguments.ranks,))
            parallelize_module(case[0], mesh, ContextParallel(strict=True), src_data_rank=None)
            own = measure(case, arguments.repeats)
        rows.append([make.__name__, whole[0], own[0], own[0] / whole[0], own[1] / whole[1]])
    headers = ["model", "one device, MiB", "a rank, MiB", "share of memory", "share of time"]
    print(tabulate(rows, headers, floatfmt=".3f"))
