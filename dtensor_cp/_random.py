"""Random numbers that differ between ranks, yet follow from torch's default generator.

Activation checkpointing restores only the default generator, so every seed is drawn from it. Each
rank draws once for each op, however many tokens it holds: generators that were in step stay so.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import blake2b

import torch

_swap_lock = threading.RLock()


def derive_seed(*parts: object) -> int:
    """A digest of the parts' reprs. Unlike `hash`, it is the same in every process."""
    return int.from_bytes(blake2b(repr(parts).encode(), digest_size=7).digest(), "little")


def draw_seed(rank: int) -> int:
    with _swap_lock:
        return derive_seed(int(torch.randint(2**62, (), device="cpu")), rank)


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Runs the body with the default generator of ``device`` set to ``seed``, then restores it."""
    if device.type == "meta":
        yield
        return
    if device.type == "cpu":
        generator = torch.default_generator
    else:
        generator = torch.get_device_module(device).default_generators[device.index]
    with _swap_lock:
        state = generator.get_state()
        generator.manual_seed(seed)
        try:
            yield
        finally:
            generator.set_state(state)
