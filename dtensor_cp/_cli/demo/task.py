"""What to train, and on which tokens."""

from dataclasses import dataclass
from itertools import cycle, islice

from dtensor_cp._cli.demo import huggingface
from dtensor_cp._cli.errors import UserError
from dtensor_cp._cli.text import python_reference, read_text

DEFAULT_SEQ_LEN = 2048
_BYTES_A_TOKEN = 64  # ample for any tokenizer and encoding; the rest of a large file stays unread


@dataclass(frozen=True)
class Task:
    model: str | None  # as the user named it; None is the built-in one
    folder: str | None  # where its files are
    text: str | None  # the user's file
    tokens: list[int]
    steps: int
    notes: list[str]
    new_tokens: int = 0  # generated in place of the last tokens


def prepare(
    model: str | None, path: str | None, seq_len: int | None, steps: int, new_tokens: int = 0
) -> Task:
    length, notes = seq_len or DEFAULT_SEQ_LEN, []
    max_bytes = max(length, DEFAULT_SEQ_LEN) * _BYTES_A_TOKEN
    text = python_reference() if path is None else read_text(path, max_bytes)
    if model is None:
        folder, tokens = None, list(text.encode())
    else:
        config = huggingface.read_config(model)
        limit = huggingface.position_limit(config)
        if limit is not None and length > limit:
            if seq_len is not None:
                raise UserError(
                    f"--seq-len is {seq_len:,}, but {model!r} has {limit:,} positions. "
                    f"Use --seq-len {limit} or less."
                )
            length = limit
            notes.append(f"The model has {limit:,} positions, so the sequence has that length.")
        tokens = huggingface.tokenize(model, config, text, length)
        folder = huggingface.fetch_weights(model, config)
    if len(tokens) < length:
        notes.append(
            f"The text has only {len(tokens):,} tokens; it is repeated to fill {length:,}."
        )
    if new_tokens >= length:
        new_tokens = length - 1
        notes.append(f"The sequence has room for a prompt and only {new_tokens:,} new tokens.")
    return Task(model, folder, path, list(islice(cycle(tokens), length)), steps, notes, new_tokens)
