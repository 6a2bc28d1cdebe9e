"""What a caller and its ranks leave for each other, as files in a private folder.

Unlike a pipe, a file never blocks either side, whatever happens to the other.
"""

import io
import linecache
import marshal
import os
import pickle
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import cloudpickle  # type: ignore[import-untyped]

from dtensor_cp._core.files import replacing

POLL_S = 0.01
EXIT = "exit"  # sent in place of a request


def _warning_filters() -> list[Any]:
    """The filters of built-in warnings and ours. For others, each rank would import a library."""
    ours = ("builtins", "dtensor_cp")
    return [rule for rule in warnings.filters if rule[2].__module__.startswith(ours)]


def _cells() -> dict[str, Any]:
    """The source of code that has no file, for tracebacks."""
    entries = linecache.cache.copy().items()
    return {name: entry for name, entry in entries if len(entry) == 4 and entry[1] is None}


@dataclass
class RankRequest:
    """A function for a rank to run, with the caller's path, folder and warning filters."""

    function: bytes  # loaded last, since it needs the path
    job: dict[str, Any]  # the arguments of `Job` that all ranks share
    path: list[str] = field(default_factory=lambda: list(sys.path))
    directory: str = field(default_factory=os.getcwd)
    filters: list[Any] = field(default_factory=_warning_filters)
    cells: dict[str, Any] = field(default_factory=_cells)

    def adopt_surroundings(self) -> None:
        sys.path[:] = self.path
        os.chdir(self.directory)
        linecache.cache.update(self.cells)
        warnings.resetwarnings()
        warnings.filters.extend(self.filters)  # type: ignore[attr-defined]


@dataclass
class Outcome:
    value: bytes  # the result, or the exception
    failure: str = ""
    time: float = 0


def write(path: Path, message: RankRequest | Outcome | str) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(cloudpickle.dumps(message))


def take(path: Path) -> Any:
    """The message, or None if it has yet to come."""
    if not path.exists():
        return None
    message = pickle.loads(path.read_bytes())
    path.unlink()
    return message


class Codec:
    """Pickles a function on its way to the ranks, and their results on the way back.

    Functions and classes that cannot be imported, as a notebook's, travel with their code. Such a
    class returns as a number: loading its code would replace the original's methods with copies
    that no longer see the notebook's variables.
    """

    def __init__(self) -> None:
        self._classes: list[type] = []

    def dump_function(self, function: Any) -> bytes:
        file = io.BytesIO()
        pickler = _Pickler(file)
        pickler.dump(function)
        self._classes = list(pickler.copied_classes)
        pickler.dump(self._classes)
        return file.getvalue()

    def load_function(self, data: bytes) -> Any:
        unpickler = pickle.Unpickler(io.BytesIO(data))
        function, self._classes = unpickler.load(), unpickler.load()
        return function

    def dump_result(self, value: Any) -> bytes:
        file = io.BytesIO()
        _Pickler(file, self._classes).dump(value)
        return file.getvalue()

    def load_result(self, data: bytes) -> Any:
        class Unpickler(pickle.Unpickler):
            persistent_load = staticmethod(self._classes.__getitem__)

        return Unpickler(io.BytesIO(data)).load()


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, numbered: Sequence[type] = ()) -> None:
        super().__init__(file)
        self._numbers = {id(cls): i for i, cls in enumerate(numbered)}
        self.copied_classes: list[type] = []

    def persistent_id(self, value: Any) -> int | None:
        return self._numbers.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())):
            raise TypeError(
                "A DTensor cannot leave its rank. Use its full_tensor() or its to_local()."
            )
        if isinstance(value, CodeType):  # cloudpickle may drop the file name, which tracebacks need
            return marshal.loads, (marshal.dumps(value),)
        if not isinstance(value, type | FunctionType):
            return NotImplemented
        with _by_value_if_out_of_reach(value):
            reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented:
            self.copied_classes.append(value)
        return reduced


@contextmanager
def _by_value_if_out_of_reach(value: type | FunctionType) -> Iterator[None]:
    """Pytest's importlib mode loads modules that no rank could find by their names."""
    name = value.__module__
    module = sys.modules.get(name) if name and name != "__main__" else None
    if (
        module is None
        or not hasattr(module, "__file__")
        or name in cloudpickle.list_registry_pickle_by_value()
        or any(f.find_spec(module.__name__.partition(".")[0], None) for f in sys.meta_path)
    ):
        yield
        return
    cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        cloudpickle.unregister_pickle_by_value(module)
