"""What to measure, as plain values. Nothing here imports torch until a mask is built."""

from dataclasses import dataclass
from itertools import cycle
from typing import Any, NamedTuple

from dtensor_cp._cli.mask_syntax import ParsedMask, shortened

PACKED = (2900, 310, 1450, 95, 780, 1210, 400, 1047)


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
    repeats: int
    peers: bool
    emulate: int | None
    model: str | None  # as the user named it
    folder: str | None  # where its files are
    profile: str | None

    def cases_on(self, device_type: str) -> list[CaseText]:
        usual = "float32" if device_type == "cpu" else "bfloat16"
        return [case._replace(dtype=case.dtype or usual) for case in self.cases]


def mask_of(text: str, seq_len: int) -> Any:
    """``packed`` repeats a fixed list of documents until the sequence is full."""
    if text == "packed":
        lengths, left = [], seq_len
        for length in cycle(PACKED):
            if not left:
                break
            lengths.append(min(length, left))
            left -= lengths[-1]
        text = "documents:" + ",".join(map(str, lengths))
    return ParsedMask(text).mask
