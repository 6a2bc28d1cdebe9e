"""Two pipeline stages of two context ranks each."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import (
    PipelineStage,
    Schedule1F1B,
    ScheduleGPipe,
    ScheduleInterleavedZeroBubble,
)
from torch.distributed.tensor import DTensor

from dtensor_cp import ZigZagShard, from_local
from tests.helpers.harness import assert_matches, assert_same_gradients, randint, randn
from tests.helpers.models import Block, initialized
from tests.helpers.stacks import grid, styled

ORDER = ZigZagShard(1)


class OnLocalTokens(nn.Linear):
    def forward(self, x):
        if not isinstance(x, DTensor):
            return super().forward(x)
        own = super().forward(x.to_local())
        return from_local(own, x.device_mesh, x.placements)


def stages(count):
    layers = [[nn.Embedding(23, 16), Block()], *([Block()] for _ in range(count - 1))]
    layers[-1] += OnLocalTokens(16, 16), nn.Linear(16, 23)
    return initialized(nn.Sequential(*(nn.Sequential(*stage) for stage in layers)))


def token_losses(logits, labels):
    return F.cross_entropy(logits.mT, labels, reduction="none")


class PipelineCases:
    def check_pipeline(self, schedule, count=2, wrap=lambda module: module):
        mesh, ids, labels = grid("pp", "cp"), randint(23, 4, 13), randint(23, 4, 13, seed=1)
        reference, place = stages(count), mesh["pp"].get_local_rank()
        parts = {i: copy.deepcopy(reference[i]) for i in range(place, count, 2)}
        expected = token_losses(reference(ids), labels).mean()
        expected.backward()

        def loss(logits, labels):  # so that the mean over the ranks is that over the tokens
            return token_losses(logits, labels).sum() * 2 / (len(labels) * 13)

        own, group = [], mesh["pp"].get_group()
        for i, part in parts.items():
            arrival = ORDER if i else None
            wrap(styled(part, mesh, placement=ORDER, input_layouts=arrival, use_local_output=True))
            own.append(PipelineStage(part, i, count, torch.device("cpu"), group=group))
        run = schedule(own if count > 2 else own[0], n_microbatches=2, loss_fn=loss)
        if place == 0:
            run.step(ids)
        else:
            losses, tokens = [], ORDER.indices(13, 2, mesh["cp"].get_local_rank())
            run.step(target=labels[:, tokens], losses=losses)
            mean = sum(losses).detach() / 4
            torch.distributed.all_reduce(mean, group=mesh["cp"].get_group())
            assert_matches(mean, expected)
        for i, part in parts.items():
            assert_same_gradients(part, reference[i])

    def test_pipeline_schedules(self):
        self.check_pipeline(ScheduleGPipe)
        self.check_pipeline(Schedule1F1B)

    def test_pipeline_that_splits_backward(self):
        self.check_pipeline(ScheduleInterleavedZeroBubble, count=4)

    def test_a_stage_that_turns_own_losses_into_a_shared_one_is_refused(self):
        mesh = init_device_mesh("cpu", (1, self.world_size), mesh_dim_names=("pp", "cp"))
        part = styled(stages(2)[1], mesh, input_layouts=ORDER)
        stage = PipelineStage(part, 0, 1, torch.device("cpu"), group=mesh["pp"].get_group())
        run = ScheduleGPipe(stage, n_microbatches=2, loss_fn=lambda out, _: out.mean())
        with pytest.raises((ValueError, RuntimeError)) as raised:
            run.step(randn(2, 4, 16).requires_grad_(), target=torch.zeros(2))
        assert "lacks use_local_output=True" in f"{raised.value} {raised.value.__cause__}"

    def test_a_stage_that_joins_its_local_outputs_for_a_shared_loss_is_refused(self):
        mesh = init_device_mesh("cpu", (1, self.world_size), mesh_dim_names=("pp", "cp"))
        part = styled(stages(2)[1], mesh, input_layouts=ORDER, use_local_output=True)
        stage = PipelineStage(part, 0, 1, torch.device("cpu"), group=mesh["pp"].get_group())

        def loss(out, _):
            return from_local(out, mesh["cp"], [ORDER]).mean()

        with pytest.raises((ValueError, RuntimeError)) as raised:
            run = ScheduleGPipe(stage, n_microbatches=2, loss_fn=loss)
            run.step(randn(2, 4, 16).requires_grad_(), target=torch.zeros(2))
        assert "its loss is shared" in f"{raised.value} {raised.value.__cause__}"

    def test_a_dtensor_that_a_pipeline_rebuilt_is_refused(self):
        mesh, x = grid("pp", "cp"), randn(2, 4, 16)
        shape = {"shape": torch.Size((2, 8, 16)), "stride": (128, 16, 1)}
        rebuilt = DTensor.from_local(x, mesh["cp"], [ORDER], **shape)
        with pytest.raises(NotImplementedError, match="between pipeline stages"):
            styled(initialized(Block()), mesh)(rebuilt)

    def test_pipeline_under_fsdp(self):
        mesh = grid("pp", "cp")["cp"]
        self.check_pipeline(Schedule1F1B, wrap=lambda module: fully_shard(module, mesh=mesh))
