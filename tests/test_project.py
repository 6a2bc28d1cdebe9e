"""What the docs promise of the package as a whole."""

import ast
import doctest
import importlib
import pkgutil
from pathlib import Path

import pytest

import dtensor_cp

MODULES = [
    found.name
    for found in pkgutil.walk_packages(dtensor_cp.__path__, "dtensor_cp.")
    if not found.name.startswith(("dtensor_cp._cli", "dtensor_cp.__main__", "dtensor_cp._integ"))
]
LAYERS = [
    "_cli",
    "replay",
    "testing",
    "_training",
    "_style",
    "_integrations",
    "_decode",
    "_tensor",
    "_executor",
    "_planning",
    "_kernels",
    "masks",
]


def test_the_examples_in_docstrings_run():
    results = [doctest.testmod(importlib.import_module(name)) for name in MODULES]
    assert sum(result.attempted for result in results) > 20
    assert not any(result.failed for result in results)


@pytest.mark.parametrize("name", dtensor_cp.__all__)
def test_each_public_name_loads_and_is_documented(name):
    assert getattr(dtensor_cp, name).__doc__


@pytest.mark.parametrize("layer", LAYERS[1:])
def test_imports_point_down(layer):
    above = {f"dtensor_cp.{name}" for name in LAYERS[: LAYERS.index(layer)]}
    for path in Path(dtensor_cp.__path__[0], layer).rglob("*.py"):
        nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        imported = [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
        assert not above & {".".join(name.split(".")[:2]) for name in imported}, path
