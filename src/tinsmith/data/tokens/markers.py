"""Control tokens, and the way to keep one that a user typed from acting as one.

Text is escaped before a template sees it: a filler goes inside each control token, so that neither the template nor
the tokenizer knows it. The filler is plain letters, which pass through any filter, and it is taken out in tokenizing.
"""

import re
from collections.abc import Iterable
from typing import Any

FILLER = "Qz0tinsmith0zQ"
THINK_TAGS = OPENING_TAG, CLOSING_TAG = "<think>", "</think>"  # control tokens in an answer only
_NOTHING = "(?!)"


class Markers:
    def __init__(self, tokens: Iterable[str]) -> None:
        self.tokens = sorted({token for token in tokens if len(token.strip()) > 1}, key=lambda each: (-len(each), each))
        self.pattern = re.compile("|".join(map(re.escape, self.tokens)) or _NOTHING)
        self._at_end = re.compile(rf"(?:{self.pattern.pattern})\s*\Z")
        self._initials = {token[0] for token in self.tokens}

    def are_in(self, text: str) -> bool:
        return any(map(text.__contains__, self._initials)) and bool(self.pattern.search(text))

    def escaped(self, value: Any) -> Any:
        """A text, or every text in a list or an object."""
        if isinstance(value, str):
            return self.pattern.sub(self._broken, value) if self.are_in(value) else value
        if isinstance(value, dict):
            return {self.escaped(key): self.escaped(each) for key, each in value.items()}
        return [self.escaped(each) for each in value] if isinstance(value, list) else value

    def last_of(self, text: str) -> str:
        """The control token that ends the text, with the white space after it; or nothing."""
        found = self._at_end.search(text, len(text) - 64 if len(text) > 64 else 0)
        return found[0] if found else ""

    def _broken(self, found: re.Match[str]) -> str:
        rest: str = self.escaped(found[0][1:])  # one token may hold another
        return found[0][0] + FILLER + rest
