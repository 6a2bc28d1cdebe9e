"""Every strategy, under every kind of mask and placement, against the dense definition in fp64."""

import math
import socket
from collections import Counter
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.attention.flex_attention import create_block_mask

from dtensor_cp import (
    ContextParallel,
    Profile,
    ZigZagShard,
    attention,
    distribute_tensor,
    masks,
    plan,
)
from dtensor_cp._attention import dispatch, exchange
from dtensor_cp._ops.attention import sharded_attention
from dtensor_cp._planning.clipping import halve
from dtensor_cp._planning.schedules import QUERIES, SPARSE
from dtensor_cp.masks._base import Kind, Tile
from tests.helpers import mask_cases as cases
from tests.helpers.harness import (
    ProcessTest,
    assert_matches,
    assert_same_gradients,
    on_threads,
    placement_named,
    randint,
    randn,
    ranks,
    whole,
)
from tests.helpers.models import LanguageModel, dense_attention, initialized

N = 141
STRATEGIES = ["auto", "sparse", "ring", "all_gather", "ulysses", "hybrid", "queries"]
Q, K = torch.arange(N)[:, None], torch.arange(N)


def by_head(b, h, q, k):
    return (k <= q + 9 * h) & ((q + k + b) % (h + 2) != 0)


def masks_by_name(heads):
    """Each with its dense form."""
    built_in = {
        "causal": cases.causal(N),
        "window": cases.window(N, 20),
        "prefix": cases.prefix(N, 50),
        "documents": cases.documents([[60, 0, 7, 74], [2, 138, 1]]),
        "empty rows": cases.padding(torch.tensor([[40], [N]]) <= K) & cases.causal(N),
    }
    dense = by_head(torch.arange(2).view(2, 1, 1, 1), torch.arange(heads).view(-1, 1, 1), Q, K)
    bias = randn(2, heads, N, N).masked_fill(~dense, -math.inf)
    return {
        "none": (None, None),
        **{name: (case.mask, case.dense[:, None]) for name, case in built_in.items()},
        "mask_mod": (by_head, dense),
        "BlockMask": (create_block_mask(by_head, 2, heads, N, N, "cpu", 32), dense),
        "additive": (bias, bias),
    }


@pytest.fixture
def strategy(request, monkeypatch):
    """Only "auto" moves the queries, so here "sparse" is made to."""
    if request.param != "queries":
        return request.param
    monkeypatch.setattr(dispatch, "schedule_for", lambda *_: QUERIES)
    return "sparse"


each_strategy = pytest.mark.parametrize("strategy", STRATEGIES, indirect=True)


def qkv(heads, kv_heads, q_len=N, k_len=N, dtype=torch.float64):
    shapes = [(2, heads, q_len, 4), (2, kv_heads, k_len, 4), (2, kv_heads, k_len, 6)]
    return [randn(*shape, seed=i, dtype=dtype).requires_grad_() for i, shape in enumerate(shapes)]


def spread(mesh, tensors, placement):
    places = (placement_named(placement, 2, t.size(2), mesh.size()) for t in tensors)
    return [distribute_tensor(t, mesh, [place]) for t, place in zip(tensors, places, strict=True)]


def with_gradients(outputs, inputs):
    weights = (randn(*out.shape, seed=9, dtype=out.dtype) for out in outputs)
    loss = sum((o.where(o.isfinite(), 0) * w).sum() for o, w in zip(outputs, weights, strict=True))
    return [*outputs, *torch.autograd.grad(loss, inputs)]


def assert_all_match(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        assert_matches(got, wanted)


@pytest.fixture(scope="module")
def references():
    inputs = qkv(9, 3)
    return [
        (mask, with_gradients(dense_attention(*inputs, dense)[:1], inputs))
        for mask, dense in masks_by_name(9).values()
    ]


@each_strategy
@pytest.mark.parametrize("world_size", [2, 3, 4, 8])
def test_each_mask_with_9_and_3_heads(strategy, world_size, references):
    def run(mesh):
        for i, (mask, expected) in enumerate(references):
            placement = ["zigzag", "shuffled", "contiguous"][(i + world_size) % 3]
            inputs = spread(mesh, qkv(9, 3), placement)
            out = attention(*inputs, mask, strategy=strategy)
            assert out.placements == inputs[0].placements
            assert_all_match(with_gradients([out], inputs), expected)

    on_threads(world_size, run)


@pytest.mark.parametrize("strategy", ["ulysses", "hybrid:2", "queries"], indirect=True)
@pytest.mark.parametrize(("heads", "kv_heads"), [(1, 1), (2, 1), (6, 3), (28, 7), (5, 5), (10, 1)])
@ranks(4)
def test_any_heads_and_fewer_tokens_than_ranks(mesh, strategy, heads, kv_heads):
    for q_len, k_len in [(1, 1), (3, 5), (19, 11)]:
        inputs, dense = qkv(heads, kv_heads, q_len, k_len), torch.ones(q_len, k_len).tril().bool()
        expected = with_gradients(dense_attention(*inputs, dense)[:1], inputs)
        inputs = spread(mesh, inputs, "zigzag")
        out = attention(*inputs, masks.causal(), strategy=strategy)
        assert_all_match(with_gradients([out], inputs), expected)


@each_strategy
@ranks(4)
def test_all_that_is_given_by_head_gets_its_gradient(mesh, strategy):
    def learned():
        bias = randn(1, 6, N, N, seed=3).masked_fill(K > Q, -math.inf)
        return [t.requires_grad_() for t in (bias, randn(6, seed=4) / 50, randn(6, seed=5))]

    inputs, (bias, slopes, sinks) = qkv(6, 2), learned()
    q, k, v = inputs[0], *(t.repeat_interleave(3, 1) for t in inputs[1:])
    scores = q @ k.mT / 2 + slopes[:, None, None] * (Q - K) + bias
    scores = torch.cat([scores, sinks[:, None, None].expand(2, -1, N, 1)], -1)
    state = scores.softmax(-1)[..., :-1] @ v, scores.logsumexp(-1)
    expected = with_gradients(state, [*inputs, bias, slopes, sinks])

    inputs, (bias, slopes, sinks) = spread(mesh, qkv(6, 2), "shuffled"), learned()
    state = attention(
        *inputs,
        bias,
        score_mod=lambda score, b, h, i, j: score + slopes[h] * (i - j),
        sinks=sinks,
        return_lse=True,
        strategy=strategy,
    )
    assert_all_match(with_gradients(state, [*inputs, bias, slopes, sinks]), expected)


@each_strategy
@ranks(4)
def test_backward_drops_what_forward_dropped(mesh, strategy):
    q, v = torch.zeros(1, 6, 32, 32), torch.eye(32).repeat(1, 6, 1, 1).requires_grad_()
    q, v = spread(mesh, [q, v], "zigzag")
    weights, _ = sharded_attention(q, q, v, None, strategy=strategy, dropout_p=0.5)
    weights.sum().backward()
    assert_matches(whole(v.grad)[..., 0], whole(weights).sum(2))
    assert len(whole(weights).view(-1, 32).unique(dim=0)) == 6 * 32


@each_strategy
@ranks(8)
def test_bf16_is_as_close_as_on_one_device(mesh, strategy):
    inputs = qkv(9, 3, dtype=torch.bfloat16)
    exact = [t.detach().double().requires_grad_() for t in inputs]
    upstream = randn(2, 9, N, 6, dtype=torch.bfloat16)

    def results(out, tensors):
        return [out, *torch.autograd.grad((out * upstream.to(out.dtype)).sum(), tensors)]

    truth = results(dense_attention(*exact, K <= Q)[0], exact)
    single = results(attention(*inputs, masks.causal()), inputs)
    inputs = spread(mesh, inputs, "zigzag")
    ours = results(attention(*inputs, masks.causal(), strategy=strategy), inputs)
    for got, one_device, wanted in zip(ours, single, truth, strict=True):
        assert (whole(got) - wanted).norm() <= 1.5 * (one_device - wanted).norm()


@pytest.mark.parametrize("name", [*STRATEGIES[:-1], "hybrid:2"])
@ranks(4)
def test_a_model_under_the_style(mesh, name):
    reference, model = (initialized(LanguageModel()) for _ in range(2))
    parallelize_module(model, mesh, ContextParallel(strategy=name))
    ids = randint(20, 2, 23)
    losses = [one(ids, ids)[0] for one in (model, reference)]
    sum(losses).backward()
    assert_matches(*losses)
    assert_same_gradients(model, reference)


@pytest.fixture
def received(monkeypatch):
    """For each rank, the bytes from each peer in each of attention's messages."""
    log, start = {}, exchange.InFlight.__init__

    def logged(self, message, send, receive, *rest):
        width = math.prod(message.shape[1:]) * message.element_size()
        log.setdefault(dist.get_rank(), []).append([n * width for n in receive])
        start(self, message, send, receive, *rest)

    monkeypatch.setattr(exchange.InFlight, "__init__", logged)
    return log


@pytest.mark.parametrize("name", [*STRATEGIES[:-1], "hybrid:2"])
@pytest.mark.parametrize("mask", [masks.causal(), masks.sliding_window(9)], ids=str)
def test_the_plan_counts_the_bytes_that_travel(name, mask, received):
    shape = {"batch": 2, "heads": 9, "kv_heads": 3, "head_dim": 4, "dtype": torch.float64}
    made = plan(
        mask, N, 8, placement=ZigZagShard(2), strategy=name, profile=Profile.typical("cpu"), **shape
    )
    q, k, _ = qkv(9, 3)
    on_threads(8, lambda mesh: attention(*spread(mesh, [q, k, k], "zigzag"), made))
    counted = tuple(sum(map(sum, received[rank])) for rank in range(8))
    assert made.estimates[name].bytes_received == counted
    if name != "auto":
        assert made.bytes_received(2 * 3 * 8 * 8) == counted


def test_a_ring_holds_one_shard_while_the_next_arrives(received):
    on_threads(8, lambda mesh: attention(*spread(mesh, qkv(2, 1), "zigzag"), strategy="ring"))
    for rank, messages in received.items():
        senders = [[peer for peer, size in enumerate(sizes) if size] for sizes in messages]
        assert senders == [[(rank - distance) % 8] for distance in range(1, 8)]


def test_hybrid_swaps_heads_inside_nodes_only(received, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: f"node {dist.get_rank() // 2}")
    on_threads(6, lambda mesh: attention(*spread(mesh, qkv(2, 2), "zigzag"), strategy="hybrid"))
    for rank, messages in received.items():
        senders = [[peer for peer, size in enumerate(sizes) if size] for sizes in messages]
        assert senders == [[rank ^ 1], [(rank - 2) % 6], [(rank - 4) % 6], [rank ^ 1]]


@pytest.mark.parametrize("strategy", ["queries"], indirect=True)
@ranks(2)
def test_queries_from_both_ends_of_a_shard_travel(mesh, strategy):
    numbers = torch.repeat_interleave(torch.tensor([45, 50, 46]))  # rank 1 holds 36 to 105
    inputs = qkv(2, 1)
    expected = with_gradients(dense_attention(*inputs, numbers[:, None] == numbers), inputs)
    inputs, mask = spread(mesh, inputs, "zigzag"), masks.documents([45, 50, 46], causal=False)
    state = attention(*inputs, mask, strategy=strategy, return_lse=True)
    assert_all_match(with_gradients(state, inputs), expected)


@pytest.mark.parametrize("whole_queries", [False, True])
def test_few_queries_travel_instead_of_many_keys(received, whole_queries):
    inputs = qkv(4, 4, 8, 60000)
    expected = with_gradients(dense_attention(*inputs)[:1], inputs)

    def run(mesh):
        plain = qkv(4, 4, 8, 60000)
        tensors = spread(mesh, plain, "zigzag")
        tensors[0] = plain[0] if whole_queries else tensors[0]
        assert_all_match(with_gradients([attention(*tensors)], tensors), expected)

    on_threads(4, run)
    assert sum(sum(map(sum, own)) for own in received.values()) < inputs[1].nbytes / 100


def test_the_choice_does_not_depend_on_grad_mode(monkeypatch):
    schedules, plan_rank = Counter(), dispatch.plan_rank
    monkeypatch.setattr(
        dispatch, "plan_rank", lambda *args: schedules.update(args[-1:]) or plan_rank(*args)
    )

    def run(mesh):
        for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
            inputs = spread(mesh, qkv(8, 8, 1024, 1024), "contiguous")
            with mode():
                attention(*inputs, masks.causal())

    on_threads(2, run)
    assert list(schedules.values()) == [6] and SPARSE not in schedules


@ranks(4)
def test_a_split_that_does_not_divide_the_mesh_raises_at_set_up(mesh):
    message = r"over 3 ranks, which does not divide the mesh of 4. Choose one of \[1, 2, 4\]"
    with pytest.raises(ValueError, match=message):
        parallelize_module(LanguageModel(), mesh, ContextParallel(strategy="hybrid:3"))
    with pytest.raises(ValueError, match=message):
        attention(*spread(mesh, qkv(2, 2), "zigzag"), strategy="hybrid:3")
    with pytest.raises(ValueError, match=message):
        plan(None, 8, 4, strategy="hybrid:3")
    for unknown in ("hybrid:0", "hybrid:", "Ring", "queries", None):
        with pytest.raises(ValueError, match="'ring', 'all_gather', 'ulysses', 'hybrid', or"):
            ContextParallel(strategy=unknown)


class TestOnProcesses(ProcessTest):
    world_size = 4

    def test_each_strategy(self):
        mesh, case = self.mesh, cases.documents([[60, 0, 7, 74], [2, 138, 1]])
        for heads, kv_heads in [(9, 3), (2, 1)]:
            inputs = qkv(heads, kv_heads)
            expected = with_gradients(dense_attention(*inputs, case.dense[:, None]), inputs)
            inputs = spread(mesh, inputs, "shuffled")
            for name in STRATEGIES[:-1]:
                state = attention(*inputs, case.mask, strategy=name, return_lse=True)
                assert_all_match(with_gradients(state, inputs), expected)


def test_the_profiler_sees_the_phases():
    def run(mesh):
        inputs = spread(mesh, qkv(2, 2), "zigzag")
        is_watched = mesh.get_local_rank() == 0
        with torch.profiler.profile() if is_watched else nullcontext() as profile:
            for name in ("auto", "hybrid:2"):
                attention(*inputs, strategy=name).sum().backward()
        return is_watched and {event.name for event in profile.events()}

    phases = "choose,plan,pack,fetch,wait,tiles,tiles backward,return,swap heads"
    assert on_threads(4, run)[0] >= {f"dtensor_cp::{name}" for name in phases.split(",")}


@pytest.mark.parametrize("kind", [Kind.CAUSAL, Kind.FULL])
def test_the_halves_of_a_large_tile_share_no_row(kind):
    halves = halve((Tile((0, 4096), (0, 4096), kind),))
    counts = torch.zeros(2, 4096, 4096, dtype=torch.int8)
    for own, tiles in zip(counts, halves, strict=True):
        for tile in tiles:
            part = own[slice(*tile.rows), slice(*tile.keys)]
            part += torch.ones_like(part).tril() if tile.kind is Kind.CAUSAL else 1
    whole = torch.ones_like(counts[0])
    assert torch.equal(counts[0] + counts[1], whole.tril() if kind is Kind.CAUSAL else whole)
    assert not (counts[0].any(1) & counts[1].any(1)).any()
    assert 0.9 < counts[0].sum() / counts[1].sum() < 1.1
