"""Placements draw themselves in a notebook."""

import torch

from dtensor_cp import LoadBalancedShard, ZigZagShard
from tests.core.test_drawing import rows


def test_a_placement_shows_what_each_rank_holds():
    assert [cells for *_, cells in rows(ZigZagShard(1))] == [[0, 7], [1, 6], [2, 5], [3, 4]]
    table = LoadBalancedShard(1, [[3, 0], [], [1, 2, 4]])
    assert [cells for *_, cells in rows(table)] == [[0, 3], [1, 2, 4]]
    assert not list(rows(LoadBalancedShard(1, [[]])))


def test_a_million_tokens_make_a_small_picture():
    blocks = torch.randperm(8192, generator=torch.Generator().manual_seed(0))
    assert len(LoadBalancedShard(1, blocks.view(64, -1))._repr_svg_()) < 120_000
