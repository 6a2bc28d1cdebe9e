"""The table of docs/vision.md: every transformer of diffusers, with the one line."""

from unittest import mock

import pytest
import torch

from tests.helpers.manual import ROOT

pytest.importorskip("diffusers")

from tests.helpers.denoisers import CLASSES, batch_for, compare, tiny

# Those that need a mechanism of their own. The others are slow tests.
USUAL = "GlmImage", "JoyImageEditPlus", "Lumina2", "SanaTransformer", "ZImage"


def listed():
    """For each class, whether the table calls it split, and the ops that gather."""
    page = (ROOT / "docs/vision.md").read_text(encoding="utf-8")
    (table,) = (block for block in page.split("\n\n") if block.startswith("| Split | Gathers"))
    rows = (line.replace("`", "").split("|")[1:-1] for line in table.splitlines()[2:])
    return {
        name: (split.strip() == "yes", sorted({*gathers.strip().split(", ")} - {"none"}))
        for split, gathers, names in rows
        for name in names.strip().split(", ")
    }


TABLE = listed()


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if n.startswith(USUAL) else pytest.mark.slow) for n in TABLE],
)
def test_a_transformer_is_exact_and_as_split_as_the_docs_say(name):
    # Sana-WM rounds its attention to bf16, which would hide any error below that.
    with mock.patch.object(torch.Tensor, "bfloat16", lambda x: x):
        gathers, share = compare(tiny(name), batch_for(name), world_size=4)
    assert (share <= 1.25 / 4, gathers) == TABLE[name]


@pytest.mark.slow
def test_the_table_is_complete_and_nine_in_ten_are_split_without_a_gather():
    assert set(TABLE) == set(CLASSES)
    assert sum(facts == (True, []) for facts in TABLE.values()) >= 0.9 * len(CLASSES)
