"""Keeps other libraries' chatter out of a command's output."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


def ignore_missing_numpy() -> None:
    """Call before importing torch, which warns of numpy's absence though neither of us needs it."""
    warnings.filterwarnings("ignore", "Failed to initialize NumPy: No module named")


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Stdout is for the result alone. Moves the descriptor, as gloo and NCCL print from C++."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
