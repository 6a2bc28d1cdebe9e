"""What is settled before any traffic: groups, sizes, waits, and that the stages can finish."""

import pytest

from dtensor_cp.replay import Row, Workload, replay
from dtensor_cp.replay._topology import Topology

END = Row("epoch_end")
ALONE = "0 1 2 3 4 5 6 7"


def dry(*stages, **options):
    return replay(Workload(*stages), dry_run=True, **options)


def transfer(direction, size=8):
    return Row("isend" if "send" in direction else "irecv", size=size, direction=direction)


def spelt(groups):
    return " ".join("".join(map(str, group)) for group in sorted(groups))


@pytest.mark.parametrize(
    ("group", "with_pp", "with_ep"),
    [
        ("tp", "01 23 45 67", "01 23 45 67"),
        ("dp", "02 13 46 57", "0246 1357"),
        ("pp", "04 15 26 37", ALONE),
        ("ep", ALONE, "02 13 46 57"),
        ("ep_tp", "01 23 45 67", "0123 4567"),
        ("ep_dp", "02 13 46 57", "04 15 26 37"),
        ("all", "01234567", "01234567"),
    ],
)
def test_groups_equal_those_of_aicbs_generator(group, with_pp, with_ep):
    assert spelt(Topology(8, tp=2, pp=2).groups(group)) == with_pp
    assert spelt(Topology(8, tp=2, ep=2).groups(group)) == with_ep


def test_cp_lies_between_tp_and_ep():
    topology = Topology(8, tp=2, cp=2, ep=2)
    assert spelt(topology.groups("cp")) == "02 13 46 57"
    assert spelt(topology.groups("ep_tp")) == "0145 2367"
    assert spelt(Topology(8, tp=2, cp=4).groups("cp", "block:2")) == "02 13 46 57"
    assert spelt(Topology(6, cp=6).groups("cp", "stride:2")) == "024 135"
    assert spelt(Topology(8, tp=2, pp=4).groups("embedding")) == "06 17 2 3 4 5"


@pytest.mark.parametrize(
    ("operation", "size", "scale", "expected"),
    [
        ("all_reduce", 0, 1, 0),
        ("all_reduce", 1, 1, 2),
        ("all_reduce", 40960, 0.1, 4096),
        ("broadcast", 4096, 1e-9, 2),
        ("all_gather", 10, 1, 16),
        ("reduce_scatter_tensor", 1000, 3, 3000),
        ("all_to_all", 2, 1, 8),
    ],
)
def test_sizes_are_scaled_and_padded(operation, size, scale, expected):
    result = dry([Row(operation, "dp", size)], scale=scale, world_size=4)
    assert result.to_dict()["table"][0]["bytes"] == expected


def test_options_choose_the_rows():
    step = [
        Row("all_reduce", "tp", 8, stage="forward.x"),
        Row("all_reduce", "tp", 8, stage="backward.x"),
        Row("computation", seconds=1),
        transfer("send_next"),
        END,
    ]
    rows = [Row("barrier"), END, *step * 3]
    assert dry(rows).operations == dict(barrier=1, epoch_end=4, all_reduce=6, computation=3)
    cut = dry(rows, iterations=2, overlap_backward=True, compute="skip")
    assert cut.operations == dict(barrier=1, epoch_end=3, all_reduce=2)
    assert dry(rows, iterations=9).to_dict()["iterations"] == 3
    assert [line["count"] for line in dry(rows).to_dict()["table"]] == [6, 3]
    with pytest.raises(ValueError, match="measures nothing"):
        _ = cut.iteration_seconds


def test_unlike_sizes_get_one_warning():
    rows = [Row("all_reduce", "tp", 8, group_size=8), Row("reduce", "dp", 8, group_size=16, root=9)]
    with pytest.warns(UserWarning, match="tp is 2 here and 8 there; dp is 1 here and 16") as caught:
        dry(rows * 5, tp=2)
    assert len(caught) == 1


def test_rows_in_flight_together_have_buffers_of_their_own():
    def buffers(**later):
        rows = [Row("all_reduce", "dp", 4096, **later), Row("computation", seconds=0)]
        return dry(rows * 9 + [END] + rows * 9).to_dict()["buffer_bytes"]

    assert buffers() == buffers(overlap=True) == buffers(wait_after=1) == 4096
    assert buffers(wait_after=2) == 2 * 4096
    assert buffers(wait_after=1000) == 9 * 4096


def test_stages_that_both_send_first_finish_only_as_a_batch():
    first = [transfer("send_next"), transfer("recv_next")]
    second = [transfer("send_prev"), transfer("recv_prev")]
    assert dry(first, second).operations == dict(isend=1, irecv=1)
    apart = Row("all_reduce", "tp", 8)
    with pytest.raises(ValueError, match=r"deadlock. Stage 0 waits in send_next, while stage 1 wa"):
        dry([first[0], apart, first[1]], [second[0], apart, second[1]])


PP = Row("all_reduce", "pp", 8)
UNEVEN = Row("all_to_all", "cp", splits=[[0, 2], [4, 0]])


@pytest.mark.parametrize(
    ("stages", "options", "message"),
    [
        ([[transfer("send_next")], [END]], {}, "stage 1 has ended"),
        ([[transfer("send_next")]], dict(pp=2), "stage 1 has ended"),
        ([[transfer("send_next")], [transfer("recv_prev", 6)]], {}, "of 6 bytes does not match"),
        ([[PP], [Row("broadcast", "pp", 8)]], {}, r"stages\[1\]\[0\].operation: .* not match"),
        ([[PP, PP], [PP]], {}, r"stages\[0\]\[1\].*deadlock"),
        ([[PP, Row("barrier")], [Row("barrier"), PP]], {}, "deadlock"),
        ([[PP], [PP]], dict(pp=4), "has 2 pipeline stages, but pp is 4"),
        ([[PP]], dict(tp=2, ep=2, world_size=6), "multiple of 4 ranks, not 6"),
        ([[UNEVEN]], dict(cp=4), "is for 2 ranks, but the cp group has 4"),
        ([[Row("computation", seconds=[1, 2])]], dict(cp=3), "is for 2 ranks"),
        ([[Row("all_to_all", "cp", splits=UNEVEN.splits, subgroup="block:1")]], {}, "outside"),
        ([[Row("barrier", "cp", subgroup="stride:3")]], dict(cp=4), "3 does not divide"),
        ([[Row("computation", shapes=[[1, 1], [1, 1]])]], dict(compute="sleep"), "no time"),
        ([[Row("all_reduce", "dp", 2**40)]], {}, "need 1 TiB, and the limit is 64 GiB. Pass --sc"),
        ([[Row("all_reduce", "dp", 10**19)]], {}, "the limit is 64 GiB"),
        ([[Row("computation", shapes=[[2**20] * 2] * 2)]], {}, "Pass --compute skip"),
        ([[PP]], dict(scale=float("nan")), "scale needs"),
        ([[PP]], dict(iterations=0), "iterations needs"),
        ([[PP]], dict(tp=0, world_size=2), "tp needs"),
        ([[PP]], dict(world_size=10**9), "limit is 131,072 ranks"),
    ],
)
def test_what_cannot_run_is_refused(stages, options, message):
    with pytest.raises(ValueError, match=message):
        dry(*stages, **options)


def test_embedding_rows_of_one_end_alone_do_not_hang():
    embedding = Row("all_reduce", "embedding", 8, group_size=2)
    assert dry([embedding], [END], [embedding]).to_dict()["table"][0]["group_size"] == 2
    with pytest.warns(UserWarning, match="embedding rows run on one rank"):
        assert dry([PP], [PP], [PP, embedding]).to_dict()["table"][0]["group_size"] == 1
