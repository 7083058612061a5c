"""Control tokens, and the way to keep one that a user typed from acting as one.

Text is escaped before a template sees it: a filler goes inside each control token, so that neither the template nor
the tokenizer knows it. The filler is plain letters, which pass through any filter, and it is taken out in tokenizing.
"""

import re
from collections.abc import Iterable
from typing import Any

FILLER = "Qz0tinsmith0zQ"
_NOTHING = "(?!)"


class Markers:
    def __init__(self, tokens: Iterable[str]) -> None:
        self.tokens = sorted({token for token in tokens if len(token.strip()) > 1}, key=lambda each: (-len(each), each))
        self.pattern = re.compile("|".join(map(re.escape, self.tokens)) or _NOTHING)
        self._initials = {token[0] for token in self.tokens}

    def escaped(self, value: Any) -> Any:
        """A text, or every text in a list or an object."""
        if isinstance(value, str):
            may_hold_one = any(map(value.__contains__, self._initials))
            return self.pattern.sub(self._broken, value) if may_hold_one else value
        if isinstance(value, dict):
            return {self.escaped(key): self.escaped(each) for key, each in value.items()}
        return [self.escaped(each) for each in value] if isinstance(value, list) else value

    def last_of(self, text: str) -> str:
        """The control token that ends the text, with the white space after it; or nothing."""
        *_, last = None, *self.pattern.finditer(text, max(len(text) - 64, 0))
        return text[last.start() :] if last and not text[last.end() :].strip() else ""

    def _broken(self, found: re.Match[str]) -> str:
        rest: str = self.escaped(found[0][1:])  # one token may hold another
        return found[0][0] + FILLER + rest
