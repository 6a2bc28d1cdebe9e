"""The calls of a styled module that are in progress.

Note [Interrupted calls]
torch runs a module's last hooks after an Exception, but not after a KeyboardInterrupt or any other
BaseException. So each call remembers its frame, and the next hook ends those whose frame is gone.
Their scopes get a GeneratorExit, and must not put back state that the user may have set since.
"""

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from types import FrameType
from typing import Any

from torch import nn

from dtensor_cp._style.grids import GridOutputs
from dtensor_cp._style.outputs import OutputLayout

_CALL = nn.Module.__call__.__code__


class RunningCall:
    def __init__(self) -> None:
        self.outputs: OutputLayout | GridOutputs | None = (
            None  # None if the inputs were not sharded
        )
        self.scopes = ExitStack()  # open until the call ends
        self._thread = threading.get_ident()
        self._frame = _frame_where(lambda frame: frame.f_code is _CALL)
        self._is_open = [True]
        self.scopes.callback(self._is_open.clear)

    @property
    def is_open(self) -> Callable[[], bool]:
        """Tells whether the call has yet to end, and keeps neither it nor its frame alive."""
        return partial(bool, self._is_open)

    def is_running(self) -> bool:
        if self._frame is None or self._thread != threading.get_ident():
            return True  # there is no telling, as when compiled code called the hook
        return _frame_where(lambda frame: frame is self._frame) is not None


class RunningCalls:
    def __init__(self) -> None:
        self._calls: list[RunningCall] = []

    def __reduce__(self) -> Any:
        return RunningCalls, ()  # a copy of the module is not being called

    def __bool__(self) -> bool:
        return any(call.is_running() for call in self._calls)

    def begin(self) -> RunningCall:
        self._end_interrupted()
        self._calls.append(RunningCall())
        return self._calls[-1]

    def end(self) -> OutputLayout | GridOutputs | None:
        self._end_interrupted()
        if not self._calls:  # an earlier hook raised, so the call never began
            return None
        call = self._calls.pop()
        call.scopes.close()
        return call.outputs

    def _end_interrupted(self) -> None:
        while self._calls and not self._calls[-1].is_running():
            # A context variable refuses a reset from another context, as a notebook's next cell.
            with suppress(ValueError):
                self._calls.pop().scopes.__exit__(GeneratorExit, GeneratorExit(), None)


def _frame_where(is_wanted: Callable[[FrameType], bool]) -> FrameType | None:
    # Not this frame: held by its own variable, it would keep all its callers' tensors alive.
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_wanted(frame):
        frame = frame.f_back
    return frame
