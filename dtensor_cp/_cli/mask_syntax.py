"""Masks as text, such as ``documents:2900,310 & window:1024``."""

import math
import re
from typing import TYPE_CHECKING

from dtensor_cp._cli.flags import UserError

if TYPE_CHECKING:
    from dtensor_cp.masks._builtin import Builtin

FORMS = {
    "causal": "causal",
    "full": "full",
    "window": "window:SIZE",
    "prefix": "prefix:LENGTH",
    "documents": "documents:N,N,...",
    "bidirectional": "bidirectional:N,N,...",
    "block_causal": "block_causal:SIZE",
    "neighborhood": "neighborhood:TxHxW,WINDOW",
    "sliding_tile": "sliding_tile:TxHxW,WINDOW,TILE",
}
# These take the arguments of their function in `masks`: so many sizes, then options as NAME=N.
_VIDEO = {
    "block_causal": (1, ("window", "prefix")),
    "neighborhood": (2, ("prefix", "suffix")),
    "sliding_tile": (3, ("prefix", "suffix", "tile_order")),
}
PACKED = (2900, 310, 1450, 95, 780, 1210, 400, 1047)  # a typical mix of documents' lengths
_MAX_TOKENS = 200  # far below what would exhaust the stack
_MAX_NUMBER = 2**30
_TOO_LARGE = f"it spans more than {_MAX_NUMBER:,} tokens. Use smaller numbers"


class ParsedMask:
    """A mask and the text that it came from. ``&`` binds more tightly than ``|``, as in Python."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.seq_len: int | None = None  # the tokens of its documents or grid, if it has any
        self._tokens = [token.strip() for token in re.split(r"([&|()])", text) if token.strip()]
        if len(self._tokens) > _MAX_TOKENS:
            raise self._error(f"it has more than {_MAX_TOKENS} parts. Shorten it")
        try:
            self.mask = self._either()
        except ValueError as error:
            raise self._error(str(error).rstrip(".")) from None
        if self._tokens:
            raise self._error(f"unexpected {shortened(self._tokens[0])!r}. Join masks with & or |")

    def _either(self) -> "Builtin":
        mask = self._both()
        while self._take("|"):
            mask = mask | self._both()
        return mask

    def _both(self) -> "Builtin":
        mask = self._operand()
        while self._take("&"):
            mask = mask & self._operand()
        return mask

    def _operand(self) -> "Builtin":
        if self._take("("):
            mask = self._either()
            if not self._take(")"):
                raise self._error("a ( is not closed. Add the )")
            return mask
        return self._named(self._tokens.pop(0) if self._tokens else "")

    def _named(self, token: str) -> "Builtin":
        from dtensor_cp import masks
        from dtensor_cp.masks._window import Window

        name, colon, numbers = (part.strip() for part in token.partition(":"))
        if name not in FORMS:
            is_missing = token in "&|)"
            fault = "a mask is missing" if is_missing else f"{shortened(name)!r} is not a mask"
            raise self._error(f"{fault}. Choose from {', '.join(FORMS.values())}")
        if name in ("causal", "full") and not colon:
            return masks.causal() if name == "causal" else Window(_MAX_NUMBER, _MAX_NUMBER)
        if name in _VIDEO:
            return self._video(name, numbers)
        try:
            rows = [[int(number) for number in row.split(",")] for row in numbers.split("/")]
        except ValueError:
            rows = []
        if any(sum(row) > _MAX_NUMBER for row in rows):
            raise self._error(_TOO_LARGE)
        if rows and name in ("documents", "bidirectional"):
            self.seq_len = sum(rows[0])
            return masks.documents(rows if len(rows) > 1 else rows[0], name == "documents")
        if name in ("window", "prefix") and [len(row) for row in rows] == [1]:
            return (masks.sliding_window if name == "window" else masks.prefix_lm)(rows[0][0])
        raise self._error(f"write {name} as {FORMS[name]}")

    def _video(self, name: str, text: str) -> "Builtin":
        from dtensor_cp import masks

        (count, allowed), parts = _VIDEO[name], text.split(",")
        named = (part.partition("=") for part in parts[count:])
        try:
            sizes = [[int(number) for number in part.split("x")] for part in parts[:count]]
            options = {key.strip(): int(number) for key, _, number in named}
        except ValueError:
            sizes, options = [], {}
        if len(sizes) != count or options.keys() - allowed or (count == 1 and len(sizes[0]) > 1):
            extras = ", ".join(f"{key}=N" for key in allowed)
            raise self._error(f"write {name} as {FORMS[name]}, and then any of {extras}")
        if max(map(abs, [*options.values(), *(n for size in sizes for n in size)])) > _MAX_NUMBER:
            raise self._error(_TOO_LARGE)
        first, *others = (size[0] if len(size) == 1 else size for size in sizes)
        if name != "block_causal":
            self.seq_len = math.prod(sizes[0]) + options.get("prefix", 0) + options.get("suffix", 0)
        return getattr(masks, name)(first, *others, **options)

    def _take(self, token: str) -> bool:
        found = self._tokens[:1] == [token]
        if found:
            del self._tokens[0]
        return found

    def _error(self, message: str) -> UserError:
        return UserError(f"--mask {shortened(self.text)!r}: {message}.")


def shortened(text: str) -> str:
    return text if len(text) <= 60 else f"{text[:57]}..."
