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
# From the top down. A part may import only from the rows below its own.
LAYERS = [
    "__init__ __main__",
    "_cli",
    "replay testing _training _verify",
    "_launch _style",
    "_integrations",
    "_decode",
    "_tensor",
    "_executor",
    "_nodes",
    "_kernels",
    "_collectives _planning",
    "masks placements",
    "_drawing",
    "_layout",
    "_runs",
    "_failures",
    "_lockstep",
    "_building _hosts _random",
    "_caching _compat _files _graphs _states _trees _uploads",
]
DEPTHS = {part: depth for depth, row in enumerate(LAYERS) for part in row.split()}
UPWARDS = {("placements", "_planning")}  # `for_mask` loads the planner when it is called


def test_the_examples_in_docstrings_run():
    results = [doctest.testmod(importlib.import_module(name)) for name in MODULES]
    assert sum(result.attempted for result in results) > 20
    assert not any(result.failed for result in results)


@pytest.mark.parametrize("name", dtensor_cp.__all__)
def test_each_public_name_loads_and_is_documented(name):
    assert getattr(dtensor_cp, name).__doc__


def parts_imported_by(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for package, name, *_ in (f"{name}.".split(".") for name in names):
            if package == "dtensor_cp" and name:
                yield dtensor_cp._HOMES.get(name, name).partition(".")[0]


def test_imports_point_down():
    root = Path(dtensor_cp.__path__[0])
    for path in root.rglob("*.py"):
        own = path.relative_to(root).parts[0].removesuffix(".py")
        assert own in DEPTHS, f"Give {own} a place in LAYERS."
        for other in set(parts_imported_by(path)) - {own}:
            is_allowed = DEPTHS[other] > DEPTHS[own] or (own, other) in UPWARDS
            assert is_allowed, f"{path} imports {other}, which is not below it."
