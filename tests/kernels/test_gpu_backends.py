"""Generated cases through the GPU backends, against fp64: on a GPU, or else on their stand-ins.

On a GPU each new number of heads compiles kernels, so there the heads are fixed and lengths longer.
"""

import math
import random
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
from torch.distributed.tensor import Shard
from torch.nn.attention.flex_attention import create_block_mask
from torch.nn.functional import scaled_dot_product_attention as sdpa

from dtensor_cp import ZigZagShard, attention, distribute_tensor
from dtensor_cp._attention import dispatch, work
from dtensor_cp._kernels import cudnn, flex, request
from dtensor_cp._ops import attention as front_end
from dtensor_cp._planning.schedules import QUERIES, schedule_for
from tests.attention.test_properties_attention import placed, random_mask
from tests.helpers import mask_cases as cases
from tests.helpers.harness import on_threads, placement_named, randn, whole
from tests.helpers.models import dense_attention
from tests.helpers.stand_ins import (
    AMPERE,
    DEVICE,
    HOPPER,
    gpu,
    run_in_the_interpreter,
    runs_kernels,
)

ON_GPU = DEVICE == "cuda"
HALF = torch.bfloat16 if ON_GPU else torch.float16  # the interpreter cannot multiply bf16


def test_in_the_interpreter():
    run_in_the_interpreter(__file__)


@pytest.mark.slow
def test_the_long_run_in_the_interpreter():
    run_in_the_interpreter(__file__, "-m", "slow")


@contextmanager
def backends_on(hardware):
    """The names of those that run. Their thresholds are lowered to suit small cases."""
    names, choose = set(), work.choose_backend

    def noted(*args):
        verdict = choose(*args)
        names.add(verdict.backend.name)
        return verdict

    patches = [(work, "choose_backend", noted), (flex, "_WORTH_HALVING", 4)]
    patches += [(cudnn, "_SHORTEST_SIDE", 128 if ON_GPU else 4), (request, "_ROUND", 4)]
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        stack.enter_context(gpu(hardware))
        yield names


def assert_near(actual, expected, dtype):
    """A few roundings of the largest value, or of 1 where terms cancel."""
    allowed = {torch.float32: 2e-5}.get(dtype, 3 * torch.finfo(dtype).eps)
    for got, wanted in zip(actual, expected, strict=True):
        largest = max(float(wanted.detach().nan_to_num(0, 0, 0).abs().max()), 1)
        got = whole(got).to(wanted)
        torch.testing.assert_close(got, wanted, rtol=0, atol=allowed * largest)


def alibi(slopes):
    return lambda s, b, h, i, j: 5 * torch.tanh(s / 5) - slopes[h] * (i - j).abs() + b * (j == 0)


def in_form(form, case, heads):
    """The mask as `attention` is given it, and as the reference is."""
    dense = case.dense[:, None].to(DEVICE)
    if form == "built in":
        return case.mask, dense
    dense = dense.expand(2, heads, -1, -1) & (randn(heads, *dense.shape[2:]) < 1).to(DEVICE)
    if form == "additive":
        bias = randn(*dense.shape, seed=7, dtype=HALF).to(DEVICE).masked_fill(~dense, -math.inf)
        return bias, bias.double()

    def mask_mod(b, h, i, j):
        return dense[b, h, i, j]

    if form == "BlockMask":
        return create_block_mask(mask_mod, *dense.shape, DEVICE, 16), dense
    return mask_mod if form == "mask_mod" else dense, dense


def check(
    case, ranks, strategy, placement, dtype=HALF, form="built in", heads=(4, 2), sizes=(64, 64),
    modified=False, has_lse=False, has_sinks=False, order=(0, 2, 1, 3),
):  # fmt: skip
    q_len, k_len = case.dense.shape[1:]
    shapes = [(2, heads[0], q_len, sizes[0]), *((2, heads[1], k_len, size) for size in sizes)]
    places = [placed(placement, random.Random(0), case, n, ranks) for n in (q_len, k_len, k_len)]
    mask, dense = in_form(form, case, heads[0])
    slopes = (2.0 ** -torch.arange(3, heads[0] + 3)).to(DEVICE)

    def leaves(kind):
        made = [randn(*shape, seed=i, dtype=dtype) for i, shape in enumerate([*shapes, heads[:1]])]
        qkv = [torch.empty_permuted(t.shape, order, dtype=dtype).copy_(t) for t in made[:3]]
        return [t.to(DEVICE, kind).requires_grad_() for t in (*qkv, made[3])]

    def results(state, inputs):
        outputs = state[: 1 + has_lse]
        weights = (randn(*o.shape, seed=9, dtype=dtype).to(DEVICE) for o in outputs)
        terms = (o.where(o.isfinite(), 0) * w for o, w in zip(outputs, weights, strict=True))
        loss = sum(term.float().sum() for term in terms)
        return [*outputs, *torch.autograd.grad(loss, inputs[: 3 + has_sinks])]

    *qkv, sinks = inputs = leaves(torch.float64)
    at = torch.meshgrid(
        *(torch.arange(n, device=DEVICE) for n in (2, heads[0], q_len, k_len)), indexing="ij"
    )
    out, lse = dense_attention(
        *qkv, dense, None, (lambda s: alibi(slopes)(s, *at)) if modified else None
    )
    if has_sinks:
        finite = lse.masked_fill(lse.isneginf(), -1e4)
        lse = finite.logaddexp(sinks[:, None])
        out = out * (finite - lse).exp()[..., None]
    expected = results((out, lse), inputs)

    def run(mesh):
        *qkv, sinks = leaves(dtype)
        qkv = [distribute_tensor(t, mesh, [p]) for t, p in zip(qkv, places, strict=True)]
        state = attention(
            *qkv,
            mask,
            score_mod=alibi(slopes) if modified else None,
            strategy=strategy.replace("queries", "sparse"),
            return_lse=has_lse,
            sinks=sinks if has_sinks else None,
        )
        return [whole(t) for t in results(state if has_lse else [state], [*qkv, sinks])]

    choose = (lambda *_: QUERIES) if strategy == "queries" else schedule_for
    with mock.patch.object(dispatch, "schedule_for", choose):
        for actual in on_threads(ranks, run, DEVICE):
            assert_near(actual[:4], expected[:4], dtype)
            # A sink's gradient sums over all rows, whose outputs were rounded.
            assert_near(
                [t / q_len**0.5 for t in actual[4:]] if has_sinks else actual[4:],
                [t / q_len**0.5 for t in expected[4:]] if has_sinks else expected[4:],
                dtype,
            )


def drawn_case(rng, strategies=("sparse", "ring", "all_gather", "queries")):
    lengths = [(1, 9), (10, 300), (300, 1500)] if ON_GPU else [(1, 9), (10, 70), (130, 300)]
    length = rng.randint(*rng.choices(lengths, [1, 2, 4] if ON_GPU else [3, 12, 1])[0])
    drawn = {
        "case": random_mask(rng, length),
        "ranks": rng.choice([1, 2, 3, 4, 8] if ON_GPU else [1, 2, 2, 3, 4]),
        "strategy": rng.choice(strategies if ON_GPU else [*strategies, "ulysses", "hybrid"]),
        "placement": rng.choice(["zigzag", "contiguous", "shuffled", "planned"]),
        "has_sinks": rng.random() < 0.2,
    }
    if not ON_GPU:
        drawn["heads"] = (1, 1) if length > 100 else rng.choice([(1, 1), (2, 1), (2, 2), (6, 2)])
        drawn["sizes"] = rng.choice([(8, 8), (16, 16), (8, 3), (5, 16)])
        drawn["order"] = rng.choice([(0, 2, 1, 3), (0, 1, 2, 3), tuple(rng.sample(range(4), 4))])
    return drawn


def seeds(quick, long):
    quick = 4 * quick if ON_GPU else quick
    return [*range(quick), *(pytest.param(n, marks=pytest.mark.slow) for n in range(quick, long))]


@runs_kernels
@pytest.mark.parametrize("seed", seeds(12, 300))
def test_built_in_masks(seed):
    with backends_on(HOPPER) as names:
        check(**drawn_case(random.Random(seed)))
    assert "tiled" not in names


@runs_kernels
@pytest.mark.parametrize("seed", seeds(2, 40))
@pytest.mark.parametrize("form", ["bool", "additive", "mask_mod", "BlockMask"])
def test_any_mask(form, seed):
    with backends_on(HOPPER) as names:
        check(**drawn_case(random.Random(f"{form} {seed}")), form=form)
    assert "tiled" not in names


@runs_kernels
@pytest.mark.parametrize(("length", "placement"), [(2, "zigzag"), (21, "shuffled")])
def test_a_mask_whose_rows_are_sharded(length, placement):
    seen = (randn(2, 1, length, length) > 0).to(DEVICE)

    def results(attend, dtype, place=lambda t: t):
        qkv = [randn(2, 2, length, 16, seed=i, dtype=HALF).to(DEVICE, dtype) for i in range(3)]
        qkv = [place(t).requires_grad_() for t in qkv]
        out = attend(*qkv, place(seen))
        return [whole(t) for t in (out, *torch.autograd.grad(out.float().sum(), qkv))]

    def run(mesh):
        where = [placement_named(placement, 2, length, 3)]
        return results(sdpa, HALF, lambda t: distribute_tensor(t, mesh, where))

    expected = results(lambda *args: dense_attention(*args)[0], torch.float64)
    with backends_on(HOPPER) as names:
        for actual in on_threads(3, run, DEVICE):
            assert_near(actual, expected, HALF)
    assert names == {"flex"}


@runs_kernels
@pytest.mark.parametrize("seed", seeds(3, 60))
@pytest.mark.parametrize("option", ["modified", "has_lse", "fp32"])
def test_options(option, seed):
    options = {"dtype": torch.float32, "has_lse": True} if option == "fp32" else {option: True}
    with backends_on(HOPPER) as names:
        check(**drawn_case(random.Random(f"{option} {seed}")), **options)
    assert "tiled" not in names


N = 1536 if ON_GPU else 48
HYBRID = pytest.param(4, "hybrid:2", marks=() if ON_GPU else pytest.mark.slow)
SMALL = {} if ON_GPU else {"sizes": (8, 8)}


@runs_kernels
@pytest.mark.parametrize(("ranks", "strategy"), [(3, "sparse"), (3, "ulysses"), HYBRID])
@pytest.mark.parametrize(
    ("hardware", "case", "expected"),
    [
        (HOPPER, cases.causal(N), "cudnn"),
        (AMPERE, cases.documents([N // 2 - 1, 1, N // 6, N // 3]), "flash"),
        (AMPERE, cases.window(N, N // 4 - 1), "flash"),
    ],
    ids=["cudnn", "flash documents", "flash window"],
)
def test_each_backend_under_each_strategy(hardware, case, expected, ranks, strategy):
    """Three ranks get unlike numbers of heads, and two share a KV head."""
    with backends_on(hardware) as names:
        check(case, ranks, strategy, "zigzag", heads=(4, 2), **SMALL)
    assert expected in names and "tiled" not in names


@runs_kernels
@pytest.mark.parametrize(
    ("hardware", "strategy", "heads_at_once"),
    [
        (HOPPER, "sparse", 2),
        pytest.param(HOPPER, "ulysses", 1, marks=pytest.mark.slow),
        pytest.param(AMPERE, "sparse", 3, marks=pytest.mark.slow),
    ],
)
def test_long_rows_are_launched_a_few_heads_at_a_time(hardware, strategy, heads_at_once):
    elements = heads_at_once * N * SMALL.get("sizes", (64,))[0]
    with backends_on(hardware), mock.patch.object(work, "_MOST_QUERY_ELEMENTS", elements):
        check(cases.causal(N), 2, strategy, "zigzag", heads=(6, 2), **SMALL)


@runs_kernels
@pytest.mark.parametrize(("ranks", "strategy"), [(2, "ulysses"), HYBRID])
def test_a_score_mod_sees_global_heads_when_they_are_split(ranks, strategy):
    with backends_on(HOPPER) as names:
        check(
            cases.causal(N),
            ranks,
            strategy,
            "zigzag",
            heads=(8, 4) if ON_GPU else (2, 2),
            modified=True,
            **SMALL,
        )
    assert names == {"flex"}


@runs_kernels
@pytest.mark.parametrize("length", [33, 127])
def test_a_score_mod_with_grouped_heads_on_a_short_tile(length):
    with backends_on(HOPPER) as names:
        check(
            cases.documents([length, 5]),
            1,
            "sparse",
            "zigzag",
            modified=True,
            has_lse=True,
            **SMALL,
        )
    assert names == {"flex"}


@runs_kernels
@pytest.mark.parametrize(("has_lse", "expected"), [(False, "flash"), (True, "tiled")])
@pytest.mark.parametrize("strategy", ["sparse", "ulysses"])
def test_backward_drops_the_weights_that_forward_did(strategy, has_lse, expected):
    """V is the identity, so the output shows which weights were kept."""
    case = cases.documents([20, 1, 43]) & cases.window(64, 30)
    inputs = [randn(2, heads, 64, 64, seed=i, dtype=HALF) / 2 for i, heads in enumerate((4, 2))]
    inputs = [t.to(DEVICE) for t in (*inputs, torch.eye(64, dtype=HALF).repeat(2, 2, 1, 1))]
    weights = [randn(2, 4, 64, *size, seed=3, dtype=HALF).to(DEVICE) for size in ([64], [])]

    def results(out, lse, leaves):
        loss = (out * weights[0]).sum() + ((lse * weights[1]).sum() if has_lse else 0)
        return [out, *torch.autograd.grad(loss, leaves)]

    def run(mesh):
        leaves = [
            distribute_tensor(t.clone().requires_grad_(), mesh, [ZigZagShard(2)]) for t in inputs
        ]
        options = {"strategy": strategy, "dropout_p": 0.4, "return_lse": has_lse}
        state = front_end.sharded_attention(*leaves, case.mask, **options)
        return [whole(t) for t in results(*state, leaves)]

    with backends_on(HOPPER) as names:
        actual = on_threads(2, run, DEVICE)[0]
    assert names == {expected}
    visible, kept = case.dense[:, None].to(DEVICE), actual[0] != 0
    assert abs(kept.sum() / visible.expand_as(kept).sum() - 0.6) < 0.03
    q, k, v = leaves = [t.double().requires_grad_() for t in inputs]
    all_weights, lse = dense_attention(q, k, v.detach(), visible)
    out = (all_weights * kept / 0.6) @ v.repeat_interleave(2, 1)
    assert_near(actual, results(out, lse, leaves), HALF)


@runs_kernels
def test_a_detached_lse_changes_no_dropout_mask(monkeypatch):
    """Transformers' eager attention asks for one in forward, and not when it is recomputed."""
    monkeypatch.setattr(front_end, "draw_seed", lambda rank: 7)
    q = randn(1, 2, 40, 64, dtype=HALF).to(DEVICE)
    attend = partial(front_end.sharded_attention, q, q, q, cases.causal(40).mask, dropout_p=0.5)
    with backends_on(HOPPER) as names:
        assert torch.equal(attend()[0], attend(return_lse=True, detach_lse=True)[0])
    assert names == {"flash"}


@runs_kernels
def test_many_stages_stay_within_twice_the_error_of_one_device():
    """Parts and their total are rounded, which gives √2. Sums in half precision would drift."""
    inputs = [randn(1, 1, N, 64 if ON_GPU else 16, seed=i, dtype=HALF).to(DEVICE) for i in range(4)]

    def results(attend, q, k, v, grad_out):
        leaves = [t.detach().requires_grad_() for t in (q, k, v)]
        out = attend(*leaves)
        return [whole(t).double() for t in (out, *torch.autograd.grad(out, leaves, grad_out))]

    def run(mesh):
        sharded = (distribute_tensor(t, mesh, [Shard(2)]) for t in inputs)
        return results(lambda *t: attention(*t, strategy="ring"), *sharded)

    exact = results(sdpa, *(t.double() for t in inputs))
    with backends_on(AMPERE):
        single, split = results(attention, *inputs), on_threads(12, run, DEVICE)[0]
    for got, one_device, truth in zip(split, single, exact, strict=True):
        assert (got - truth).norm() <= 2 * (one_device - truth).norm()
