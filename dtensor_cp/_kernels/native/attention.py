"""All tiles of a stage in one call, added in place to the running state or gradients."""

import struct
from functools import partial

import torch
from torch import Tensor

from dtensor_cp._kernels.native import library

_SETTINGS = struct.Struct("QqQQqqd")
_GIVEN = "Tensor tiles, Tensor spans, Tensor? slots, float scale, Tensor q, Tensor k, Tensor v"


def _run(
    name: str, tiles: Tensor, spans: Tensor, slots: Tensor | None, scale: float, *tensors: Tensor
) -> None:
    table = tiles.data_ptr(), tiles.size(0), spans.data_ptr()
    places = (0, 0) if slots is None else (slots.data_ptr(), len(slots))
    library.call(name, _SETTINGS.pack(*table, *places, torch.get_num_threads(), scale), *tensors)


forward = library.operator(
    f"attend_tiles({_GIVEN}, Tensor(a!) out, Tensor(b!) lse) -> ()", partial(_run, "attend")
)
backward = library.operator(
    f"attend_tiles_backward({_GIVEN}, Tensor out, Tensor lse, Tensor grad_out, Tensor? grad_lse, "
    "Tensor(a!) dq, Tensor(b!) dk, Tensor(c!) dv) -> ()",
    partial(_run, "attend_backward"),
)
