"""Errors that name their cause, where torch's own would not."""

from typing import Any

import torch
import torch.distributed as dist


class doing:
    """A backend's error tells of a socket or a timeout. This adds what the rank was doing.

    It goes around a collective, or the wait for one. A class costs less than a generator.
    """

    __slots__ = ("_activity",)

    def __init__(self, activity: str) -> None:
        self._activity = activity

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if not isinstance(error, RuntimeError):
            return
        rank = f"Rank {dist.get_rank()}" if dist.is_initialized() else "This rank"
        message = (
            f"{rank} failed while {self._activity}. If another rank has raised, died or stopped, "
            f"look there for the cause. The backend says: {error}"
        )
        try:
            named = kind(message)  # of the same class, for the user's handlers
        except TypeError:
            return
        raise named from error


def refuse_jit_trace() -> None:
    if torch.jit.is_tracing():
        raise NotImplementedError(
            "torch.jit.trace cannot record context parallelism, which plans for each length and "
            "mask. Use torch.compile, or trace a styled model under no_context_parallel(model)."
        )
