"""The examples in docstrings that need ranks. test_project.py runs the others, as doctests."""

import os
import re
import textwrap
from functools import partial

import pytest
from torch.utils.data import DistributedSampler

from dtensor_cp import testing
from dtensor_cp.replay import Row, Workload, replay
from tests.helpers.harness import randint, randn
from tests.helpers.manual import ROOT, Block
from tests.helpers.preludes import FineTuning, MyModel
from tests.project.test_docs import execute, two_ranks  # noqa: F401  (a fixture)

EXAMPLES = [
    Block(path, text.count("\n", 0, found.start(1)) + 1, textwrap.dedent(found[1]))
    for path in sorted((ROOT / "dtensor_cp").rglob("*.py"))
    for text in [path.read_text(encoding="utf-8")]
    for found in re.finditer(r'Example::\n\n(.*?)^ *"""', text, re.M | re.S)
]


class Prelude(FineTuning):
    os, pytest, DistributedSampler, RankError = os, pytest, DistributedSampler, testing.RankError
    on_processes, ranks = staticmethod(testing.on_processes), staticmethod(testing.ranks)
    q, k, v, local_k, local_v = randn(1, 2, 1, 4), *randn(4, 1, 2, 5, 4)
    x = randn(6, 3)

    def __init__(self, world, source):
        super().__init__(world, source)
        if "1000" in source:
            self.ids = randint(100, 2, 1000)

    def new_model(self):
        return self.nn.Linear(3, 3).double() if "seq_dim=0" in self.source else super().new_model()

    @property
    def result(self):
        return replay(Workload([Row("computation", shapes=((8, 8), (8, 8)))]))


def run(block, world):
    if world is not None:  # as torchrun sets them
        size, rank = str(world.size()), str(world.get_rank())
        os.environ.update(
            RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size, MASTER_ADDR="127.0.0.1"
        )
    names = {"__name__": "__main__", "MyModel": MyModel}
    execute(block, Prelude(world, block.source), names)
    if "test_my_model" in names:
        names["test_my_model"](world_size=2)


def test_the_examples_are_found():
    assert len(EXAMPLES) >= 16


@pytest.mark.parametrize("block", EXAMPLES, ids=str)
def test_an_example_runs(block, two_ranks, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    if re.search(r"on_processes\(|on_threads\(|@ranks\(", block.source):  # it starts its own
        run(block, None)
    else:
        two_ranks.call(partial(run, block))
