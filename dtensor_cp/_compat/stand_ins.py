"""For tensor subclasses that work in ``__torch_dispatch__`` alone."""

from typing import Any

import torch

no_torch_function: Any = torch._C._disabled_torch_function_impl
