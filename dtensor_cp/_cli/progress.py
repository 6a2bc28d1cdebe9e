"""A progress bar on stderr: redrawn in place on a terminal, and a line an update elsewhere."""

import os
import sys
import time

_WIDTH = 20


class Progress:
    def __init__(self, total: int, *, visible: bool = True) -> None:
        self._total, self._visible = total, visible
        self._done, self._start = 0, time.monotonic()

    def begin(self, label: str, done: int | None = None) -> None:
        """Shows that the next of the ``total`` parts, or the one after ``done``, is under way."""
        self._done = self._done if done is None else done
        filled = _WIDTH * self._done // self._total
        bar = "#" * filled + "." * (_WIDTH - filled)
        elapsed = time.monotonic() - self._start
        line = f"[{bar}] {self._done / self._total:4.0%} {elapsed:3.0f} s  {label}"
        self._done += 1
        if not self._visible:
            return
        if is_terminal():
            erase()
            # A line that wraps could not be erased.
            columns = os.get_terminal_size(sys.stderr.fileno()).columns or 80
            print(line[: columns - 1], end="", file=sys.stderr, flush=True)
        else:
            print(line, file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._visible:
            erase()


def erase() -> None:
    """Clears the bar's line, whichever process drew it."""
    if is_terminal():
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def is_terminal() -> bool:
    return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
