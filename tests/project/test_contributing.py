"""The examples of CONTRIBUTING.md work, and the files that it and the architecture name exist."""

import re
from unittest import mock

import pytest
import torch

from dtensor_cp import ZigZagShard, attention, distribute_tensor
from dtensor_cp._attention import work
from dtensor_cp._kernels import registry
from dtensor_cp._tensor.rule_table import RULES
from tests.helpers import manual
from tests.helpers.harness import assert_matches, on_threads, randn
from tests.helpers.manual import ROOT
from tests.helpers.models import dense_attention


def defined(name):
    blocks = manual.blocks(ROOT / "CONTRIBUTING.md", "python")
    (source,) = (b.source for b in blocks if re.search(rf"^(def|class) {name}\(", b.source, re.M))
    exec(source, names := {"__name__": __name__})
    return names[name]


@pytest.mark.filterwarnings("error::dtensor_cp.GatherWarning")
def test_the_op_rule():
    a, b = randn(2, 5, 3)

    def run(mesh):
        x = distribute_tensor(a, mesh, [ZigZagShard(0)])
        assert_matches(torch.cross(x, b, dim=1), torch.cross(a, b, dim=1))

    with mock.patch.dict(RULES):
        defined("cross")
        on_threads(2, run)


def test_the_mask():
    q, mask = randn(1, 2, 9, 4), defined("first_keys")(3)
    expected = dense_attention(q, q, q, (torch.arange(9) < 3).expand(9, 9))[0]

    def run(mesh):
        x = distribute_tensor(q, mesh, [ZigZagShard(2)])
        assert_matches(attention(x, x, x, mask), expected)

    on_threads(2, run)


def test_the_backend(monkeypatch, request, caplog):
    monkeypatch.setattr(registry, "BACKENDS", (defined("Vendor")(), *registry.BACKENDS))
    request.addfinalizer(work._work.cache_clear)
    q = randn(1, 2, 9, 96)
    with caplog.at_level("DEBUG", "dtensor_cp"):
        assert_matches(attention(q, q, q), dense_attention(q, q, q, None)[0])
    assert "vendor." in caplog.text


@pytest.mark.parametrize("page", ["CONTRIBUTING.md", "docs/architecture.md", "docs/internals.md"])
def test_the_named_files_exist(page):
    text = (ROOT / page).read_text(encoding="utf-8")
    paths = re.findall(r"(?<!Write )`([\w/]+(?:\.py|/))`", text)
    missing = [p for p in paths if not ((ROOT / p).exists() or (ROOT / "dtensor_cp" / p).exists())]
    assert paths and not missing
