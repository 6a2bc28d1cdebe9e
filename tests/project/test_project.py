"""What the docs promise of the package as a whole."""

import doctest
import importlib
import pkgutil

import pytest

import dtensor_cp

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
