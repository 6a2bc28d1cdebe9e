"""What it takes to compile the C++ in this folder, which uses torch's C++ names."""

import sys
import sysconfig
from pathlib import Path

import torch

SOURCE = Path(__file__).with_name("twins.cpp")
_FLAGS = (
    "-std=c++20 -O1 -s -w -Wfatal-errors -fvisibility=hidden -DNDEBUG -DAT_PER_OPERATOR_HEADERS"
)
BASIS = f"{torch.__version__} {torch.version.git_version} {sys.version}"


def flags() -> list[str] | None:
    """None without the headers. ``torch.utils.cpp_extension`` would need setuptools and ninja."""
    own, python = Path(torch.__file__).parent, Path(sysconfig.get_path("include"))
    if not ((python / "Python.h").exists() and (own / "include" / "torch").exists()):
        return None
    return [
        *_FLAGS.split(),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(f"-I{own / 'include'}", f"-I{python}", f"-L{own / 'lib'}"),
        *["-lc10", "-ltorch_cpu", "-ltorch_python"],
    ]
