"""Packs a stage's tokens into an all-to-all's buffer, and unpacks what arrives.

A message holds several tensors side by side. It is ``[tokens, batch, heads, size]``, so that the
parts for several ranks, or from them, form one tensor, unless it `goes_by_head`.
"""

from collections.abc import Iterator, Sequence

from torch import Tensor

from dtensor_cp._attention.buffers import new_buffer
from dtensor_cp._core.runs import Runs, add_at, put_at, select, select_into
from dtensor_cp._core.states import merge_into
from dtensor_cp._core.uploads import Upload
from dtensor_cp._kernels.interface import Sum
from dtensor_cp._kernels.request import Request
from dtensor_cp._kernels.triton import launching
from dtensor_cp._kernels.triton.glue import Add, Box, Copy, Place
from dtensor_cp._planning.rank_plan import Stage


def goes_by_head(stage: Stage, like: Tensor) -> bool:
    """Whether messages are ``[batch, heads, tokens, size]``, which a CPU's kernels read faster."""
    return stage.in_pairs and like.is_cpu and not launching.runs_on(like)


class Fields:
    """Where the tensors lie in a flat message. One view each, since every op costs host time."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._batch, self._heads, _, _ = tensors[0].shape
        self._sizes = [tensor.shape[3] for tensor in tensors]
        self._size = sum(self._sizes)
        self.width = self._batch * self._heads * self._size  # of a token

    def entries(self, tokens: Sequence[int]) -> list[int]:
        return list(map(self.width.__mul__, tokens))

    def views(self, stage: Stage, message: Tensor, tokens: int, first: int = 0) -> list[Tensor]:
        """The tensors as ``[batch, heads, tokens, size]``, from token ``first`` on."""
        by_head = goes_by_head(stage, message)
        head, token = (self._size * tokens, self._size) if by_head else (self._size, self.width)
        strides = self._heads * head, head, token, 1
        views, offset = [], first * self.width
        for size in self._sizes:
            shape = self._batch, self._heads, tokens, size
            views.append(message.as_strided(shape, strides, offset))
            offset += size
        return views


class Route:
    """Packs and unpacks a stage's messages with torch ops."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.sent, self.received = sum(stage.sent_counts), sum(stage.receive)  # tokens

    def pack(self, tensors: Sequence[Tensor], fields: Fields, message: Tensor) -> None:
        for view, tensor in zip(fields.views(self.stage, message, self.sent), tensors, strict=True):
            select_into(view, tensor, 2, self.stage.sent_offsets)

    def sort(self, message: Tensor, fields: Fields) -> Tensor:
        """The message, with its tokens in the order of their positions and not of their arrival."""
        result, shape = new_buffer(message, message.numel()), (self.received, fields.width)
        put_at(result.view(shape), 0, self.stage.arrival, message.view(shape))
        return result

    def unsort(self, message: Tensor, fields: Fields) -> Tensor:
        return select(message.view(self.received, fields.width), 0, self.stage.arrival).view(-1)

    def _replies(self, message: Tensor, fields: Fields) -> Iterator[tuple[Runs, list[Tensor]]]:
        """Each peer's results. No index repeats within one, so sums have a fixed order."""
        first = 0
        for offsets, tokens in zip(self.stage.send, self.stage.sent_counts, strict=True):
            if tokens:
                yield offsets, fields.views(self.stage, message, tokens, first)
                first += tokens

    def add(self, totals: Sequence[Sum], fields: Fields, message: Tensor) -> None:
        for offsets, parts in self._replies(message, fields):
            for total, part in zip(totals, parts, strict=True):
                add_at(total.value, 2, offsets, part)

    def merge(self, totals: Sequence[Sum], fields: Fields, message: Tensor) -> None:
        """Merges the states that came back into ``totals``, which are the output and the lse."""
        out, lse = totals[0].value, totals[1].value[..., 0]
        for offsets, (their_out, their_lse) in self._replies(message, fields):
            own_out, own_lse = select(out, 2, offsets), select(lse, 2, offsets)
            merge_into(own_out, own_lse, their_out, their_lse[..., 0])
            if len(offsets) > 1:  # otherwise those were views
                put_at(out, 2, offsets, own_out)
                put_at(lse, 2, offsets, own_lse)


class FusedRoute(Route):
    """A route for K and V that takes one Triton launch for each step."""

    def __init__(self, stage: Stage, request: Request, upload: Upload) -> None:
        super().__init__(stage)
        sizes = request.head_dim, request.value_dim
        sent, arrived = (_boxes(runs, request) for runs in (stage.sent_offsets, stage.arrival))
        self._pack, self._add = Copy(sent, sizes, upload), Add(sent, sizes, upload)
        self._sort = Copy(arrived, sizes, upload)

    def pack(self, tensors: Sequence[Tensor], fields: Fields, message: Tensor) -> None:
        self._pack.pack(tensors, [message] * 2)

    def sort(self, message: Tensor, fields: Fields) -> Tensor:
        result = new_buffer(message, message.numel())
        self._sort.unpack(fields.views(self.stage, result, self.received), [message] * 2)
        return result

    def unsort(self, message: Tensor, fields: Fields) -> Tensor:
        result = new_buffer(message, message.numel())
        self._sort.pack(fields.views(self.stage, message, self.received), [result] * 2)
        return result

    def add(self, totals: Sequence[Sum], fields: Fields, message: Tensor) -> None:
        self._add(totals, [message] * 2)


def _boxes(runs: Runs, request: Request) -> list[Box]:
    """The boxes of a message that holds these tokens of K and V."""
    heads, size = request.kv_heads, request.head_dim + request.value_dim
    boxes: list[Box] = []
    place = Place(0, size, request.batch * heads * size)
    for start, stop in runs:
        for batch in range(request.batch):
            k = place.moved(batch * heads, 0)
            places = enumerate((k, k._replace(offset=k.offset + request.head_dim)))
            boxes += (Box(field, batch, (0, heads), (start, stop), at) for field, at in places)
        place = place.moved(0, stop - start)
    return boxes
