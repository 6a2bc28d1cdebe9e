"""The tables of docs/models.md."""

from pathlib import Path

import pytest

from dtensor_cp import ContextParallel

transformers = pytest.importorskip("transformers")

from tests.helpers.families import batch_for, survey, tiny  # noqa: E402
from tests.helpers.towers import batches_for, multimodal  # noqa: E402

# One or two of each kind. The others are slow tests.
USUAL = """
    phi3 olmo2 falcon gpt_neox opt llama4_text qwen3_moe bloom mamba2 lfm2 modernbert t5 vit
    whisper
"""


def rows_under(header):
    """The cells of the tables whose header starts so, each as a list of its items."""
    page = (Path(__file__).parents[2] / "docs" / "models.md").read_text(encoding="utf-8")
    tables = [block for block in page.split("\n\n") if block.startswith(header)]
    lines = [line for table in tables for line in table.splitlines()[2:]]
    return [
        [cell.strip().split(", ") for cell in line.replace("`", "").split("|")[1:-1]]
        for line in lines
    ]


def case(family, task, *facts):
    marks = [] if family in USUAL.split() else [pytest.mark.slow]
    if family not in transformers.CONFIG_MAPPING:
        marks.append(pytest.mark.skip(reason="this release of Transformers lacks the family"))
    return pytest.param(family, task, *facts, marks=marks, id=f"{family}-{task}")


WHOLE_MODELS = [
    case(family, task, share, gathers)
    for (task,), (share,), gathers, families in rows_under("| Task | Linear")
    for family in families
]
WITH_TOWERS = [
    case(family, images, share, gathers)
    for (images,), (share,), gathers, families in rows_under("| Images | Linear")
    for family in families
]
PARTS = [case(family, task, *rest) for (family,), (task,), *rest in rows_under("| Family | Task")]


def test_the_usual_families_are_in_the_tables():
    assert set(USUAL.split()) <= {param.values[0] for param in WHOLE_MODELS} and PARTS


@pytest.mark.parametrize(("family", "task", "share", "gathers"), WHOLE_MODELS)
def test_a_family_is_exact_and_as_sharded_as_the_docs_say(family, task, share, gathers):
    model = tiny(family, task)
    inputs = batch_for(model, task)
    if family == "swiftformer":  # some of its running means are zero but for rounding
        model, inputs["pixel_values"] = model.double(), inputs["pixel_values"].double()
    if family.startswith("gemma4"):  # its scores are unscaled, so one process is 1e-5 off in fp32
        model = model.double()
    found, found_share = survey(model, inputs)
    assert set(found) <= set(gathers) and found_share == share


@pytest.mark.parametrize(("family", "images", "share", "gathers"), WITH_TOWERS)
def test_a_family_with_a_tower(family, images, share, gathers):
    for inputs in batches_for(multimodal(family)):
        found, found_share = survey(multimodal(family), inputs)
        assert set(found) <= set(gathers) and found_share == share
        assert ("image_grid_thw" in inputs) == (images == "packed")


@pytest.mark.parametrize(("family", "task", "paths", "gathers"), PARTS)
def test_a_styled_part(family, task, paths, gathers):
    model, plan = tiny(family, task), {path: ContextParallel() for path in paths}
    found, share = survey(model, batch_for(model, task), plan=plan)
    assert set(found) <= set(gathers) and share != "none"
