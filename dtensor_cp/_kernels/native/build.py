"""Compiles our CPU kernels on first use. They need no header of torch's."""

import ctypes
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import warnings
from functools import cache
from pathlib import Path

import torch

from dtensor_cp._files import replacing

_SOURCES = Path(__file__).parent
_FLAGS = "-std=c++17 -O2 -shared -fPIC -fopenmp -fno-exceptions -ffp-contract=fast -mfma -mf16c"
# Never -march=native: machines of several kinds may share a home directory.
_TARGETS = {"AVX2": "-mavx2 -DLANES=8", "AVX512": "-mavx512f -mavx512dq -DLANES=16"}
_LONGEST_BUILD_S = 120
_building = threading.Lock()


@cache
def kernels() -> ctypes.CDLL | None:
    """None where there is no compiler, or no kernel for the processor."""
    target = _TARGETS.get(torch.backends.cpu.get_cpu_capability())
    compiler = shutil.which(os.environ.get("CXX", "g++"))
    if sys.platform != "linux" or target is None or compiler is None:
        return None
    try:
        return built(compiler, target)
    except (OSError, subprocess.SubprocessError) as error:
        output = (getattr(error, "stderr", None) or b"").decode(errors="replace").strip()
        warnings.warn(
            f"dtensor_cp could not build its CPU kernels with {compiler}, and uses torch's, which "
            "are slower. Set CXX to a C++17 compiler with OpenMP, or to nothing to stop trying. "
            f"The cause: {output[-500:] or error}",
            stacklevel=1,
        )
        return None


def built(compiler: str, target: str) -> ctypes.CDLL:
    """From the user's cache, or from a temporary folder if that cannot be used."""
    command, name = [compiler, *_FLAGS.split(), *target.split()], file_name(compiler, target)
    try:
        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        return _loaded(caches / "dtensor_cp" / name, command)
    except (OSError, RuntimeError):
        with tempfile.TemporaryDirectory() as folder:
            return _loaded(Path(folder, name), command)


def file_name(compiler: str, target: str) -> str:
    sources = sorted(path for path in _SOURCES.iterdir() if path.suffix in (".h", ".cpp"))
    parts = repr((compiler, _FLAGS, target)).encode(), *map(Path.read_bytes, sources)
    return f"kernels-{hashlib.sha256(b''.join(parts)).hexdigest()[:20]}.so"


def _loaded(path: Path, command: list[str]) -> ctypes.CDLL:
    with _building:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder = path.parent.stat()
        if folder.st_uid != os.getuid() or folder.st_mode & 0o022:
            raise PermissionError(f"Others can write to {path.parent}.")
        if not path.exists():
            with replacing(path) as temporary:
                temporary.touch()  # a read-only folder is no fault of the compiler's
                files = [str(_SOURCES / "kernels.cpp"), "-o", str(temporary)]
                subprocess.run(
                    [*command, *files], check=True, capture_output=True, timeout=_LONGEST_BUILD_S
                )
    return ctypes.CDLL(str(path))
