"""The layouts of flattened dimensions."""

from itertools import product
from unittest import mock

from dtensor_cp._core import layout as layouts
from dtensor_cp._core.layout import chunked, tiled, untiled, zigzag


def test_untiled_undoes_tiled():
    plain = [make(n, w) for make, n, w in product((chunked, zigzag), (1, 2, 7), (1, 2, 3))]
    for layout, outer, inner in product(plain, (1, 2, 5), (1, 3)):
        assert untiled(tiled(layout, outer, inner), outer, inner) == layout


def test_a_wrong_dimension_is_ruled_out_without_listing_its_runs():
    """As when Qwen3.5 reshapes ``[tokens, heads, size]`` to rows, and the last one is tried."""
    tokens, heads, size = 2**20, 32, 128
    flat = tiled(zigzag(tokens, 8), 1, heads * size)
    with mock.patch.object(layouts, "tiled", side_effect=AssertionError):
        assert untiled(flat, tokens * heads, 1) is None
