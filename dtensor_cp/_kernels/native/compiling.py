"""Compiles C++ when it is needed, and keeps the library in the user's cache."""

import ctypes
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from dtensor_cp._core.files import replacing

_LONGEST_BUILD_S = 300


def compiler() -> str | None:
    return shutil.which(os.environ.get("CXX", "g++")) if sys.platform == "linux" else None


@dataclass(frozen=True)
class Recipe:
    compiler: str
    source: Path  # it may include the headers beside it
    flags: Sequence[str]
    basis: str = ""  # whatever else the library depends on

    @property
    def file_name(self) -> str:
        sources = self.source, *sorted(self.source.parent.glob("*.h"))
        parts = (
            repr((self.compiler, *self.flags, self.basis)).encode(),
            *map(Path.read_bytes, sources),
        )
        return f"{self.source.stem}-{hashlib.sha256(b''.join(parts)).hexdigest()[:20]}.so"

    def kept(self) -> ctypes.CDLL | None:
        """The library, if the cache has it."""
        with suppress(OSError, RuntimeError):
            return ctypes.CDLL(str(_own(_cache()) / self.file_name))
        return None

    def built(self) -> ctypes.CDLL:
        """From the cache, or from a temporary folder if that cannot be used."""
        try:
            return self._built_in(_cache())
        except (OSError, RuntimeError):
            with tempfile.TemporaryDirectory() as folder:
                return self._built_in(Path(folder))

    def built_or_warning(self, what: str) -> ctypes.CDLL | None:
        try:
            return self.built()
        except (OSError, subprocess.SubprocessError) as error:
            output = (getattr(error, "stderr", None) or b"").decode(errors="replace").strip()
            warnings.warn(
                f"dtensor_cp could not build its {what} with {self.compiler}, and is slower "
                "without. Set CXX to another C++ compiler, or to nothing to stop trying. "
                f"The cause: {output[-500:] or error}",
                stacklevel=1,
            )
            return None

    def _built_in(self, folder: Path) -> ctypes.CDLL:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        path = _own(folder) / self.file_name
        if not path.exists():
            with _one_at_a_time(path):
                if not path.exists():
                    self._compile(path)
        return ctypes.CDLL(str(path))

    def _compile(self, path: Path) -> None:
        with replacing(path) as temporary:
            temporary.touch()  # a read-only folder is no fault of the compiler's
            command = self.compiler, str(self.source), "-shared", "-fPIC", *self.flags
            subprocess.run(
                [*command, "-o", str(temporary)],
                check=True,
                capture_output=True,
                timeout=_LONGEST_BUILD_S,
            )


def _cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "dtensor_cp")


def _own(folder: Path) -> Path:
    status = folder.stat()
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(f"Others can write to {folder}.")
    return folder


@contextmanager
def _one_at_a_time(path: Path) -> Iterator[None]:
    """Spares the ranks of a machine from all compiling at once. It is no harm if they do."""
    import fcntl

    lock = path.with_suffix(".lock")
    with lock.open("w") as file:
        with suppress(OSError):  # some file systems have no locks
            fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            lock.unlink(missing_ok=True)
            with suppress(OSError):  # closing would not do, if a forked child has the file too
                fcntl.flock(file, fcntl.LOCK_UN)
