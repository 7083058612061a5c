"""Drives the C++ readers, which decode bytes and split them into records."""

import enum
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from tinsmith.data import library

STARTS_AS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')


class Format(enum.IntEnum):
    TEXT = 0
    JSON = 1
    WRAPPED_JSON = 2  # one object, with the records in a list inside it
    TABLE = 3


class Event(enum.IntEnum):
    """See csrc/data/reader.h."""

    RECORD = 0
    SKIPPED = 1
    LIST = 2
    MEMBER = 3
    REMARK = 4


class TypedNumber(float):
    """Remembers how it was typed: as an answer, 1.10 is not 1.1."""

    def __init__(self, typed: str) -> None:
        self.typed = typed


def scan(
    chunks: Iterable[bytes], form: Format, names: Sequence[str] = (), delimiter: str | None = None
) -> Iterator[tuple[int, Event, Any]]:
    """Each event with its line and value. `names` and `delimiter` are for tables."""
    reader = library.Handle("reader", form, "\n".join(names).encode(errors="replace"), ord(delimiter or "\0"))
    events = library.View()
    for chunk in chain(filter(None, chunks), [b""]):
        reader.call("feed", chunk, len(chunk), events)
        yield from json.loads(events.copy().decode(), strict=False, parse_float=TypedNumber)


def parse_json(text: str) -> list[Any]:
    """The items of an array, within the limits that hold for a file."""
    return [value for _, event, value in scan([text.encode()], Format.JSON) if event == Event.RECORD]


def pieces_of(text: str) -> list[str]:
    """Cut as a text file is, since a tokenizer holds hundreds of bytes for each token while it works."""
    encoded = text.encode()
    pieces, start = [], 0
    while start < len(encoded):
        end = library.call("piece_end", encoded, len(encoded), start)
        pieces.append(encoded[start:end].decode())
        start = end
    return pieces
