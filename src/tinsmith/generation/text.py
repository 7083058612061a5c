"""Tokens to text as they come: whole characters only, and nothing of a stop string."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tinsmith.native import library

_BROKEN_CHARACTER = "\ufffd"
_Markers = Mapping[int, str]  # the text of special tokens


class TextStream:
    """A token's text depends on those before it, so each is decoded behind the last ones that gave any text.

    `lead_in` is what the text runs on from. Without it, some tokenizers drop the first word's space.
    Special tokens are left out, but for those in `shown`.
    """

    def __init__(
        self, tokenizer: Any, stops: Sequence[str] = (), lead_in: Sequence[int] = (), shown: _Markers | None = None
    ) -> None:
        self.stopped = False
        self._decode = _decoder_of(tokenizer)
        self._stops, self._shown = list(stops), shown or {}
        self._held = ""  # may be the start of a stop string
        self._restart_from(list(lead_in))

    def add(self, token: int) -> str:
        """What can now be shown."""
        if token in self._shown:
            return self._release(self._shown[token])
        self._tokens.append(token)
        text = self._decode(self._tokens)
        if len(text) <= self._known_characters or text.endswith(_BROKEN_CHARACTER):
            return ""
        fresh = text[self._known_characters :]
        self._restart_from(self._tokens[self._known_tokens :])
        return self._release(fresh)

    def finish(self) -> str:
        """Whatever was held back."""
        if self.stopped:
            return ""
        rest = self._release(self._decode(self._tokens)[self._known_characters :])
        return rest if self.stopped else rest + self._held

    def _restart_from(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._known_tokens, self._known_characters = len(tokens), len(self._decode(tokens))

    def _release(self, fresh: str) -> str:
        if not self._stops:
            return fresh
        text = self._held + fresh
        count, self.stopped = library.ops().release_text(text, self._stops)
        self._held = text[count:]
        return text[:count]


def _decoder_of(tokenizer: Any) -> Callable[[list[int]], str]:
    # transformers' wrapper costs ten times what the tokenizer inside it does.
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        return functools.partial(backend.decode, skip_special_tokens=True)
    return functools.partial(tokenizer.decode, skip_special_tokens=True, clean_up_tokenization_spaces=False)
