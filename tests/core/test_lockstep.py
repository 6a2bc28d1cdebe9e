"""Ranks in different collectives all raise within seconds, with their lines. Slow ones do not."""

import copy
import itertools
import os
import re
import threading
import time
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import parallelize_module

from dtensor_cp import (
    ContextParallel,
    ZigZagShard,
    all_reduce_state,
    attention,
    distribute_tensor,
    from_local,
    tree_decode,
)
from dtensor_cp._core import failures
from dtensor_cp._core.collectives import gather_integers
from dtensor_cp._core.failures import collective, log_of
from dtensor_cp._core.lockstep import log, watchdog
from dtensor_cp._core.lockstep.log import SharedChecksums
from dtensor_cp._tensor.context import ranks_of
from tests.helpers.harness import (
    ProcessTest,
    assert_matches,
    assert_same_gradients,
    on_threads,
    randn,
)
from tests.helpers.models import Block, initialized

X, TICK_S = randn(1, 12, 16), 0.03


def styled(model, mesh):
    return parallelize_module(copy.deepcopy(model), mesh, ContextParallel())


def fresh_mesh():
    return DeviceMesh.from_group(dist.new_group(), "cpu")


def own_machines():
    return mock.patch.object(
        log, "SharedChecksums", lambda name, r, size: SharedChecksums(name + r, r, size)
    )


@contextmanager
def all_raise(*patterns):
    """Each pattern must match the entry of some ranks, or the text above it."""
    start = time.monotonic()
    with pytest.raises(RuntimeError, match="Ranks are in different collectives") as caught:
        yield
    assert time.monotonic() - start < 30  # the group's timeout is far longer
    text = str(caught.value).replace("\n    at ", " at ")
    for pattern in patterns:
        assert re.search(pattern, text), f"{pattern} is not in:\n{text}"


def train(mesh, extra):
    model = styled(initialized(Block()), mesh)
    for _ in range(2):
        out = model(X)
        if mesh.get_local_rank() == 0:
            extra(model, out)
        out.sum().backward()


def accuracy(model, out):
    return (out > 0).double().mean().item()


def saving(model, out):
    return out.full_tensor()


def evaluating(model, out):
    return model(X)


def attending(model, out):
    heads = out[None, :, :5]
    return attention(heads, heads, heads, strategy="ring")


class Skipping(nn.Linear):
    """The first rank uses no weight on its local tokens."""

    def forward(self, x):
        local = x.to_local() * 2 if dist.get_rank() == 0 else super().forward(x.to_local())
        return self.wrap(local, x.device_mesh, x.placements, shape=x.shape).sum()


class TestOnProcesses(ProcessTest):
    world_size = 3

    def new_mesh(self):
        watchdog._TICK_S = TICK_S  # these processes serve this class alone
        watchdog.own_watchdog().look_now()
        return fresh_mesh()

    def test_an_extra_collective_on_one_rank(self):
        others = r"ranks 1, 2: .*test_lockstep.py:\d+: out.sum\(\).backward\(\)"
        for extra, line in [
            (accuracy, r"different lines:\n  rank 0: summing a loss.*return \(out > 0\)"),
            (saving, r"rank 0: moving shards.*return out.full_tensor\(\)"),
            (evaluating, r"rank 0: checking sizes.*return model\(X\)"),
            (attending, r"rank 0: .*return attention\(heads"),
        ]:
            mesh = self.new_mesh()
            with all_raise(line, others):
                train(mesh, extra)
            with all_raise(line):  # and the group stays closed
                distribute_tensor(X, mesh, [Shard(1)])

    def test_unlike_sizes_do_not_abort(self):
        rows, q = 2 + self.rank // 2, randn(1, 2, 1, 8)
        with all_raise(r"ranks 0, 1: merging .*out is \(2, 4\)", r"rank 2: .*out is \(3, 4\)"):
            all_reduce_state(torch.ones(rows, 4), torch.zeros(rows), self.new_mesh())
        with all_raise("ranks 0, 1: .*q is torch.float64", "rank 2: .*q is torch.float32"):
            tree_decode(*[q.float() if self.rank == 2 else q] * 3, self.new_mesh())
        with all_raise("ranks 0, 2: merging .*window is None", "rank 1: counting .*window is 4"):
            tree_decode(q, q, q, self.new_mesh(), window=4 if self.rank == 1 else None)
        mesh = self.new_mesh()
        long, short = (
            distribute_tensor(randn(1, 1, n, 8), mesh, [ZigZagShard(2)], src_data_rank=None)
            for n in (60, 12)
        )
        for x in (long, short):
            attention(x, x, x, strategy="ring")
        with all_raise("rank 0: fetching K/V", "ranks 1, 2: fetching K/V"):
            attention(*[short if self.rank else long] * 3, strategy="ring")

    def test_a_rank_that_uses_no_weights_on_its_local_tokens(self):
        for wrap in (from_local, partial(DTensor.from_local, stride=X.stride())):
            model = Skipping(16, 16).double()
            model.wrap = wrap
            style = ContextParallel(placement=Shard(1))
            parallelize_module(model, self.new_mesh(), style)
            with all_raise("ranks 1, 2: checking the weights that were used on local tokens"):
                model(X).backward()

    def test_on_several_machines(self):
        with own_machines():
            mesh = self.new_mesh()
            with all_raise(r"rank 0: moving shards.*full_tensor", "ranks 1, 2: summing a loss"):
                train(mesh, saving)

    def test_on_two_groups(self):
        x, y = (distribute_tensor(X, self.new_mesh(), [Shard(1)]) for _ in "xy")
        with all_raise(r"rank 0: .*x.mean\(\)", r"ranks 1, 2: .*y.sum\(\)"):
            if self.rank == 0:
                x.mean()
            y.sum()

    def test_hosts_that_wait_in_the_store(self):
        """As they do on GPUs, where a size is checked without the device."""
        mesh = self.new_mesh()
        x = distribute_tensor(X, mesh, [Shard(1)])
        assert gather_integers([self.rank], ranks_of(mesh), torch.device("meta")) == [[0], [1], [2]]
        with all_raise("rank 0: summing a loss", "ranks 1, 2: checking sizes"):
            if self.rank == 0:
                time.sleep(0.2)  # so that the others wait by then
                x.mean()
            gather_integers([0], ranks_of(mesh), torch.device("meta"))

    def test_hosts_that_go_on_while_their_devices_are_stuck(self):
        """As with NCCL: no collective blocks, and the host waits elsewhere."""
        with own_machines(), mock.patch.object(log, "queues_collectives", lambda group: True):
            group = self.new_mesh().get_group()
            log_of(group)
        with all_raise("rank 0: logging", "ranks 1, 2: training"):
            for activity in ["logging"] * (self.rank == 0) + ["training"] * 50 * (1 + self.rank):
                with collective(activity, group):
                    pass
            for _ in range(3000):
                time.sleep(0.01)

    def test_a_rank_that_comes_late_raises_too(self):
        x = distribute_tensor(X, self.new_mesh(), [Shard(1)])
        with mock.patch.object(watchdog, "_PATIENCE_S", 0.5), all_raise("No word came from .*2"):
            while self.rank == 2 and not log_of(x.device_mesh.get_group()).store.check(["verdict"]):
                time.sleep(0.01)
            x.sum() if self.rank else x.full_tensor()

    def test_slow_ranks_and_other_lines_are_no_error(self):
        for queues in (False, True):
            with mock.patch.object(log, "queues_collectives", lambda _, answer=queues: answer):
                mesh, reference = self.new_mesh(), initialized(Block())
                model, y = styled(reference, mesh), distribute_tensor(X, fresh_mesh(), [Shard(1)])
            turns = itertools.count()

            def dawdle(*_, turns=turns):
                time.sleep(4 * TICK_S * (next(turns) % 3 == self.rank))

            model.attention.register_forward_pre_hook(dawdle)
            for _ in range(2):
                out = model(X)
                out.register_hook(dawdle)
                assert_matches(y.sum(), X.sum())
                if self.rank == 0:  # noqa: SIM108
                    loss = out.sum()
                else:
                    loss = out.sum((0, 1, 2))
                loss.backward()
                reference(X).sum().backward()
            assert_same_gradients(model, reference)

    def test_two_threads_may_take_two_groups_in_any_order(self):
        x, y = (distribute_tensor(X, self.new_mesh(), [Shard(1)]) for _ in "xy")
        sums = []

        def add(tensor, is_late):
            time.sleep(8 * TICK_S * is_late)
            sums.append(tensor.sum())

        thread = threading.Thread(target=add, args=(y, self.rank == 0))
        thread.start()
        add(x, self.rank != 0)
        thread.join()
        assert_matches(torch.stack(sums), X.sum().expand(2))

    def test_a_rank_may_replay_a_graph_that_another_captures_anew(self):
        x = distribute_tensor(X, self.new_mesh(), [Shard(1)])
        with mock.patch.object(failures, "is_capturing", lambda: True):
            for _ in range(1 + self.rank):
                with collective("being captured", x.device_mesh.get_group()):
                    pass
        assert_matches(x.sum(), X.sum())

    def test_a_step_that_goes_on_leaves_the_store_and_the_disk_alone(self):
        model = styled(initialized(Block()), mesh := self.new_mesh())
        own = log_of(mesh.get_group())
        with mock.patch.object(watchdog, "_TICK_S", 60):
            watchdog.own_watchdog().look_now()
            time.sleep(TICK_S)  # it now sleeps for long
            with mock.patch.object(own, "store") as a, mock.patch.object(own.hosts, "store") as b:
                model(X).sum().backward()
        assert own.position[0] > 5 and not a.method_calls + b.method_calls
        assert not os.path.exists(own.board._path)


def test_on_threads(monkeypatch):
    monkeypatch.setattr(watchdog, "_TICK_S", TICK_S)

    def run(mesh):
        with all_raise(r"rank 0: summing a loss.*return \(out > 0\)"):
            train(mesh, accuracy)

    on_threads(2, run)
    assert on_threads(2, lambda mesh: distribute_tensor(X, mesh, [Shard(1)]).sum().ndim) == [0, 0]
