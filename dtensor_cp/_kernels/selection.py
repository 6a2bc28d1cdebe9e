"""The base of launches whose kernel wants dense inputs: FlashAttention, cuDNN and flex."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from dtensor_cp._core.runs import Run
from dtensor_cp._core.uploads import Upload
from dtensor_cp._kernels.interface import Launch, Operands, RunningState, Totals, Upstream
from dtensor_cp._kernels.request import Request
from dtensor_cp._kernels.triton.glue import Add, Box, Copy, Merge, Place


class Tokens(NamedTuple):
    batch: int
    run: Run  # negative offsets stand for zeros
    is_reversed: bool = False


class Format(NamedTuple):
    """What a kernel reads: ``[batch, tokens, heads, width]``, and an lse with the heads first."""

    widths: tuple[int, int]  # of q and k, and of v
    is_batched: bool  # if not, the batch rows follow each other in one row
    takes_views: bool  # of any strides that are aligned; if not, only of dense tensors
    always_gathers: bool = False


def head_shares(request: Request, halved: bool) -> list[Run]:
    """KV heads for one launch or two. Halves by heads need no merge, and keep tiles large."""
    heads = request.kv_heads
    return [(0, heads // 2), (heads // 2, heads)] if halved and heads > 1 else [(0, heads)]


class _Side:
    """The queries or the keys that one launch reads, and their places in the kernel's input."""

    def __init__(self, tokens: Iterable[Tokens], heads: Run, batch: int, is_batched: bool) -> None:
        self._tokens: list[Tokens] = []
        for one in tokens:
            last = self._tokens[-1] if self._tokens else None
            if last and one.run[0] > 0 and _continues(last, one):
                one = one._replace(run=(self._tokens.pop().run[0], one.run[1]))
            self._tokens.append(one)
        self._heads, self._batch = heads, batch if is_batched else 1
        self._length = sum(stop - start for _, (start, stop), _ in self._tokens) // self._batch
        run = self._tokens[0].run
        is_slice = self._tokens == [Tokens(b, run) for b in range(batch)]
        self.index = (slice(None), slice(*heads), slice(*run)) if is_slice else None

    def shape(self, width: int) -> tuple[int, ...]:
        heads = self._heads[1] - self._heads[0]
        if not width:
            return self._batch, heads, self._length
        return self._batch, self._length, heads, width

    def boxes(self, field: int, width: int, with_zeros: bool = True) -> Iterator[Box]:
        """Where the tokens lie in the kernel's tensor. A width of 0 is that of an lse."""
        heads, first = self._heads[1] - self._heads[0], 0
        for batch, (start, stop), is_reversed in self._tokens:
            place = Place(first * heads * width, width, heads * width)
            if not width:
                row, column = divmod(first, self._length)
                place = Place(row * heads * self._length + column, self._length, 1)
            if is_reversed:
                place = place.moved(0, stop - start - 1)._replace(token_stride=-place.token_stride)
            if with_zeros or start >= 0:
                yield Box(field, batch, self._heads, (start, stop), place)
            first += stop - start


def _continues(last: Tokens, one: Tokens) -> bool:
    is_next = (last.batch, last.run[1]) == (one.batch, one.run[0])
    return is_next and not (last.is_reversed or one.is_reversed)


class GatheredLaunch(Launch):
    """Gathers the selected tokens for a kernel, and adds its results where they belong."""

    takes_lazy_sums = True
    lse_base = math.e  # of the lse that `attend` gives

    def __init__(
        self,
        request: Request,
        form: Format,
        rows: Iterable[Tokens],
        keys: Iterable[Tokens],
        kv_heads: Run,
        upload: Upload,
    ) -> None:
        group, layout = request.heads // request.kv_heads, (request.batch, form.is_batched)
        of_rows = _Side(rows, (kv_heads[0] * group, kv_heads[1] * group), *layout)
        of_keys = _Side(keys, kv_heads, *layout)
        (key, value), (key_width, value_width) = (request.head_dim, request.value_dim), form.widths
        # q, k, v; then out, its gradient, the lse and its gradient.
        fields = [
            (of_rows, key, key_width),
            (of_keys, key, key_width),
            (of_keys, value, value_width),
        ]
        fields += [(of_rows, value, value_width)] * 2
        fields += [(of_rows, 1, 0)] * (1 + request.lse_has_gradient)
        self._format, self._fields = form, fields

        def boxes(count: int, with_zeros: bool) -> list[Box]:
            own = enumerate(fields[:count])
            return [box for i, (side, _, n) in own for box in side.boxes(i, n, with_zeros)]

        sizes, widths = [size for _, size, _ in fields], [n or 1 for *_, n in fields]
        self._gathers = {
            n: Copy(boxes(n, True), sizes[:n], upload, widths[:n]) for n in (3, len(fields))
        }
        self._add = Add(boxes(3, False), sizes[:3], upload)
        lse_places = [box.place for box in of_rows.boxes(0, 0, False)]
        self._merge = Merge(list(of_rows.boxes(0, value_width, False)), lse_places, value, upload)

    @abstractmethod
    def attend(self, given: Operands, tensors: list[Tensor]) -> Sequence[Tensor]:
        """``(out, lse)`` from the gathered q, k and v."""

    @abstractmethod
    def attend_backward(self, given: Operands, tensors: list[Tensor]) -> Sequence[Tensor]:
        """dq, dk and dv from q, k, v, out, its gradient, the lse and, if asked, its gradient."""

    def forward(self, given: Operands, state: RunningState) -> None:
        out, lse = self.attend(given, self._taken([given.q, given.k, given.v]))
        self._merge(state, out.contiguous(), lse.contiguous(), self.lse_base)

    def backward(self, given: Operands, upstream: Upstream, totals: Totals) -> None:
        out, lse, grad_out, grad_lse = upstream
        tensors = [given.q, given.k, given.v, out, grad_out, lse]
        if len(self._fields) > len(tensors):
            tensors.append(lse.new_zeros(()).expand_as(lse) if grad_lse is None else grad_lse)
        grads = self.attend_backward(given, self._taken(tensors))
        self._add(totals[:3], [grad.contiguous() for grad in grads])

    def _taken(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        fields = list(zip(tensors, self._fields, strict=False))
        if not self._format.always_gathers and all(side.index for _, (side, _, _) in fields):
            views = [(t[side.index], width) for t, (side, _, width) in fields]
            if all(self._is_readable(view, width) for view, width in views if width):
                return [
                    t.transpose(1, 2) if width else t.new_empty(t.shape).copy_(t)
                    for t, width in views
                ]
        flats = [t.new_empty(side.shape(width)) for t, (side, _, width) in fields]
        self._gathers[len(tensors)].pack(tensors, flats)
        return flats

    def _is_readable(self, view: Tensor, width: int) -> bool:
        if view.size(3) != width or view.stride(3) != 1 or view.storage_offset() % 8:
            return False
        if self._format.takes_views:
            return all(stride and not stride % 8 for stride in view.stride()[:3])
        return view.transpose(1, 2).is_contiguous()
