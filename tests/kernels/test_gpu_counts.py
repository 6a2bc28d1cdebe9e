"""What one attention call launches on a GPU, counted on meta tensors, which no host can read.

One Llama-8B layer, 131,072 tokens, each of 8 ranks, in the second call with a plan.
"""

import math
import random
from collections import Counter
from contextlib import contextmanager
from functools import cache
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dtensor_cp import LoadBalancedShard, masks, plan
from dtensor_cp._attention import autograd, work
from dtensor_cp._attention.dispatch import run_schedule
from dtensor_cp._kernels import cudnn, flash, flex, registry, request
from dtensor_cp._kernels.interface import Problem
from dtensor_cp._kernels.registry import choose_backend
from dtensor_cp._kernels.triton import launching
from dtensor_cp._planning.plan import placement_for
from dtensor_cp._planning.rank_plan import plan_rank
from dtensor_cp._planning.ulysses import split_heads
from dtensor_cp.masks._convert import as_mask
from dtensor_cp.masks._recorded import record
from tests.helpers.stand_ins import AMPERE, HOPPER

LENGTH, RANKS, META = 2**17, 8, torch.device("meta")


def documents(median, seed=0):
    rng, lengths = random.Random(seed), []
    while left := LENGTH - sum(lengths):
        lengths.append(min(math.ceil(rng.lognormvariate(math.log(median), 1)), left))
    return masks.documents(lengths)


def random_blocks():
    side = LENGTH // 1024
    grid = torch.rand(side, side, generator=torch.Generator().manual_seed(0)) < 0.05
    grid = grid.fill_diagonal_(True)[None, None]
    lists = grid.sum(-1).int(), grid.argsort(descending=True, stable=True).int()
    return BlockMask.from_kv_blocks(lists[0] * 0, lists[1], *lists, 1024, seq_lengths=(LENGTH,) * 2)


MASKS = {
    "causal": masks.causal,
    "documents of 1,500": lambda: documents(1500),
    "documents of 200": lambda: documents(200),
    "documents of 20": lambda: documents(20),
    "window of 4,096": lambda: masks.sliding_window(4096),
    "window of 1,024": lambda: masks.sliding_window(1024),
    "prefix": lambda: masks.prefix_lm(20000),
    "soft-capping": lambda: documents(200),
    "random blocks": random_blocks,
}


class Counting(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out, name = func(*args, **(kwargs or {})), func.__name__
        tensors = [t for t in tree_leaves((args, out)) if isinstance(t, torch.Tensor)]
        if any(t.is_meta for t in tensors) and not func.is_view and "empty" not in name:
            kind = "uploads" if any(t.is_cpu and t.ndim for t in tensors) else "other"
            self.counts["attention" if "attention" in name else kind] += 1
        return out


@contextmanager
def counted_gpu(hardware):
    counts = Counter()

    def launch(name, *args, **constants):
        counts["other"] += 1

    def compiled_flex(tensors, lists, captured):
        q, k, v, *upstream = tensors
        # In backward, Inductor adds a kernel for the delta and one for the lse's base.
        counts.update(attention=1, other=2 * bool(upstream))
        lse = q.new_empty(len(q), q.size(2), q.size(1), dtype=torch.float32)
        return list(map(torch.empty_like, (q, k, v))) if upstream else [torch.empty_like(q), lse]

    with (
        mock.patch.multiple(launching, runs_on=lambda t: t.is_meta, launch=launch),
        mock.patch.multiple(flex, _compiled=lambda _: compiled_flex, sent_to=lambda _, t: t),
        mock.patch.object(registry, "_gpu", lambda *_: hardware),
    ):
        yield counts
    work._work.cache_clear()


def one_call(name, mask, layout, schedule, rank, counts):
    """The counts of forward and of backward."""
    shapes = ((1, layout.sizes[rank], heads, 128) for heads in (32, 8, 8))
    made = (torch.empty(shape, dtype=torch.bfloat16, device=META) for shape in shapes)
    leaves = [t.transpose(1, 2).requires_grad_() for t in made]
    counts.clear()
    with Counting(counts):
        cap = None
        if name == "soft-capping":
            cap = record(lambda s, *_: 50 * torch.tanh(s / 50), META, torch.detach, torch.float32)
        problem = Problem(mask, mask.tiles(LENGTH, LENGTH), 0.1, split_heads(32, 8, 1)[0], cap)
        out, _ = run_schedule(leaves, problem, (layout, layout), rank, schedule, mock.Mock())
        forward = counts.copy()
        torch.autograd.grad(out, leaves, torch.empty_like(out))
    return forward, counts - forward


@cache
def planned(name, strategy):
    mask = as_mask(MASKS[name](), LENGTH, LENGTH, (1, 32))
    forecast = plan(mask, LENGTH, RANKS, placement=placement_for(mask, LENGTH, RANKS))._forecast
    schedule = forecast.choices()[0].schedule if strategy == "auto" else forecast.schedule(strategy)
    return mask, forecast.layout, schedule


@pytest.mark.parametrize("strategy", ["auto", "sparse"])
@pytest.mark.parametrize("hardware", [HOPPER, AMPERE], ids=["Hopper", "Ampere"])
@pytest.mark.parametrize("name", MASKS)
def test_a_launch_or_two_for_each_stage_and_little_else(name, hardware, strategy):
    works, make, table = [], autograd.work_for, []
    noted = lambda *args: works.append(make(*args)) or works[-1]  # noqa: E731
    with counted_gpu(hardware) as counts, mock.patch.object(autograd, "work_for", noted):
        for rank in range(RANKS):
            one_call(name, *planned(name, strategy), rank, counts)
            forward, backward = one_call(name, *planned(name, strategy), rank, counts)
            own = works[-1]
            stages = [own.early.launches + own.late.launches]
            stages += [one.launches for _, one in own.remote]
            assert max(map(len, stages)) <= 2
            assert forward["attention"] == backward["attention"] == sum(map(len, stages))
            assert forward["other"] <= 40 and backward["other"] <= 60
            assert not forward["uploads"] + backward["uploads"]
            table.append((len(stages), forward["attention"], forward["other"], backward["other"]))
    print(
        "\nMost stages, launches, other ops forward and backward:",
        *map(max, zip(*table, strict=True)),
    )


def test_new_packings_build_no_cudnn_graph():
    with (
        counted_gpu(HOPPER) as counts,
        mock.patch.object(cudnn, "_Dense", wraps=cudnn._Dense) as built,
    ):
        for mask in [*(documents(9000, seed) for seed in range(3)), masks.causal()]:
            assert not built.called
            forecast = plan(mask, LENGTH, RANKS)._forecast
            one_call("", mask, forecast.layout, forecast.schedule("sparse"), 3, counts)
        assert built.called


@pytest.mark.parametrize("dropout", [False, True])
def test_flash_copies_no_key_for_each_of_many_stripes(dropout):
    stripes = LoadBalancedShard(1, [range(r, LENGTH // 128, RANKS) for r in range(RANKS)])
    forecast = plan(masks.causal(), LENGTH, RANKS, placement=stripes)._forecast
    tiles, layout = masks.causal().tiles(LENGTH, LENGTH), forecast.layout
    asked = request.Request(HOPPER, torch.bfloat16, 1, 32, 8, 128, 128, dropout=dropout)
    asked = asked._replace(closed_form=tiles.closed_form)
    own = plan_rank(tiles, layout, layout, 3, forecast.schedule("all_gather"))
    _, remote = work.pairs_of(own, asked)
    assert choose_backend(asked, remote).backend.name == ("flash" if dropout else "flex")
    for _, segments in flash._calls(asked, remote):
        assert sum(one.width for one in segments) <= 4 * len(remote.keys)


def test_sdpa_kernel_changes_no_backend_that_drops_weights():
    q = torch.empty(1, 1, 8, 16, device=META)
    asked = lambda *args: HOPPER._replace(flash=args[-1][0])  # noqa: E731
    with (
        counted_gpu(HOPPER),
        mock.patch.object(registry, "_gpu", asked),
        sdpa_kernel(SDPBackend.MATH),
    ):
        assert [registry.hardware_for(q, q, q, p).flash for p in (0.1, 0)] == [True, False]
