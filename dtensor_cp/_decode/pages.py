"""One rank's keys and values of one layer, in ascending order of position.

They lie in a few pages, so that growing never copies the bulk. When the last page is full, a
sixteenth of what the rank holds is added: by enlarging that page while it is small, else as a new
one. So little room is spare, and the number of pages grows with the logarithm of the length.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from dtensor_cp._core.uploads import sent_to

_SPARE_SHARE, _MIN_SPARE = 16, 8
_COPIED_SHARE, _ALWAYS_COPIED = 8, 256


@dataclass
class Page:
    k: Tensor
    v: Tensor
    positions: Tensor
    host_positions: Tensor  # the same on the CPU, so that a search does not wait for the device
    first: int = 0  # slots from here up to `stop` are in use
    stop: int = 0

    @classmethod
    def like(cls, k: Tensor, v: Tensor, slots: int) -> "Page":
        with torch.inference_mode(False):  # it may be written to outside that mode
            k, v = (t.new_empty((*t.shape[:2], slots, t.size(3))) for t in (k, v))
            on_host = torch.empty(slots, dtype=torch.int64, device="cpu")
            positions = on_host if k.is_cpu else torch.empty_like(on_host, device=k.device)
            return cls(k, v, positions, on_host)

    def __len__(self) -> int:
        return self.stop - self.first

    @property
    def room(self) -> int:
        return len(self.positions) - self.stop

    def write(self, k: Tensor, v: Tensor, host_positions: Tensor) -> None:
        slots = slice(self.stop, self.stop + len(host_positions))
        self.k[:, :, slots], self.v[:, :, slots] = k, v
        self.host_positions[slots] = host_positions
        if self.positions is not self.host_positions:
            self.positions[slots].copy_(host_positions, non_blocking=True)
        self.stop = slots.stop

    def with_room(self, room: int) -> "Page":
        page, used = Page.like(self.k, self.v, len(self) + room), slice(self.first, self.stop)
        page.write(self.k[:, :, used], self.v[:, :, used], self.host_positions[used])
        return page

    def slot_of(self, position: int) -> int:
        """The first slot in use whose position is not below this one, or else `stop`."""
        used = self.host_positions[self.first : self.stop]
        return self.first + int(torch.searchsorted(used, position))


class Pages:
    def __init__(self, k: Tensor, v: Tensor) -> None:
        """Empty, for keys and values like these."""
        self._pages = [Page.like(k, v, 0)]

    def __len__(self) -> int:
        return sum(map(len, self._pages))

    @property
    def nbytes(self) -> int:
        return sum(page.k.nbytes + page.v.nbytes for page in self._pages)

    @property
    def sample(self) -> tuple[Tensor, Tensor]:
        """Keys and values with the batch, heads, sizes, dtype and device of the cached ones."""
        return self._pages[0].k, self._pages[0].v

    def parts(self, start: int = 0) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Views of each page's keys, values and positions, from the position ``start`` on."""
        parts = []
        for page in self._pages:
            used = slice(page.slot_of(start) if start else page.first, page.stop)
            parts.append((page.k[:, :, used], page.v[:, :, used], page.positions[used]))
        return parts

    def append(self, k: Tensor, v: Tensor, host_positions: Tensor) -> None:
        count, last = len(host_positions), self._pages[-1]
        if count > last.room:
            held = len(self)
            room = count + max((held + count) // _SPARE_SHARE, _MIN_SPARE)
            if len(last) <= max(held // _COPIED_SHARE, _ALWAYS_COPIED):
                self._pages[-1] = last.with_room(room)
            else:
                fitting = last.room
                last.write(k[:, :, :fitting], v[:, :, :fitting], host_positions[:fitting])
                k, v = k[:, :, fitting:], v[:, :, fitting:]
                host_positions = host_positions[fitting:]
                self._pages.append(Page.like(k, v, room - fitting))
        self._pages[-1].write(k, v, host_positions)

    def keep(self, start: int, stop: int) -> None:
        """Drops the positions outside this range, and frees a page that is mostly unused."""
        for page in self._pages:
            page.first, page.stop = page.slot_of(start), page.slot_of(stop)
        pages = [page for page in self._pages if len(page)] or self._pages[-1:]
        spare = max(len(self) // _SPARE_SHARE, _MIN_SPARE)
        self._pages = [
            page.with_room(0) if len(page.positions) > 2 * (len(page) + spare) else page
            for page in pages
        ]

    def reorder(self, rows: Tensor) -> None:
        rows = sent_to(self.sample[0].device, rows)
        with torch.inference_mode(False):
            for page in self._pages:
                page.k, page.v = (t.index_select(0, rows) for t in (page.k, page.v))
