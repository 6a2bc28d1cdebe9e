"""Compiles our CPU kernels on first use, and keeps the library in the user's cache."""

import ctypes
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

import torch
from filelock import FileLock

from dtensor_cp._core.files import replacing

_SOURCE = Path(__file__).with_name("kernels.cpp")  # it needs no header of torch's
_FLAGS = "-shared -fPIC -std=c++17 -O2 -fopenmp -fno-exceptions -ffp-contract=fast -mfma -mf16c"
# Never -march=native: machines of several kinds may share a home directory.
_TARGETS = {"AVX2": "-mavx2 -DLANES=8", "AVX512": "-mavx512f -mavx512dq -DLANES=16"}
_LONGEST_BUILD_S, _LONGEST_WAIT_S = 300, 60


@cache
def kernels() -> ctypes.CDLL | None:
    """The compiled library, or None without a working compiler or a kernel for the processor."""
    target = _TARGETS.get(torch.backends.cpu.get_cpu_capability())
    compiler = shutil.which(os.environ.get("CXX", "g++"))
    if sys.platform != "linux" or target is None or compiler is None:
        return None
    try:
        return load(compiler, *target.split())
    except (OSError, subprocess.SubprocessError) as error:
        output = (getattr(error, "stderr", None) or b"").decode(errors="replace").strip()
        warnings.warn(
            f"dtensor_cp could not build its CPU kernels with {compiler}, and is slower without. "
            "Set CXX to another C++ compiler, or to nothing to stop trying. "
            f"The cause: {output[-500:] or error}",
            stacklevel=1,
        )
        return None


def load(*command: str) -> ctypes.CDLL:
    """The library that a compiler and its flags build. A cache that is unusable is passed over."""
    name = file_name(*command)
    try:
        home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        return _load_at(Path(home, "dtensor_cp", name), command)
    except (OSError, RuntimeError):
        with tempfile.TemporaryDirectory() as folder:
            return _load_at(Path(folder, name), command)


def file_name(*command: str) -> str:
    """The library's name in the cache. It changes with the command and with any source file."""
    digest = hashlib.sha256(repr((command, _FLAGS)).encode())
    for source in (_SOURCE, *sorted(_SOURCE.parent.glob("*.h"))):
        digest.update(source.read_bytes())
    return f"kernels-{digest.hexdigest()[:20]}.so"


def _load_at(path: Path, command: tuple[str, ...]) -> ctypes.CDLL:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = path.parent.stat()
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(f"Others can write to {path.parent}.")
    if not path.exists():
        lock = path.with_suffix(".lock")
        with ExitStack() as stack:
            # The lock only spares ranks from compiling at once, and some file systems have none.
            with suppress(OSError, NotImplementedError):
                stack.enter_context(FileLock(lock, timeout=_LONGEST_WAIT_S))
            stack.callback(lock.unlink, missing_ok=True)
            if not path.exists():
                _compile(path, command)
    return ctypes.CDLL(str(path))


def _compile(path: Path, command: tuple[str, ...]) -> None:
    with replacing(path) as temporary:
        temporary.touch()  # a read-only folder is no fault of the compiler's
        arguments = [*command, str(_SOURCE), *_FLAGS.split(), "-o", str(temporary)]
        subprocess.run(arguments, check=True, capture_output=True, timeout=_LONGEST_BUILD_S)
