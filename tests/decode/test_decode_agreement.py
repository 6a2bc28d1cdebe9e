"""Ranks that decode or merge states with unlike arguments all raise, and say what differs."""

import math
import socket
import threading
from collections import Counter
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from dtensor_cp import ShardedKVCache, all_reduce_state, tree_decode
from dtensor_cp._checks import checksums
from dtensor_cp._core.lockstep import watchdog
from dtensor_cp._decode import schedule
from dtensor_cp._decode.agreement import Agreement, _faults
from dtensor_cp._decode.merge import reduced
from dtensor_cp._kernels.interface import Scores
from dtensor_cp._kernels.triton import launching
from dtensor_cp._tensor.context import ranks_of
from tests.helpers.decode_cases import attended, collectives_run, merged
from tests.helpers.harness import assert_matches, on_threads, randn, ranks
from tests.helpers.stand_ins import DEVICE, gpu, run_in_the_interpreter, runs_kernels

Q, K, SINKS = randn(2, 6, 1, 8), randn(2, 2, 12, 8, seed=1), randn(6, seed=2)
ONE_ROW = Q.clone()
ONE_ROW[1, 5, 0, 3] += 0.01
# What the other ranks pass, what the last passes, and the difference that the error must name.
CALLS = [
    ({}, {"q": randn(2, 6, 1, 8, seed=3)}, "q differs between ranks 0 and"),
    ({}, {"q": ONE_ROW}, "q differs"),
    ({}, {"q": -Q}, "q differs"),
    ({}, {"q": Q.flip(0)}, "q differs"),
    ({}, {"q": Q.flip(3)}, "q differs"),
    ({}, {"scale": 1}, r"scale differs .*: 0.35\d+ against 1"),
    ({}, {"softcap": 30.0}, "softcap .*: None against 30"),
    ({}, {"causal": False}, "causal differs"),
    ({"window": 4}, {"window": 5}, "window .*: 4 against 5"),
    ({}, {"sinks": SINKS}, "sinks .*: absent against"),
    ({"sinks": SINKS}, {"sinks": -SINKS}, "sinks differs"),
    ({"query_start": 3}, {"query_start": [3, 4]}, "query_start differs"),
    ({"window": 4}, {"window": 4, "positions": torch.arange(12)}, "whether positions are given"),
    ({}, {"k": K[:, :1], "v": K[:, :1]}, "the number of KV heads .*: 2 against 1"),
    ({}, {"q": Q.view(2, 2, 3, 8), "causal": False}, r"the shape of q .*\(2, 2, 3, 8\)"),
    (
        dict(zip("qkv", (t.half() for t in (Q, K, K)), strict=True)),
        dict(zip("qkv", (t.bfloat16() for t in (Q, K, K)), strict=True)),
        "the dtype of q .*: torch.float16 against torch.bfloat16",
    ),
]


def is_last(mesh):
    return mesh.get_local_rank() == mesh.size() - 1


def decoded(mesh, **changes):
    arguments = {"q": Q, "k": K, "v": K} | changes
    on_device = (v.to(mesh.device_type) if torch.is_tensor(v) else v for v in arguments.values())
    return tree_decode(mesh=mesh, **dict(zip(arguments, on_device, strict=True))).cpu()


def check_calls(mesh, calls=CALLS):
    for usual, odd, message in calls:
        with pytest.raises(ValueError, match=f"Ranks disagree: .*{message}"):
            decoded(mesh, **(odd if is_last(mesh) else usual))
    assert_matches(decoded(mesh), attended(Q, K, K))  # copies of the keys change nothing


@pytest.fixture(params=["exchange", "scatter", "nodes", "scatter on nodes"])
def world_size(request, monkeypatch):
    if "scatter" in request.param:
        monkeypatch.setattr(schedule, "_SMALL_BYTES", 0)
    if "nodes" in request.param:
        monkeypatch.setattr(socket, "gethostname", lambda: f"node {dist.get_rank() // 2}")
    schedule.collectives.cache_clear()
    yield {"exchange": 3, "scatter": 5}.get(request.param, 6)
    schedule.collectives.cache_clear()


def test_each_difference_in_a_step(world_size):
    on_threads(world_size, lambda mesh: check_calls(mesh, CALLS[: 99 if world_size == 3 else 6]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@ranks(2)
def test_rounding_and_strides_are_no_difference(mesh, dtype):
    q, k = randn(64, 16, 1, 64, dtype=dtype), randn(64, 1, 3, 64, seed=1, dtype=dtype)
    q[0], q[1, 0] = 0, math.nan
    noisy = (q * (1 + torch.finfo(dtype).eps * randn(*q.shape, seed=2).sign())).to(dtype)
    strided = noisy.transpose(0, 3).contiguous().transpose(0, 3)
    own, scale = (strided, 1 / math.sqrt(64)) if is_last(mesh) else (q, None)
    out = tree_decode(own, k, k, mesh, scale=scale)
    tolerance = 16 * torch.finfo(dtype).eps
    torch.testing.assert_close(out[2:].double(), attended(q, k, k)[2:], rtol=0, atol=tolerance)
    own[63, 15] = own[63, 14 + is_last(mesh)]  # but one row in a thousand is
    with pytest.raises(ValueError, match="q differs"):
        tree_decode(own, k, k, mesh)


@ranks(2)
def test_each_difference_in_a_cache(mesh):
    real = torch.ones(2, 12, dtype=torch.bool)
    steps = {
        "q differs": lambda cache, odd: cache.attend(Q + odd),
        "scale differs": lambda cache, odd: cache.attend(Q, scale=1 + odd),
        "layer differs": lambda cache, odd: cache.attend(Q, odd),
        "length .*: 12 against 11": lambda cache, odd: cache.crop(12 - odd) or cache.attend(Q),
        "reorder's rows": lambda cache, odd: cache.reorder([0, odd]) or cache.attend(Q),
        "attention_mask differs": lambda cache, odd: cache.attend(
            Q, attention_mask=real.triu(odd), sinks=SINKS
        ),
    }
    for message, step in steps.items():
        cache = ShardedKVCache(mesh)
        cache.append(K, K), cache.append(K, K, 1)
        with pytest.raises(ValueError, match=message):
            step(cache, int(is_last(mesh)))
    cache = ShardedKVCache(mesh, window=4 + is_last(mesh))
    cache.append(K, K)
    with pytest.raises(ValueError, match="window differs"):
        cache.attend(Q)


@ranks(3)
def test_each_difference_in_a_state(mesh):
    out, lse = torch.ones(2, 3, 8), torch.zeros(2, 3)
    for usual, odd, message in [
        ((out.half(), lse), (out.bfloat16(), lse), "dtype of out .*float16 against .*bfloat16"),
        ((out, lse), (out.transpose(0, 1), lse.T), r"shape of out .*\(3, 2, 8\)"),
        ((out[0, :2], lse[0, :2]), (out[0, :2], lse[0, :2].double()), "the dtype of lse"),
    ]:
        own = [t.clone() for t in (odd if is_last(mesh) else usual)]
        with pytest.raises(ValueError, match=message):
            all_reduce_state(*own, mesh)
        assert own[0].eq(1).all() and not own[1].any()
    with pytest.raises(ValueError, match="base differs"):
        all_reduce_state(out.clone(), lse.clone(), mesh, base=2 + is_last(mesh))
    state = all_reduce_state(out.double(), lse.double(), mesh)
    torch.testing.assert_close(state, merged([out] * 3, [lse] * 3))


def check_late_fault(world_size, changes, message, device="cpu"):
    all_here = threading.Barrier(world_size)

    def run(mesh):
        assert_matches(decoded(mesh), attended(Q, K, K))
        with collectives_run() as calls:
            out = decoded(mesh, **changes if is_last(mesh) else {})
        assert len(calls) <= 4  # those of the merge, and none to find the cause
        assert out[1, 5].isnan().all()
        assert_matches(out.where(~out.isnan(), attended(Q, K, K)), attended(Q, K, K))
        with pytest.raises(RuntimeError, match=f"(?s)disagreed in an earlier call.*{message}"):
            all_here.wait(60)  # or the first rank to raise would stop the others a call early
            decoded(mesh)

    on_threads(world_size, run, device)


LATE = [({"q": ONE_ROW}, "q differs"), ({"scale": 0.5}, "an option.*scale is 0.5")]


@pytest.fixture
def no_waiting(monkeypatch):
    monkeypatch.setattr(checksums, "is_compared_late", lambda tensor: True)
    monkeypatch.setattr(watchdog, "_TICK_S", 0.02)


@pytest.mark.parametrize(("changes", "message"), LATE)
def test_a_host_that_may_not_wait_gets_nan_and_then_an_error(
    no_waiting, world_size, changes, message
):
    check_late_fault(world_size, changes, message)


def test_a_rank_whose_device_is_behind_raises_too(no_waiting):
    def run(mesh):
        decoded(mesh, q=Q + is_last(mesh))
        if is_last(mesh):  # as if the fault had not yet reached its host
            _faults[mesh.get_group()][Q.device][1].zero_()
        with pytest.raises(RuntimeError, match="earlier call, which gave NaN: q differs"):
            decoded(mesh)

    on_threads(2, run)


def test_the_check_takes_two_kernels_and_reads_nothing(no_waiting, monkeypatch):
    """On meta tensors, which no host can read."""
    launches, ops = [], Counter()

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            is_launch = not func.is_view and "empty" not in func.__name__
            ops[func.__name__] += is_launch and getattr(args[0], "is_meta", False)
            return func(*args, **(kwargs or {}))

    monkeypatch.setattr(launching, "runs_on", lambda tensor: tensor.is_meta)
    monkeypatch.setattr(launching, "launch", lambda name, *_, **__: launches.append(name))
    monkeypatch.setattr(torch.distributed, "all_to_all_single", lambda *_: None)

    def run(mesh):
        q = Q.to("meta")
        agreement = Agreement.of_decoding(q, q, Scores(), {}, {"sinks": SINKS.to("meta")})
        state = torch.empty_like(q), q.new_empty(q.shape[:3])
        with nullcontext() if is_last(mesh) else Counting():
            reduced(*state, ranks_of(mesh), agreement)

    on_threads(2, run)
    assert Counter(launches) == {"fingerprint.take": 2, "fingerprint.compare": 2, "decode.merge": 2}
    assert +ops == {"copy_.default": 3}  # out, lse and fingerprints, into the message


@pytest.mark.slow
def test_in_the_interpreter():
    run_in_the_interpreter(__file__, "-k", "kernels_find")


@runs_kernels
@pytest.mark.parametrize("scattered", [False, True])
def test_the_kernels_find_the_same(monkeypatch, request, scattered):
    monkeypatch.setattr(checksums, "is_compared_late", lambda tensor: False)
    monkeypatch.setattr(schedule, "_SMALL_BYTES", 0 if scattered else 2**19)
    schedule.collectives.cache_clear()
    request.addfinalizer(schedule.collectives.cache_clear)
    calls = [CALLS[i] for i in ((1, 5) if scattered else (1, 2, 10, 11))]

    def run(mesh):
        check_calls(mesh, calls)
        strided = Q.transpose(0, 3).contiguous().transpose(0, 3) * (1 + 1e-12)
        out = decoded(mesh, q=strided if is_last(mesh) else Q, query_start=999)
        assert_matches(out, attended(Q, K, K))

    with gpu() as launches:
        on_threads(5 if scattered else 3, run, DEVICE)
        monkeypatch.setattr(checksums, "is_compared_late", lambda tensor: True)
        check_late_fault(3, *LATE[0], DEVICE)
    assert {"fingerprint.take", "fingerprint.compare"} <= {name for name, _ in launches}
