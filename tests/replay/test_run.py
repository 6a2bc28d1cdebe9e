"""Replays and recordings on gloo."""

import csv
import json
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from dtensor_cp import Profile, ZigZagShard, attention, distribute_tensor, masks, plan
from dtensor_cp.replay import Row, Workload, _world, calibrate, record, replay
from dtensor_cp.replay._calibration import kernel, measure
from dtensor_cp.replay._check import Checker
from dtensor_cp.replay._row import COLLECTIVES
from tests.helpers.harness import ProcessTest, on_threads, randn

SAMPLES = Path(__file__).parents[2] / "samples"
END = Row("epoch_end")
SPLITS = [[0, 10, 0, 5000], [2, 0, 0, 0], [0, 0, 0, 0], [64, 7, 0, 6]]


def collectives(workload):
    return [row for row in workload.stages[0] if row.operation in COLLECTIVES]


class TestReplay(ProcessTest):
    world_size = 4

    def test_every_collective_delivers_at_every_size(self):
        rows = [
            Row(operation, group, size, root=1, overlap=overlap)
            for operation in COLLECTIVES
            for group, size in [("all", 0), ("all", 1), ("all", 9001), ("tp", 5000), ("pp", 6)]
            for overlap in (False, True)
        ]
        with pytest.warns(UserWarning, match="wrap") if self.rank == 0 else nullcontext():
            result = replay(Workload(rows), tp=2, check=True)
        assert result.operations == dict.fromkeys(COLLECTIVES, 10)

    def test_torch_gets_the_right_ranks_and_sizes(self):
        rows = [
            Row("broadcast", "dp", 100, root=1),
            Row("all_gather", "tp", 100),
            Row("all_to_all", "all", splits=SPLITS),
        ]
        seen = {}

        def spy(name, describe):
            original = getattr(dist, name)

            def call(*args, **kwargs):
                if args[0][0].dtype == torch.bfloat16 if len(args[0]) else True:
                    seen[name] = describe(*args)
                return original(*args, **kwargs)

            return mock.patch.object(dist, name, call)

        ranks = dist.get_process_group_ranks
        with (
            spy("broadcast", lambda x, root, group: (x.nbytes, root, ranks(group))),
            spy("all_gather", lambda parts, x, group: (x.nbytes, ranks(group))),
            spy("all_to_all_single", lambda out, x, received, sent: (received, sent)),
        ):
            replay(Workload(rows), tp=2)
        t, halves = self.rank % 2, [[-(-size // 2) for size in line] for line in SPLITS]
        assert seen == {
            "broadcast": (100, t + 2, [t, t + 2]),
            "all_gather": (50, [self.rank - t, self.rank - t + 1]),
            "all_to_all_single": ([line[self.rank] for line in halves], halves[self.rank]),
        }

    def test_the_check_finds_one_wrong_value_on_one_rank(self):
        rows = [Row(operation, "all", 9000) for operation in COLLECTIVES[1:]]
        verify = Checker.verify
        for victim, row in enumerate(rows):

            def damaged(checker, i, call, victim=victim):
                if i == victim and self.rank == 0:
                    output = call.message.output if len(call.message.output) else call.message.input
                    output[-1 if victim % 2 else 0] -= 1
                verify(checker, i, call)

            message = (
                f"{row.operation} on the all group delivered wrong values to rank 0.*all: 1\\."
            )
            with (
                mock.patch.object(Checker, "verify", damaged),
                pytest.raises(RuntimeError, match=message),
            ):
                replay(Workload(rows), check=True)

    def test_the_check_finds_messages_that_never_left(self):
        workload = Workload.load(SAMPLES / "pipeline.csv")
        with (
            mock.patch.object(dist, "batch_isend_irecv", return_value=[]),
            pytest.raises(RuntimeError, match=r"pipeline\.csv, line \d+.*irecv.*in all: 8\."),
        ):
            replay(workload, tp=2, check=True)

    def test_calibration_on_two_nodes(self):
        with (
            mock.patch("socket.gethostname", return_value=f"node{self.rank // 2}"),
            mock.patch.multiple(measure, _ROUNDS=1, _MESSAGE_S=1e-6, _WIDTH={"cpu": 64}),
            mock.patch.multiple(kernel, _LONG_S=0, _IN_A_ROW=1),
            mock.patch.object(measure, "_KERNEL_ROUNDS", 1),
            torch.no_grad(),
        ):
            profile = calibrate()
        assert (profile.measured_ranks, profile.measured_nodes, profile.ranks_per_node) == (4, 2, 2)
        assert _world.gather(vars(profile), torch.device("cpu")) == [vars(profile)] * 4
        typical = Profile.typical("cpu")
        for name in ("gemm_flops", "bandwidth", "cross_bandwidth"):
            assert getattr(profile, name) != getattr(typical, name)

    def test_a_pipeline_from_one_section(self):
        rows = [
            Row("irecv", size=64, direction="recv_prev"),
            Row("computation", seconds=0),
            Row("isend", size=64, direction="send_next"),
            Row("all_reduce", "embedding", 64),
        ]
        result = replay(Workload(rows), pp=4, check=True)
        ran = [[one.row.operation[:5] for one in result.measurements(r)] for r in (0, 1, 3)]
        assert [" ".join(one) for one in ran] == [
            "compu isend all_r",
            "irecv compu isend all_r",
            "irecv compu all_r",
        ]
        sizes = [one.group_size for one in result.measurements() if one.row.group == "embedding"]
        assert sizes == [2, 1, 1, 2]

    def test_overlap_and_times_by_rank(self):
        times = [0.01, 0.0, 0.5, 0.02]
        rows = [
            Row("all_to_all", "cp", splits=SPLITS, overlap=True),
            Row("computation", seconds=times),
            Row("computation", shapes=[[3, 2, 4], [4, 5]]),
        ]
        result = replay(Workload(rows), check=True)
        assert result.slowest_rank == 2 and result.iteration_seconds[0] >= 0.5
        for rank in range(4):
            exchange, sleep, gemm = result.measurements(rank)
            assert exchange.size == [5010, 2, 0, 78][rank] and gemm.flops == 2 * 3 * 2 * 4 * 5
            assert sleep.seconds >= times[rank]
            assert exchange.start + exchange.seconds >= gemm.start + gemm.seconds
            assert exchange.blocked <= exchange.seconds - sleep.seconds

    def test_reports(self):
        rows = [Row("barrier"), END]
        rows += [Row(name, "dp", 8192, stage="=1+1") for name in ("all_reduce", "all_to_all")] * 3
        rows += [Row("all_gather", "dp", 64, wait_after=2), Row("computation", seconds=0.001), END]
        result = replay(Workload(rows), scale=0.5)
        times = [[one.seconds for one in result.measurements(rank)] for rank in range(4)]
        worst = sorted(max(rank[i] for rank in times) for i in (2, 4, 6))
        reduce, _, exchange, _ = result.to_dict()["table"]
        assert (reduce["count"], reduce["bytes"]) == (3, 4096)
        assert [reduce[f"{name}_seconds"] for name in ("min", "p50", "p99")] == worst
        assert reduce["algbw"] == pytest.approx(3 * 4096 / sum(worst) / 1e9)
        assert reduce["busbw"] == pytest.approx(1.5 * reduce["algbw"])
        assert exchange["busbw"] == pytest.approx(0.75 * exchange["algbw"])
        with tempfile.TemporaryDirectory() as folder:
            result.save_csv(log := Path(folder, "log.csv"))
            result.save_trace(trace := Path(folder, "trace.json"))
            lines = list(csv.DictReader(log.read_text().splitlines()[1:]))
            events = json.loads(trace.read_text())["traceEvents"]
            again = Workload.load(log).stages[0]
        assert lines[2]["stage"] == "'=1+1"
        assert float(lines[2]["_elapsed_time"]) == pytest.approx(times[0][2] * 1e3)
        assert float(lines[2]["busbw"]) == pytest.approx(1.5 * 4096 / times[0][2] / 2**30)
        assert lines[3]["busbw"] == lines[3]["algbw"]
        assert (again[2].size, again[2].stage, again[8].wait_after) == (4096, "=1+1", 1)
        assert again[9].seconds == pytest.approx(times[0][9], abs=1e-9)
        for rank in range(4):
            phases = "".join(event["ph"] for event in events if event["pid"] == rank)
            assert phases == "MM" + "X" * 8 + "beXX"

    def test_every_rank_raises_if_one_differs(self):
        with pytest.raises(ValueError, match="ranks 0 and 2 have different workloads"):
            replay(Workload([Row("all_reduce", "dp", 16 if self.rank == 2 else 8)]))
        with pytest.raises(ValueError, match="multiple of 3 ranks"):
            replay(Workload([END]), tp=3 if self.rank == 1 else 1)
        with (
            mock.patch.object(_world, "free_memory", return_value=2**20),
            pytest.raises(ValueError, match=r"need 4 MiB.*512 KiB. Pass --scale 0.06 or less"),
        ):
            replay(Workload([Row("all_reduce", "dp", 2**20)]))

    def test_a_recording_holds_each_call(self):
        mesh = self.mesh
        grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
        sent, received = SPLITS[self.rank], [line[self.rank] for line in SPLITS]
        wait = dist.Work.wait
        with record(mesh) as recording:
            source = torch.ones(sum(sent), 3)
            target = torch.zeros(sum(received), 3)
            work = dist.all_to_all_single(target, source, received, sent, async_op=True)
            time.sleep(0.05 * (self.rank == 3))
            dist.all_reduce(total := torch.ones(5), group=grid.get_group("inner"))
            work.wait()
            dist.broadcast(torch.ones(2), group=grid.get_group("outer"), group_src=1)
            recording.end_iteration()
            with torch.inference_mode():
                functional.wait_tensor(functional.all_reduce(torch.ones(7), "sum", mesh))
            dist.all_gather([torch.ones(1) for _ in range(4)], torch.ones(1))
            dist.barrier()
        assert target.eq(1).all() and total.eq(2).all() and dist.Work.wait == wait
        cp = dict(group="cp", group_size=4, stage="forward")
        assert collectives(recording.workload) == [
            Row("all_to_all", splits=torch.tensor(SPLITS) * 12, wait_after=3, **cp),
            Row("all_reduce", size=20, subgroup="block:2", **cp),
            Row("broadcast", size=8, subgroup="stride:2", root=1, **cp),
            Row("all_reduce", size=28, **cp),
            Row("all_gather", size=16, **cp),
            Row("barrier", **cp),
        ]
        assert recording.workload.stages[0][3].seconds[3] >= 0.05
        assert len(replay(recording.workload, check=True).iteration_seconds) == 2

    def test_a_recording_of_attention_has_the_planned_bytes(self):
        mesh, mask = self.mesh, masks.documents([20, 5, 39])
        whole = [randn(1, 2, 64, 8, seed=seed).requires_grad_() for seed in range(3)]
        q, k, v = (distribute_tensor(one, mesh, [ZigZagShard(2)]) for one in whole)
        expected = plan(mask, 64, 4, placement=ZigZagShard(2), strategy="sparse")
        expected = expected.bytes_received(2 * 2 * 8 * 8)

        def step():
            return attention(q, k, v, mask, strategy="sparse").to_local().sum()

        def contexts():
            return create_selective_checkpoint_contexts(
                lambda *_, **__: CheckpointPolicy.PREFER_RECOMPUTE
            )

        step()
        with record(mesh) as plain:
            step().backward()
        with record(mesh) as selective:
            checkpoint(step, use_reentrant=False, context_fn=contexts)
        for recording in (plain, selective):
            rows = [row for row in collectives(recording.workload) if row.stage == "forward"]
            assert all(row.overlap for row in rows)
            assert sum(torch.tensor(row.splits).sum(0) for row in rows).tolist() == list(expected)
        assert any(row.stage == "backward" for row in collectives(plain.workload))
        replay(plain.workload, check=True)

    def test_a_recording_sees_ddp(self):
        model = DistributedDataParallel(torch.nn.Linear(10, 3))
        with record(self.mesh) as recording:
            model(torch.ones(1, 10) * self.rank).sum().backward()
        assert model.module.weight.grad.eq(1.5).all()
        rows = [row for row in collectives(recording.workload) if row.stage == "backward"]
        assert [(row.operation, row.size) for row in rows] == [("all_reduce", 33 * 4)]

    def test_what_a_recording_cannot_hold_is_loud(self):
        grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "cp"))
        with pytest.warns(UserWarning, match="1 of all_reduce on another"), record(grid["cp"]):
            dist.all_reduce(torch.ones(1))
        with pytest.raises(ValueError, match="call 0 is all_reduce of 4 bytes"), record(self.mesh):
            dist.all_reduce(torch.ones(1 + self.rank // 2), group=grid.get_group("cp"))
        with (
            pytest.raises(RuntimeError, match="one `record` at a time"),
            record(self.mesh),
            record(self.mesh),
        ):
            pass
        with pytest.raises(ValueError, match="1-D mesh"), record(grid):
            pass


def test_threaded_ranks_cannot_be_recorded():
    with pytest.raises(ValueError, match="Record on gloo or NCCL"):
        on_threads(2, lambda mesh: record(mesh).__enter__())


@pytest.mark.parametrize("members", [1, 3, 256, 257, 1000])
def test_the_checks_sums_are_exact_in_bf16(members):
    checker, ranks = Checker(0, torch.device("cpu")), tuple(range(members))
    total = torch.zeros(1, dtype=torch.bfloat16)
    for rank in ranks:
        values = checker._values(1, rank, 0, ranks)
        assert values.any()
        total = total + values.bfloat16()
    assert torch.equal(total.long(), checker._total(1, 0, ranks))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_nccl(tmp_path):
    dist.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        rows = Workload.load(SAMPLES / "data_parallel.csv").stages[0]
        result = replay(Workload(rows * 100), check=True)  # enough to reuse events
    finally:
        dist.destroy_process_group()
    starts = [one.start for one in result.measurements()]
    assert result.to_dict()["device"] == "cuda" and starts == sorted(starts) and starts[-1] > 0
