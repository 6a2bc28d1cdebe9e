"""Runs a function on several local ranks, from a test, a script or a notebook."""

from dtensor_cp.testing._launch.errors import RankError
from dtensor_cp.testing._runners import on_processes, on_threads, ranks

__all__ = ["RankError", "on_processes", "on_threads", "ranks"]
