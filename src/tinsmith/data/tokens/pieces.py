"""Cuts long text where a tokenizer would cut it too, since one holds hundreds of bytes a token while it works."""

import re
from collections.abc import Iterable, Iterator

PIECE_CHARACTERS = 1 << 16
# The last place of each kind, the best first: between words, between lines, and before a space.
_CUTS = [re.compile(f"(?s:.*){place}") for place in (r"[a-zA-Z](?= [a-zA-Z])", r"\S\n(?=\S)", r"\S(?=\s)")]


def in_pieces(chunks: Iterable[str]) -> Iterator[str]:
    text, start = "", 0
    for chunk in chunks:
        text, start = text[start:] + chunk, 0
        while len(text) > (end := start + PIECE_CHARACTERS):
            cuts = (found.end() for cut in _CUTS if (found := cut.match(text, end - PIECE_CHARACTERS // 2, end)))
            end = next(cuts, end)
            yield text[start:end]
            start = end
    if start < len(text):
        yield text[start:]
