"""What "auto" chooses where the right answer is plain, and the profiles that it chooses from."""

import json
import logging
import pickle
from dataclasses import replace

import pytest
import torch
from torch.distributed.tensor import Shard

from dtensor_cp import masks, plan
from dtensor_cp._planning.profile import Profile

GPU = Profile.typical("cuda")
FREE = replace(GPU, call_time=1e-15, memory_bandwidth=1e30, latency=1e-15, bandwidth=1e30)
LONG = 2**17


def test_compute_alone_is_the_flops_of_the_busiest_rank():
    made = plan(None, LONG, 8, profile=FREE, batch=2, heads=12, kv_heads=4, head_dim=64)
    forward = 2 * 12 * 4 * 64 * LONG**2 / 8 / FREE.attention_flops
    assert made.estimates["sparse"].forward_seconds == pytest.approx(forward)
    assert made.estimates["ring"].seconds == pytest.approx(3.5 * forward)
    assert made.estimates["ulysses"].seconds == pytest.approx(3.5 * forward * 16 / 12)


@pytest.mark.parametrize("full_duplex", [True, False])
def test_transfer_alone_is_bytes_over_bandwidth(full_duplex):
    profile = replace(FREE, attention_flops=1e30, bandwidth=1e9, full_duplex=full_duplex)
    sparse = plan(None, 1000, 2, profile=profile, heads=1, head_dim=8).estimates["sparse"]
    one_way = 500 * 16 * 2 / 1e9 * (1 if full_duplex else 2)
    assert sparse.forward_seconds == pytest.approx(one_way)
    assert sparse.seconds == pytest.approx(4 * one_way)  # K/V twice, and gradients in fp32


def test_local_work_hides_a_shorter_transfer():
    times = [
        plan(None, LONG, 2, profile=replace(FREE, bandwidth=rate)).estimates
        for rate in (1e30, 1e10)
    ]
    assert times[1]["sparse"].seconds == pytest.approx(times[0]["sparse"].seconds)
    assert times[1]["ulysses"].seconds > 1.05 * times[0]["ulysses"].seconds


def test_a_transport_that_needs_the_core_is_not_hidden():
    free, busy = (
        plan(None, LONG, 2, profile=replace(FREE, bandwidth=1e12, transport_time=each))
        for each in (0, 1e-12)
    )
    handled = 2 * (LONG // 2) * 4096 * 4  # sent and received: K/V twice, and gradients in fp32
    more = busy.estimates["sparse"].seconds - free.estimates["sparse"].seconds
    assert more == pytest.approx(handled * 1e-12)


@pytest.mark.parametrize("device_type", ["cuda", "cpu"])
def test_all_documents_of_a_stage_share_one_call(device_type):
    profile = replace(FREE, attention_flops=1e30, call_time=1.0, device_type=device_type)
    made = plan(masks.documents([8] * 120 + [5000] + [8] * 120), 6920, 1, profile=profile)
    assert made.estimates["sparse"].forward_seconds == pytest.approx(1)


def test_ulysses_mends_a_placement_that_is_out_of_balance():
    made = plan(masks.causal(), LONG, 8, placement=Shard(1))
    assert made.chosen == "ulysses" and "predicted to be the fastest" in made.reason
    assert plan(masks.causal(), LONG, 8, placement=Shard(1), heads=1).chosen != "ulysses"


def test_short_documents_keep_their_keys_at_home():
    made = plan(masks.documents([1024] * 128), LONG, 8)
    assert made.chosen == "sparse" and not any(made.estimates["auto"].bytes_received)


def test_a_slow_link_between_nodes_calls_for_hybrid():
    profile = replace(GPU, cross_bandwidth=2e9, ranks_per_node=4)
    made = plan(masks.causal(), LONG, 16, profile=profile, heads=32, kv_heads=4)
    assert made.chosen == "hybrid:4"
    assert made.estimates["auto"] == made.estimates["hybrid"]


def test_memory_overrules_speed():
    problem = {"mask": masks.causal(), "seq_len": LONG, "world_size": 16, "heads": 4, "kv_heads": 1}
    roomy = replace(GPU, latency=0.01, ranks_per_node=1, cross_latency=0.01)
    free = plan(**problem, profile=roomy).estimates["auto"]
    tight = plan(**problem, profile=replace(roomy, workspace=free.memory - 1))
    assert tight.estimates["auto"].memory < free.memory
    assert tight.estimates["auto"].seconds > free.seconds and "does not" in tight.reason
    hopeless = plan(**problem, profile=replace(roomy, workspace=1))
    least = min(one.memory for one in hopeless.estimates.values())
    assert hopeless.estimates["auto"].memory == least and "Nothing fits" in hopeless.reason


def test_layers_add_up_and_choose_for_themselves():
    layers = [masks.causal(), masks.sliding_window(64), masks.sliding_window(64)]
    made, *each = (plan(mask, LONG, 8, placement=Shard(1)) for mask in (layers, *layers))
    assert made.chosen == "ulysses, sparse"
    total = sum(one.estimates["auto"].seconds for one in each)
    assert made.estimates["auto"].seconds == pytest.approx(total)


def test_a_fixed_strategy_says_so_and_counts_its_own_keys():
    made = plan(masks.sliding_window(4), 64, 4, strategy="all_gather")
    assert (made.chosen, made.reason) == ("all_gather", "all_gather was asked for.")
    assert made.keys_received == made.keys_sent == (48,) * 4
    assert pickle.loads(pickle.dumps(made)) == made


@pytest.mark.parametrize(("length", "world_size"), [(0, 4), (1, 4), (9, 1)])
def test_next_to_nothing(length, world_size):
    made = plan(masks.causal(), length, world_size)
    assert made.chosen in ("sparse", "queries") and made.reason
    assert all(len(one.bytes_received) == world_size for one in made.estimates.values())


def test_each_new_choice_is_logged(caplog):
    with caplog.at_level(logging.DEBUG, "dtensor_cp"):
        reason = plan(masks.causal(), 12345, 3).reason
    assert caplog.messages == [f"12345 queries and 12345 keys: {reason}"]


def test_a_shape_that_cannot_be():
    with pytest.raises(ValueError, match="kv_heads must divide heads, but they are 2 and 9"):
        plan(None, 8, 2, heads=9, kv_heads=2)
    with pytest.raises(TypeError, match="dtype must be"):
        plan(None, 8, 2, dtype="bf16")
    with pytest.raises(TypeError, match="profile must be a Profile or the path"):
        plan(None, 8, 2, profile=torch.float32)


# As format version 1 has it. Later releases must read this.
VERSION_1 = {
    "format": "dtensor-cp profile",
    "format_version": 1,
    "attention_flops": 6e10,
    "gemm_flops": 8e10,
    "call_time": 1e-4,
    "memory_bandwidth": 5000000000,
    "latency": 3e-4,
    "bandwidth": 1e9,
    "cross_latency": 4e-4,
    "cross_bandwidth": 1e8,
    "full_duplex": False,
    "score_time": 1e-9,
    "setup_time": 4e-4,
    "message_time": 2e-4,
    "transport_time": 0,
    "burst": 0,
    "cross_burst": 65536,
    "ranks_per_node": 2,
    "workspace": 1000,
    "device_type": "cpu",
    "measured_ranks": 4,
    "measured_nodes": 2,
}


def test_a_profile_survives_its_file(tmp_path):
    path = tmp_path / "profile.json"
    path.write_text(json.dumps(VERSION_1), encoding="utf-8-sig")
    profile = Profile.load(path)
    assert plan(None, 8, 2, profile=str(path)).profile == profile
    profile.save(path)
    assert json.loads(path.read_text()) == VERSION_1
    assert [file.name for file in tmp_path.iterdir()] == [path.name]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"\x80\x04pickle", "not a usable profile"),
        (b"[" * 10**5, "not a usable profile"),
        (b"[]", 'lacks "format"'),
        ({"format_version": 2}, "Upgrade dtensor-cp"),
        ({"format_version": "1"}, "is .1., and this release reads the number 1. Write"),
        ({"speed": 1}, "'speed' is not one of"),
        ({"latency": -1}, "latency must be a positive number"),
        ({"latency": float("nan")}, "latency must be a positive number"),
        ({"ranks_per_node": 1.5}, "ranks_per_node must be a positive integer"),
        ({"bandwidth": 10**400}, "bandwidth must be a positive number"),
        ({"device_type": "\x1b[2J"}, "device_type must be a name"),
        ({"full_duplex": 1}, "full_duplex must be true or false"),
        (b'{"format": "dtensor-cp profile", "format_version": 1}', "it lacks attention_flops"),
    ],
    ids=range(13),
)
def test_a_bad_profile_names_its_file_and_its_fault(tmp_path, text, message):
    path = tmp_path / "bad.json"
    path.write_bytes(text if isinstance(text, bytes) else json.dumps(VERSION_1 | text).encode())
    with pytest.raises(ValueError, match=f"bad.json.*{message}"):
        Profile.load(path)
