"""Lets tiny models defer their logits, and tells whether they were computed after all."""

from contextlib import contextmanager
from unittest import mock

from dtensor_cp._memory import deferred, recipes
from dtensor_cp._ops import head

TILE_ROWS = 3


@contextmanager
def small_heads():
    """Gives a list of the recipes, of a tile or more, whose values were computed."""
    whole, in_tiles = [], deferred.in_tiles

    def recording(recipe, tensors):
        if recipe.rows >= TILE_ROWS:
            whole.append(recipe)
        return in_tiles(recipe, tensors)

    with (
        mock.patch.object(recipes, "MIN_TILE_ROWS", TILE_ROWS),
        mock.patch.multiple(head, MIN_ELEMENTS=0, MIN_VOCABULARY=1),
        mock.patch.object(deferred, "in_tiles", recording),
    ):
        yield whole


def is_deferred(x):
    return type(x._shard) is deferred.DeferredLogits and x._shard.memory.values is None
