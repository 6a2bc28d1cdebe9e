"""What the demo trains, and on which tokens: a user's text, or prose that comes with Python."""

import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle, islice

from dtensor_cp._cli.flags import UserError, bad_input
from dtensor_cp._cli.models import huggingface
from dtensor_cp._core.files import decoded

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
    new_tokens: int  # generated in place of the last tokens


def prepare(
    model: str | None, path: str | None, seq_len: int | None, steps: int, new_tokens: int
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


def read_text(path: str, max_bytes: int) -> str:
    """The start of a file, with ``\\n`` for each line end and no byte-order mark."""
    with bad_input(), open(path, "rb") as file:
        data, readings = file.read(max_bytes), []
        # The limit may cut a character in two. Cut UTF-16 may pass for the other byte order,
        # without spaces, or for UTF-8, with NULs.
        for cut in range(min(4, len(data))) if len(data) == max_bytes else ():
            with suppress(ValueError):
                readings.append(decoded(data[: max_bytes - cut], path))
        readings = readings or [decoded(data, path)]
    text = max(readings, key=lambda text: text.count(" ") - text.count("\0"))
    if "\0" in text:
        raise UserError(f"{path!r} holds NUL bytes, so it is not plain text. Save it as UTF-8.")
    text = re.sub(r"\r+\n|\r", "\n", text.replace("\ufeff", ""))
    if not text.strip():
        raise UserError(f"{path!r} is empty. Give a file with some text in it.")
    return text


def python_reference() -> str:
    """The prose of the language reference that ``help()`` shows, with each paragraph once."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise UserError(
            "this Python lacks pydoc_data, which holds the default text. Pass --text FILE."
        ) from None
    names = ["objects", "execmodel", "types", *sorted(topics)]
    paragraphs = (part for name in names for part in topics.get(name, "").split("\n\n"))
    # Headings, code, grammar and tables are indented, or do not end as a sentence does.
    prose = (p for p in paragraphs if p[:1].isupper() and p.endswith(".") and "\n " not in p)
    return "\n\n".join(dict.fromkeys(" ".join(paragraph.split()) for paragraph in prose))
