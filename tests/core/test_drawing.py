"""The pictures that a notebook shows, read back from their SVG."""

import re
from xml.etree import ElementTree

import pytest
import torch
from torch.distributed.tensor import Shard
from torch.nn.attention.flex_attention import create_block_mask

from dtensor_cp import LoadBalancedShard, ZigZagShard, masks, plan
from dtensor_cp._core.drawing import MARGIN, colour
from tests.helpers.harness import randint

AT = torch.arange(12)
CAUSAL = AT[:, None] >= AT
WINDOW = CAUSAL & (AT[:, None] - AT < 3)
DOCUMENTS = CAUSAL & ((AT[:, None] < 5) == (AT < 5))


def elements(drawn, tag):
    return ElementTree.fromstring(drawn._repr_svg_()).findall(f"{{*}}{tag}")


def rows(drawn):
    """The left edge, the colour and the filled cells of each row."""
    for path in elements(drawn, "path"):
        runs = re.findall(r"M(\d+) 0H(\d+)", path.get("d"))
        cells = [cell for start, stop in runs for cell in range(int(start), int(stop))]
        yield float(path.get("transform").split()[4]), path.get("fill"), cells


def window(b, h, q, k):
    return (q >= k) & (q - k < 3)


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        (None, torch.ones(12, 12)),
        (masks.causal(), CAUSAL),
        (masks.documents([[5, 7], [12]]), DOCUMENTS),
        ([masks.documents([5, 7]), masks.sliding_window(3)], DOCUMENTS | WINDOW),
        (window, WINDOW),
        ("BlockMask", WINDOW),
        (torch.stack([WINDOW, CAUSAL])[:, None], WINDOW),
        (torch.stack([WINDOW, DOCUMENTS])[None], DOCUMENTS | WINDOW),
        (WINDOW.double().log(), WINDOW),
        (AT < 9, (AT < 9).expand(12, 12)),
    ],
)
def test_a_plan_shows_its_mask_in_the_colours_of_the_owners(mask, expected):
    if isinstance(mask, str):
        mask = create_block_mask(window, None, None, 12, 12, device="cpu")
    made = plan(mask, 12, 2, placement=ZigZagShard(1))
    drawn = [(fill, cells) for left, fill, cells in rows(made) if left == MARGIN]
    owners = [0] * 3 + [1] * 6 + [0] * 3
    assert [fill for fill, _ in drawn] == [colour(rank) for rank in owners]
    assert [cells for _, cells in drawn] == [row.nonzero().flatten().tolist() for row in expected]


def test_a_plan_shows_each_ranks_positions_and_load():
    made = plan(masks.causal(), 8, 2, placement=Shard(1))
    held = [cells for left, _, cells in rows(made) if left != MARGIN]
    assert held == [[0, 1, 2, 3], [4, 5, 6, 7]]
    for rank, shares in enumerate([(10 / 26, 1, 0), (1, 1, 1)]):  # work, tokens, keys received
        bars = [box for box in elements(made, "rect") if box.get("fill") == colour(rank)]
        assert [float(bar.get("width")) / 100 for bar in bars] == pytest.approx(shares, abs=1e-3)
    assert {"causal()", "max/mean 1.44"} <= {text.text for text in elements(made, "text")}


def test_a_users_text_stays_text():
    def mask(b, h, q, k):
        return q >= k

    mask.__name__ = '</text><script>"&\0\ud800'
    made = plan(mask, 8, 2)
    assert elements(made, "text")[0].text == '</text><script>"&  '
    assert not elements(made, "script")


@pytest.mark.parametrize(("seq_len", "world_size"), [(0, 2), (1, 1), (1, 4), (300, 100)])
def test_plans_with_few_tokens_draw(seq_len, world_size):
    made = plan(masks.causal(), seq_len, world_size)
    assert elements(made, "text")[1].text.startswith(f"{seq_len} tokens on {world_size} rank")


def test_a_picture_is_small_whatever_the_plan():
    documents = masks.documents([2900, 310, 1450, 95, 780, 1210, 400, 1047] * 128)
    assert len(plan(documents, 2**20, 64, placement=ZigZagShard(1))._repr_svg_()) < 60_000
    stripes = LoadBalancedShard(1, torch.arange(256).view(-1, 64).T, block_size=1)
    noise = randint(2, 256, 256).bool()
    assert len(plan(noise, 256, 64, placement=stripes)._repr_svg_()) < 120_000
