"""Runs a function on several local ranks, from a test, a script or a notebook."""

from dtensor_cp._launch.errors import RankError
from dtensor_cp.testing._decorator import ranks
from dtensor_cp.testing._runners import on_processes, on_threads

__all__ = ["RankError", "on_processes", "on_threads", "ranks"]
