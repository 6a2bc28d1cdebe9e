"""What other libraries' Triton kernels need to run in Triton's interpreter, on threaded ranks."""

import sys
import threading
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np

from tests.helpers.stand_ins import INTERPRETED, _quick_interpreter

_LIBDEVICE = {"rsqrt": lambda x: x**-0.5, "tanh": np.tanh, "expm1": np.expm1, "log1p": np.log1p}


@contextmanager
def interpreted(package):
    """The interpreter lacks libdevice, leaves floats as Python's, and is not thread-safe."""
    if not INTERPRETED:
        yield
        return
    import triton.language as tl
    from triton.runtime import interpreter

    launch, convert = interpreter.GridExecutor.__call__, interpreter._implicit_cvt
    lock = threading.Lock()

    def in_turn(*args, **kwargs):
        with lock, _quick_interpreter(), np.errstate(all="ignore"):
            return launch(*args, **kwargs)

    def converted(arg):
        if not isinstance(arg, float):
            return convert(arg)
        return tl.tensor(interpreter.TensorHandle(np.float32([arg]), tl.float32), tl.float32)

    def both(builder, left, right):  # a compared scalar keeps the dtype of its operands
        if "f" in (left.data.dtype.kind, right.data.dtype.kind):
            return interpreter.TensorHandle(np.logical_and(left.data, right.data), tl.int1)
        return builder.binary_op(left, right, np.bitwise_and)

    def on_values(function):
        return lambda x: tl.tensor(
            interpreter.TensorHandle(function(x.handle.data), x.handle.dtype), x.type
        )

    functions = {name: on_values(function) for name, function in _LIBDEVICE.items()}
    patches = [
        (interpreter.GridExecutor, "__call__", in_turn),
        (interpreter, "_implicit_cvt", converted),
        (interpreter.InterpreterBuilder, "create_and", both),
    ]
    for name, module in list(sys.modules.items()):
        if name.startswith(package):
            replaced = functions | {"libdevice": SimpleNamespace(**functions)}
            patches += [(module, key, new) for key, new in replaced.items() if key in vars(module)]
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        yield
