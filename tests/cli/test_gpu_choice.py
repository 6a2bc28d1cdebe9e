"""Which device and which backend the ranks of a command take."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from dtensor_cp.testing._launch.job import Job
from tests.helpers.harness import on_threads


@pytest.mark.parametrize(
    ("visible", "shares_gpus", "expected"),
    [
        (["a", "b"], False, [("nccl", "cuda:0")] * 2),  # as under Slurm
        (["ab", "ab"], False, [("nccl", "cuda:0"), ("nccl", "cuda:1")]),
        (["a", "a"], False, [("gloo", "cpu")] * 2),
        (["a", "a"], True, [("gloo", "cuda:0")] * 2),
    ],
)
def test_ranks_use_nccl_if_each_has_a_gpu_of_its_own(monkeypatch, visible, shares_gpus, expected):
    store = dist.HashStore()
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    monkeypatch.setattr(
        torch.cuda,
        "get_device_properties",
        lambda gpu: SimpleNamespace(uuid=visible[dist.get_rank()][gpu.index]),
    )

    def run(mesh):
        rank = dist.get_rank()
        job = Job(rank, 2, rank, 2, store.timeout, shares_gpus=shares_gpus)
        backend, device = job._choose(len(visible[rank]), store)
        return backend, str(device)

    assert on_threads(2, run) == expected
