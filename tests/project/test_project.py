"""What the docs promise of the package as a whole."""

import ast
import doctest
import importlib
import pkgutil
from collections import Counter
from pathlib import Path

import pytest

import dtensor_cp
from tests.mutants import MUTANTS, ROOT

MODULES = [
    found.name
    for found in pkgutil.walk_packages(dtensor_cp.__path__, "dtensor_cp.")
    if not found.name.startswith(("dtensor_cp._cli", "dtensor_cp.__main__", "dtensor_cp._integ"))
]


def test_the_examples_in_docstrings_run():
    results = [doctest.testmod(importlib.import_module(name)) for name in MODULES]
    assert sum(result.attempted for result in results) > 20
    assert not any(result.failed for result in results)


@pytest.mark.parametrize("name", dtensor_cp.__all__)
def test_each_public_name_loads_and_is_documented(name):
    assert getattr(dtensor_cp, name).__doc__


def test_each_mutant_still_has_its_place_and_its_tests():
    for name, (file, right, _, tests) in MUTANTS.items():
        assert (ROOT / "dtensor_cp" / file).read_text(encoding="utf-8").count(right) == 1, name
        assert (ROOT / "tests" / tests.split()[0].partition("::")[0]).exists(), name


def test_no_two_classes_share_a_name():
    trees = (ast.parse(path.read_bytes()) for path in Path(dtensor_cp.__path__[0]).rglob("*.py"))
    classes = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    names = Counter(node.name.lstrip("_") for node in classes)
    assert not [name for name, count in names.items() if count > 1]
