"""The thread that compares a stuck rank with the others, and frees it if they differ."""

import atexit
import ctypes
import json
import logging
import queue
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress

import torch.distributed as dist

from dtensor_cp._compat import groups
from dtensor_cp._core.lockstep import report
from dtensor_cp._core.lockstep.log import CollectiveLog

_TICK_S = 1.0
_PATIENCE_S = 4.0  # for the other ranks to say where they are
_POLL_S = 0.02
_thread = threading.local()


def own_watchdog() -> "Watchdog":
    """The calling thread's watchdog, which starts on the first call."""
    watchdog = getattr(_thread, "watchdog", None)
    if watchdog is None or not watchdog.thread.is_alive():  # a fork leaves it behind
        watchdog = _thread.watchdog = Watchdog()
    return watchdog


class Watchdog:
    """A thread that watches all groups of the thread that made it. It never calls the device."""

    def __init__(self) -> None:
        self.owner = threading.current_thread()
        self.logs = weakref.WeakValueDictionary[int, CollectiveLog]()
        self.last = 0  # the name of the log that has the latest collective
        self._requests = queue.SimpleQueue[threading.Event | None]()
        self._published: object = None
        self.thread = threading.Thread(target=self._run, name="dtensor_cp watchdog", daemon=True)
        self.thread.start()
        atexit.register(self._stop)

    def look_now(self) -> None:
        """Compares the ranks at once. The wait is limited: the store's host may have stopped."""
        if self.thread.is_alive():
            self._requests.put(done := threading.Event())
            done.wait(3 * _PATIENCE_S)

    def _stop(self) -> None:
        """Python aborts if a daemon thread comes back from C++ while it shuts down."""
        self._requests.put(None)
        self.thread.join(_PATIENCE_S)

    def _run(self) -> None:
        before = None
        while self.owner.is_alive():
            request = None
            with suppress(queue.Empty):
                if (request := self._requests.get(timeout=_TICK_S)) is None:
                    return
            before = self._tick(before, request is not None)
            if request is not None:
                request.set()
        atexit.unregister(self._stop)

    def _tick(self, before: object, is_asked: bool) -> object:
        alive = [log for held in self.logs.valuerefs() if (log := held()) is not None]
        logs = [log for log in alive if log.verdict is None and log.store is not None]
        now = [(log.hosts.name, log.position) for log in logs]
        may_be_stuck = now == before and any(log.is_inside or log.is_queued for log in logs)
        if is_asked or may_be_stuck:
            counts = {
                str(name): count
                for log, (name, (count, _)) in zip(logs, now, strict=True)
                if log.is_ordered and log.is_complete
            }
            for log, (_, position) in zip(logs, now, strict=True):
                news = None if now == self._published else json.dumps([position, counts])
                self._look(log, news, counts, is_asked)
            self._published = now
        return now

    def _look(
        self, log: CollectiveLog, news: str | None, counts: dict[str, int], is_asked: bool
    ) -> None:
        store, rank, size = log.store, log.hosts.rank, log.hosts.size
        if store is None or log.verdict is not None or groups.is_destroyed(log.group()):
            return
        try:
            if news is not None:
                store.set(f"position/{rank}", news)
            # If any two ranks differ, two neighbours do.
            keys = [f"position/{(rank + side) % size}" for side in (-1, 1)]
            alarms, *neighbours = store.multi_get(["alarms", *keys])
            for position, theirs in map(json.loads, neighbours):
                name = log.hosts.name if log.board.contradicts(*position) else None
                if (faulty := self.logs.get(name or _crossed(counts, theirs))) is not None:
                    faulty.fault = faulty.fault or report.DIFFERENT_COLLECTIVES
            if log.fault or int(alarms):
                self._end(log, self._verdict(log, store), is_asked)
        except RuntimeError:  # the store has gone with its host
            log.store = None

    def _verdict(self, log: CollectiveLog, store: dist.Store) -> str:
        """The error's text, which the first rank to find a fault writes for all."""
        last, keys = self.logs.get(self.last, log), [f"history/{rank}" for rank in log.members]
        own = report.portable([*log.entries.copy(), *list(last.entries.copy())[-1:]])
        store.set(keys[log.hosts.rank], json.dumps(own))
        if log.fault and store.add("alarms", 1) == 1:
            _wait_until(lambda: store.check(keys), _PATIENCE_S)
        elif _wait_until(lambda: store.check(["verdict"]), 2 * _PATIENCE_S):
            return store.get("verdict").decode()
        histories = {
            rank: json.loads(store.get(key))
            for rank, key in zip(log.members, keys, strict=True)
            if store.check([key])
        }
        absent = [rank for rank in log.members if rank not in histories]
        text = report.verdict(log.fault or report.DIFFERENT_COLLECTIVES, histories, absent)
        store.set("verdict", text)
        return text

    def _end(self, log: CollectiveLog, verdict: str, is_asked: bool) -> None:
        ended = {log, self.logs.get(self.last, log)}  # it may be stuck on another group
        if not is_asked and not any(one.is_inside for one in ended):
            # The host may be waiting for the device anywhere, and must not use what it then reads.
            logging.getLogger("dtensor_cp").error(verdict)
            _raise_in(self.owner, verdict)
        for one in ended:
            one.verdict = verdict
        for one in ended:
            with suppress(RuntimeError):
                if one.store is not None:
                    one.hosts.release(one.store)
            if (group := one.group()) is not None:
                groups.interrupt(group)


def _crossed(ours: dict[str, int], theirs: dict[str, int]) -> int:
    """The name of a group on which two ranks wait for each other, or 0.

    That is so if each of them is ahead on some group. Both get the same name.
    """
    uneven = [name for name in ours.keys() & theirs.keys() if ours[name] != theirs[name]]
    return int(min(uneven)) if len({ours[name] > theirs[name] for name in uneven}) > 1 else 0


def _wait_until(is_done: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (done := is_done()) and time.monotonic() < deadline:
        time.sleep(_POLL_S)
    return done


def _raise_in(thread: threading.Thread, message: str) -> None:
    """Raises in ``thread`` at its next line of Python, as Ctrl-C would."""

    class RanksDiffer(RuntimeError):
        def __init__(self, *_: object) -> None:
            super().__init__(message)

    assert thread.ident is not None
    ctypes.pythonapi.PyThreadState_SetAsyncExc(
        ctypes.c_ulong(thread.ident), ctypes.py_object(RanksDiffer)
    )
