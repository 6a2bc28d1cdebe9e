"""What to measure, as plain values."""

from dataclasses import dataclass
from typing import NamedTuple

from dtensor_cp._cli.mask_syntax import shortened


class CaseText(NamedTuple):
    mask: str
    seq_len: int
    batch: int
    heads: int
    kv_heads: int
    head_dim: int
    dtype: str

    def __str__(self) -> str:
        heads = f"{self.heads}/{self.kv_heads} heads of {self.head_dim}"
        batch = f"{self.batch} × " if self.batch > 1 else ""
        return f"{shortened(self.mask)}, {batch}{self.seq_len:,} tokens, {heads}, {self.dtype}"


@dataclass(frozen=True)
class Settings:
    target: str  # attention, step or decode
    cases: list[CaseText]  # a dtype of "" is the device's usual one
    strategies: list[str]
    recurrences: list[str]
    repeats: int
    peers: bool
    emulate: int | None
    model: str | None  # as the user named it
    folder: str | None  # where its files are
    profile: str | None
