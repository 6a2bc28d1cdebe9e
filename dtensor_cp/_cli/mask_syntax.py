"""Masks as text, such as ``documents:2900,310 & window:1024``."""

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
}
PACKED = (2900, 310, 1450, 95, 780, 1210, 400, 1047)  # a typical mix of documents' lengths
_MAX_TOKENS = 200  # far below what would exhaust the stack
_MAX_NUMBER = 2**30


class ParsedMask:
    """A mask and the text that it came from. ``&`` binds more tightly than ``|``, as in Python."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.seq_len: int | None = None  # what its documents sum to, if it has any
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
        try:
            rows = [[int(number) for number in row.split(",")] for row in numbers.split("/")]
        except ValueError:
            rows = []
        if any(sum(row) > _MAX_NUMBER for row in rows):
            raise self._error(f"it spans more than {_MAX_NUMBER:,} tokens. Use smaller numbers")
        if rows and name in ("documents", "bidirectional"):
            self.seq_len = sum(rows[0])
            return masks.documents(rows if len(rows) > 1 else rows[0], name == "documents")
        if name in ("window", "prefix") and [len(row) for row in rows] == [1]:
            return (masks.sliding_window if name == "window" else masks.prefix_lm)(rows[0][0])
        raise self._error(f"write {name} as {FORMS[name]}")

    def _take(self, token: str) -> bool:
        found = self._tokens[:1] == [token]
        if found:
            del self._tokens[0]
        return found

    def _error(self, message: str) -> UserError:
        return UserError(f"--mask {shortened(self.text)!r}: {message}.")


def shortened(text: str) -> str:
    return text if len(text) <= 60 else f"{text[:57]}..."
