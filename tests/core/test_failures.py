"""Ranks that raise, die or stop, on real processes. Run as a script, this is a user's launcher."""

import copy
import itertools
import json
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import parallelize_module

from dtensor_cp import ContextParallel, attention, distribute_tensor, tree_decode
from dtensor_cp._core.failures import collective
from tests.helpers.harness import ProcessTest, assert_matches, assert_same_gradients, randint, randn
from tests.helpers.models import Block, LanguageModel, initialized

IDS = randint(23, 2, 12)
CHECKING = "checking sizes and settings with the other ranks"
SUMMING = "summing a loss, a gradient or another total"


class Planted(Exception):
    pass


def styled(model, mesh, **settings):
    return parallelize_module(copy.deepcopy(model), mesh, ContextParallel(**settings))


@contextmanager
def around_collectives(before=lambda: None, after=lambda: None):
    def watched(collective, *args, **kwargs):
        before()
        work = collective(*args, **kwargs)
        after()
        return work

    with ExitStack() as patches:
        for name in ("all_to_all_single", "all_reduce", "broadcast"):
            replacement = partial(watched, getattr(dist, name))
            patches.enter_context(mock.patch.object(dist, name, replacement))
        yield


def at_call(number, action):
    calls = itertools.count()
    return lambda *_: action() if next(calls) == number else None


def throw(kind=Planted):
    raise kind


def shorten_timeout(group, seconds):
    """Only now, so that a slow machine cannot make the steps before it time out."""
    group._get_backend(torch.device("cpu"))._set_default_timeout(timedelta(seconds=seconds))


def phase_of(error):
    return re.match(r"Rank \d+ failed while (.*?)\. ", str(error))[1]


@pytest.mark.parametrize("kind", [RuntimeError, dist.DistBackendError, dist.DistNetworkError])
def test_the_error_keeps_its_class_its_text_and_its_cause(kind):
    cause = kind("connection closed")
    with pytest.raises(kind, match=r"while moving shards.*connection closed") as caught:  # noqa: SIM117
        with collective("moving shards"):
            raise cause
    assert type(caught.value) is kind and caught.value.__cause__ is cause


def test_other_errors_pass_as_they_are():
    class Particular(RuntimeError):
        def __init__(self, code, reason): ...

    for error in (KeyboardInterrupt(), ValueError(), Particular(1, "")):
        with pytest.raises(type(error)) as caught, collective("moving shards"):
            raise error
        assert caught.value is error


class TestOneRankFails(ProcessTest):
    world_size = 2

    def check_phases(self, work, *expected):
        """Rank 1 raises before each collective in turn, and rank 0 must say where it was."""
        phases = set()
        for number in itertools.count():
            group = dist.new_group()
            mesh = DeviceMesh.from_group(group, "cpu")
            action = throw if self.rank else partial(shorten_timeout, group, 0.05)
            error = None
            try:
                with around_collectives(at_call(number, action)):
                    work(mesh)
            except (Planted, RuntimeError) as caught:
                error = caught
            dist.barrier()
            if error is None:
                break
            if self.rank == 0:
                assert type(error) is type(error.__cause__)
                phases.add(phase_of(error))
        assert self.rank or phases == set(expected), phases

    def check_training(self, strategy, *expected):
        block = initialized(Block(kv_heads=4))

        def step(mesh):
            style = ContextParallel(strategy=strategy)
            model = parallelize_module(copy.deepcopy(block), mesh, style, src_data_rank=None)
            out = model(randn(1, 12, 16))
            (out.sum() + out.full_tensor().sum()).backward()

        common = CHECKING, SUMMING, "moving shards", "summing gradient buckets"
        self.check_phases(step, *common, *expected)

    def test_a_ring(self):
        self.check_training("ring", "fetching K/V", "returning gradients")

    def test_ulysses(self):
        self.check_training("ulysses", "swapping heads")

    def test_few_queries_that_travel_to_many_keys(self):
        def attend(mesh):
            q, k = (distribute_tensor(randn(1, 4, n, 64), mesh, [Shard(2)]) for n in (2, 4096))
            attention(q, k, k)

        phases = "moving shards", "fetching queries", "returning partial outputs"
        self.check_phases(attend, CHECKING, *phases)

    def test_applying_the_style(self):
        self.check_phases(partial(styled, torch.nn.Linear(2, 2)), "broadcasting the weights")

    def test_decoding(self):
        q, k = randn(1, 2, 1, 8), randn(1, 2, 5, 8, seed=self.rank)
        self.check_phases(partial(tree_decode, q, k, k), "merging states for decoding")


class TestAllRanksRaise(ProcessTest):
    """After an error at each point of a step in turn, the next step is right."""

    world_size = 3

    def check_recovery(self, reference, loss_of, kind=Planted, every=1, **settings):
        mesh = self.mesh
        model = styled(reference, mesh, **settings)
        expected = loss_of(reference)
        expected.backward()
        points = [lambda: None]

        def point(*_):
            points[0]()

        def after_module(module, args, output):
            point()
            if isinstance(output, torch.Tensor) and output.requires_grad:
                output.register_hook(point)

        for module in model.modules():
            if module is model or not list(module.children()):
                module.register_forward_hook(after_module)
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(point)
        # Small buckets, so that some are in flight and one is half full.
        with mock.patch("dtensor_cp._gradients.buckets._BUCKET_BYTES", 8000):
            for number in itertools.count(step=every):
                points[0] = at_call(number, partial(throw, kind))
                with suppress(kind), around_collectives(after=point):
                    loss_of(model).backward()
                    break
                points[0] = lambda: None
                assert_matches(loss_of(reference), expected)  # plain code is not affected
                model.zero_grad()
                loss = loss_of(model)
                loss.backward()
                assert_matches(loss, expected, 1e-6 if loss.dtype == torch.float32 else None)
                assert_same_gradients(model, reference)
        assert number > 20

    def check_language_model(self, reentrant=None, **settings):
        model = initialized(LanguageModel(reentrant=reentrant))
        del model.blocks[1]
        self.check_recovery(model, lambda model: model(IDS, IDS)[0], **settings)

    def test_some_points(self):
        self.check_language_model(strategy="ring", every=5)

    @pytest.mark.slow
    def test_a_ring_and_an_interrupt(self):
        self.check_language_model(strategy="ring")
        self.check_language_model(kind=KeyboardInterrupt)

    @pytest.mark.slow
    def test_ulysses_and_checkpoints(self):
        self.check_language_model(strategy="ulysses", reentrant=False)
        self.check_language_model(reentrant=True)

    @pytest.mark.slow
    def test_a_transformers_model(self):
        transformers = pytest.importorskip("transformers")
        sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 23, "sliding_window": 5}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 1}
        for kind in (Planted, KeyboardInterrupt):
            model = transformers.MistralForCausalLM(transformers.MistralConfig(**sizes, **heads))
            loss_of = lambda model: model(input_ids=IDS, labels=IDS).loss  # noqa: E731
            self.check_recovery(initialized(model, torch.float32), loss_of, kind)

    def test_backward_again_on_the_same_graph(self):
        reference = initialized(LanguageModel())
        model = styled(reference, self.mesh)
        reference(IDS, IDS)[0].backward()
        loss = model(IDS, IDS)[0]
        with mock.patch("dtensor_cp._gradients.buckets._BUCKET_BYTES", 8000):
            for number in itertools.count():
                with suppress(Planted), around_collectives(after=at_call(number, throw)):
                    loss.backward(retain_graph=True)
                    break
                model.zero_grad()
                loss.backward(retain_graph=True)
                assert_same_gradients(model, reference)
        assert number > 5


FAULTS = {
    "raises": throw,
    "is killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "stops": lambda: os.kill(os.getpid(), signal.SIGSTOP),
}


def train(rank, fault, folder):
    sys.stderr = open(f"{folder}/{fault} {rank}", "w", buffering=1)  # noqa: SIM115
    store = dist.FileStore(f"{folder}/{fault}", 3)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=3)
    mesh = init_device_mesh("cpu", (3,))
    model = styled(initialized(LanguageModel()), mesh, strategy="ring")
    model(IDS, IDS)[0].backward()
    dist.barrier()
    shorten_timeout(mesh.get_group(), 2)
    if rank == 1:
        model.blocks[1].register_forward_pre_hook(lambda *_: FAULTS[fault]())
    model(IDS, IDS)[0].backward()


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_the_others_end_under_a_launcher_that_does_nothing_for_them(tmp_path):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, __file__, str(tmp_path)]
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    assert json.loads(output.splitlines()[-1]) == {fault: [1, 1] for fault in FAULTS}
    for fault, rank in itertools.product(FAULTS, (0, 2)):
        last_line = (tmp_path / f"{fault} {rank}").read_text().splitlines()[-1]
        assert f"Error: Rank {rank} failed while fetching K/V" in last_line


if __name__ == "__main__":
    statuses = {}
    for fault in FAULTS:
        context = multiprocessing.get_context("fork")
        ranks = [context.Process(target=train, args=(r, fault, sys.argv[1])) for r in range(3)]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + 60
        for process in ranks[::2]:
            process.join(deadline - time.monotonic())
        statuses[fault] = [process.exitcode for process in ranks[::2]]
        for process in ranks:
            process.kill()
    print(json.dumps(statuses))
