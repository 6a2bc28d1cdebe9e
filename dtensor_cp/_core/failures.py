"""Makes a collective that fails, or that the ranks disagree on, raise an error that names it."""

import weakref
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from dtensor_cp import _compat
from dtensor_cp._core.lockstep.log import CollectiveLog
from dtensor_cp._core.lockstep.report import DIFFERENT_COLLECTIVES
from dtensor_cp._core.lockstep.watchdog import Watchdog, own_watchdog
from dtensor_cp._core.uploads import is_capturing

_logs = weakref.WeakKeyDictionary[dist.ProcessGroup, CollectiveLog | None]()
_watchdogs = weakref.WeakKeyDictionary[CollectiveLog, Watchdog]()


class collective:
    """A context manager around the start of one collective, and perhaps again around its wait.

    It raises on every rank if they start different ones: Note [Ranks in different collectives]. And
    to a backend's error, which tells of a socket or a timeout, it adds what the rank was doing. A
    class costs less than a generator.

    ``activity`` and ``size`` must be the same on each rank of ``group``. A tensor stands for its
    number of elements and its dtype. ``details`` are only shown in an error.
    """

    __slots__ = ("_activity", "_details", "_group", "_log", "_size")

    def __init__(
        self,
        activity: str,
        group: dist.ProcessGroup | None = None,
        size: Tensor | str = "",
        details: Mapping[str, object] = {},
    ) -> None:
        self._activity, self._group, self._details = activity, group, details
        self._size = f"{size.numel()} of {size.dtype}" if isinstance(size, Tensor) else size
        self._log: CollectiveLog | None = None

    @_compat.never_compiled
    def __enter__(self) -> None:
        group, self._group = self._group, None
        if group is not None:
            try:
                self._log = log_of(group)
            except RuntimeError as error:
                self.__exit__(type(error), error, None)
                raise
        if (log := self._log) is None:
            return
        if group is not None and log.verdict is None:
            self._note_start(log)
        if log.fault or log.verdict:
            raise RuntimeError(_verdict_of(log))
        log.is_inside = True

    def _note_start(self, log: CollectiveLog) -> None:
        if is_capturing():  # one rank may replay a graph where another runs Python
            log.is_complete = False
        watchdog = _watchdogs[log]
        if not _compat.in_backward() and watchdog is not own_watchdog():
            watchdog.logs.pop(log.hosts.name, None)
            watchdog, log.is_ordered = _watch(log), False
        watchdog.last = log.hosts.name
        kind = f"{self._activity} ({self._size})" if self._size else self._activity
        if log.is_complete and not log.add(kind, self._details, watchdog.owner.ident):
            log.fault = DIFFERENT_COLLECTIVES

    @_compat.never_compiled
    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if (log := self._log) is not None:
            # torch's threaded backend ends a wait with SystemExit.
            has_failed = log.verdict or isinstance(error, RuntimeError | SystemExit)
            verdict = has_failed and _verdict_of(log)
            log.is_inside = False
            if verdict:
                raise RuntimeError(verdict) from None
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


def log_of(group: dist.ProcessGroup) -> CollectiveLog | None:
    """The group's log, or None if it has no other real rank. The first call is a collective."""
    try:
        return _logs[group]
    except KeyError:
        pass
    is_alone = group.size() == 1 or dist.get_backend(group) == "fake"
    log = _logs[group] = None if is_alone else _new_log(group)
    return log


def raise_on_every_rank(group: dist.ProcessGroup, fault: str) -> NoReturn:
    """Raises here and on the other ranks, even those that have gone on to the next collective."""
    if (log := log_of(group)) is None:
        raise RuntimeError(fault)
    log.fault = log.fault or fault
    raise RuntimeError(_verdict_of(log))


@_compat.outside_modes
def _new_log(group: dist.ProcessGroup) -> CollectiveLog:
    config = dist.get_backend_config(group)
    log = CollectiveLog(
        group, torch.device("cpu" if "cpu:" in config else config.partition(":")[0])
    )
    _watch(log)
    return log


def _watch(log: CollectiveLog) -> Watchdog:
    watchdog = _watchdogs[log] = own_watchdog()
    watchdog.logs[log.hosts.name] = log
    return watchdog


def _verdict_of(log: CollectiveLog) -> str | None:
    log.is_inside = True  # so the watchdog leaves the raising to us
    _watchdogs[log].look_now()
    log.is_inside = False
    return log.verdict or log.fault


def refuse_jit_trace() -> None:
    if torch.jit.is_tracing():
        raise NotImplementedError(
            "torch.jit.trace cannot record context parallelism, which plans for each length and "
            "mask. Use torch.compile, or trace a styled model under no_context_parallel(model)."
        )
