"""Memory that a group's ranks on one machine share, with each rank's latest checksums."""

import mmap
import os
import tempfile
import threading
from contextlib import suppress

_ROWS = 1024  # a host may be this many collectives ahead of its GPU, and so of the other ranks


class SharedChecksums:
    """Each word holds the number of a collective, and below it a checksum of 32 bits."""

    def __init__(self, name: int, rank: int, size: int) -> None:
        folder = "/dev/shm" if os.path.isdir("/dev/shm") else tempfile.gettempdir()
        self._path = os.path.join(folder, f"dtensor_cp-{name}")
        self._rank, self._size, self._fence = rank, size, threading.Lock()
        nbytes = 8 * _ROWS * size
        try:
            with open(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
                file.write(bytes(nbytes))  # a sparse file would crash us later, if space ran out
                file.flush()
                memory = mmap.mmap(file.fileno(), nbytes)
        except OSError:  # as if each rank had a machine of its own
            memory = mmap.mmap(-1, nbytes)
        self._words = memoryview(memory).cast("Q")

    def unlink(self) -> None:
        """Once all ranks have opened it. The memory then goes with the last of them."""
        with suppress(OSError):
            os.unlink(self._path)

    def post(self, number: int, checksum: int) -> bool:
        """Whether all ranks that have come as far have the same checksum."""
        start, own = number % _ROWS * self._size, _word(number, checksum)
        with self._fence:  # the reads must not overtake the write
            self._words[start + self._rank] = own
        for word in set(self._words[start : start + self._size]):
            if word != own and word and word >> 32 == own >> 32:
                return False
        return True

    def contradicts(self, number: int, checksum: int) -> bool:
        """Whether this rank has posted another checksum for that collective."""
        own, word = self._words[number % _ROWS * self._size + self._rank], _word(number, checksum)
        return own != word and own >> 32 == word >> 32


def _word(number: int, checksum: int) -> int:
    return number % 2**32 << 32 | checksum
