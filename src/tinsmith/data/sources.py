"""Telling what kind of data a file holds, and reading it."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from tinsmith.data.conversations import RECORD_EXAMPLE, Conversation, parse_conversations
from tinsmith.data.decoding import read_text
from tinsmith.data.options import DataOptions
from tinsmith.errors import UsageError

_TEXT_SUFFIXES = ("", ".txt", ".text", ".md")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_STARTS_AS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_ACCEPTED = f"plain text (.txt, .md), or JSON Lines (.jsonl) with one conversation a line: {RECORD_EXAMPLE}"


@dataclass(frozen=True)
class TextSource:
    """Running text, all of which is trained on."""

    path: Path
    text: str


@dataclass(frozen=True)
class ChatSource:
    """Conversations, of which the answers are trained on."""

    path: Path
    conversations: list[Conversation]


Source = TextSource | ChatSource


def read_source(path: Path, options: DataOptions | None = None) -> Source:
    """Read a data file. Any other kind is refused: as text, a table would teach the model its commas and quotes."""
    suffix = path.suffix.lower()
    # Unlike pathlib's, this check does not raise on a path that cannot be searched; reading it then tells why.
    if suffix not in _TEXT_SUFFIXES + _JSON_SUFFIXES and os.path.isfile(path):  # noqa: PTH113
        raise UsageError(f"{path}: cannot train on a {suffix} file. Convert or rename it to {_ACCEPTED}")
    text = read_text(path)
    if not text or text.isspace():
        raise UsageError(f"{path} is empty; --data takes {_ACCEPTED}")
    # The content has a say because some editors add ".txt" to any name.
    if suffix in _JSON_SUFFIXES or _STARTS_AS_JSON.match(text):
        return ChatSource(path, parse_conversations(path, text))
    return TextSource(path, text)
