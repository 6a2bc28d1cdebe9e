"""All tiles of a stage in one call, added in place to the running state or gradients."""

import struct

import torch
from torch import Tensor

from dtensor_cp._kernels.native import library

_SETTINGS = struct.Struct("QqQQqd")
_GIVEN = "Tensor tiles, Tensor spans, Tensor? slots, float scale, Tensor q, Tensor k, Tensor v"


def _attend(
    tiles: Tensor, spans: Tensor, slots: Tensor | None, scale: float, *tensors: Tensor
) -> None:
    q, k, v, out, lse = tensors[:5]
    of_backward, totals = tensors[5:], tensors[7:]
    library.check_shapes(q, k, v)
    assert out.shape == (*q.shape[:3], v.size(3)) and lse.shape == q.shape[:3]
    assert all(t.dtype == torch.float32 for t in (lse, *(totals or [out])))
    for own, like in zip(of_backward, (out, lse, q, k, v), strict=False):
        assert own is None or own.shape == like.shape
    assert slots is None or len(slots) == k.size(2)
    places = 0 if slots is None else slots.data_ptr()
    table = tiles.data_ptr(), tiles.size(0), spans.data_ptr(), places
    library.call(
        "attend_backward" if of_backward else "attend",
        *map(library.described, tensors[:5]),
        _SETTINGS.pack(*table, torch.get_num_threads(), scale),
        *map(library.described, of_backward),
    )


forward = library.operator(f"attend_tiles({_GIVEN}, Tensor(a!) out, Tensor(b!) lse) -> ()", _attend)
backward = library.operator(
    f"attend_tiles_backward({_GIVEN}, Tensor out, Tensor lse, Tensor grad_out, Tensor? grad_lse, "
    "Tensor(a!) dq, Tensor(b!) dk, Tensor(c!) dv) -> ()",
    _attend,
)
