"""Pictures in records. Each becomes a mark in its message's text, so that all other stages see only text.

Before a record is read, its picture parts are numbered. Afterwards, those that turn out to belong to the example are
opened, and the blanks among them are filled from the record's column of pictures.
"""

import functools
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tinsmith.data.errors import RecordError, show
from tinsmith.data.options import DataOptions
from tinsmith.data.pictures.album import held_by
from tinsmith.data.records.dialects import is_picture, listed_pictures, text_of
from tinsmith.data.records.layouts import Layout, plain_name
from tinsmith.data.records.parsing import Fields, is_blank, is_messages, parse_list
from tinsmith.data.records.types import (
    PICTURE,
    PICTURE_TAG,
    Conversation,
    Judged,
    Message,
    Pair,
    Record,
    has_tag,
    picture_mark,
)

_SURE_COLUMNS = ("image", "images")
_COLUMN = re.compile(r"(image|img|picture|photo)(path|url|file)?s?")
_NAMES_A_PICTURE = re.compile(r"(?i)^\s*(data:|\w+://|\[)|\.(png|jpe?g|jfif|webp|tiff?|bmp|gif|avif|hei[cf])\s*$")
_PLACE = re.compile(rf"{picture_mark('([0-9]+)')}|{PICTURE_TAG}")
_OF_CALLS = ("tool_calls", "function_call", "arguments", "input")  # which may hold any object
_PRINTED_OBJECTS = re.compile(r"""\s*\[\s*\{\s*["']""")


@functools.lru_cache(maxsize=64)
def picture_column(keys: tuple[str, ...], options: DataOptions) -> str | None:
    named = {plain_name(each or "") for each in (options.text_field, options.completion_field, options.messages_field)}
    found = [key for key in keys if _COLUMN.fullmatch(name := plain_name(key)) and name not in named]
    return min(found, key=lambda key: plain_name(key) not in _SURE_COLUMNS, default=None)


class Pictured:
    """One record. It is to be read from `fields`, and then `filled`."""

    def __init__(self, fields: Fields, column: str | None, options: DataOptions) -> None:
        is_asked = plain_name(column or "") in map(plain_name, (options.prompt_field or "").split(","))
        if column and is_asked and isinstance(cell := fields[column], str) and not _NAMES_A_PICTURE.search(cell):
            column = None  # it describes one, say
        self._parts: list[dict[str, Any]] = []
        self._column, self._cell = column, fields[column] if column else None
        self.fields = {key: "" if key == column else self._field(each, key) for key, each in fields.items()}
        self._uses_column = False

    def filled(self, record: Record, layout: Layout, add: Callable[[Any], str]) -> Record:
        """`add` checks a picture, and returns its digest."""
        if isinstance(record, Judged):
            sides: list[Any] = [each and self.filled(each, layout, add) for each in (record.good, record.bad)]
            if record.is_text and sides != [record.good, record.bad]:
                raise RecordError("it has a picture, and no prompt to put it in", 'add a "prompt"')
            return replace(record, good=sides[0], bad=sides[1])
        if not isinstance(record, Pair | Conversation):
            return record
        conversation = Conversation(record.messages()) if isinstance(record, Pair) else record
        messages = self._messages(conversation.messages, layout, add)
        return record if messages == conversation.messages else Conversation(messages, conversation.tools)

    def other_fields(self, layout: Layout) -> Fields:
        is_read = self._uses_column and self._column not in layout.used
        return {key: each for key, each in self.fields.items() if not (is_read and key == self._column)}

    def _messages(self, messages: list[Message], layout: Layout, add: Callable[[Any], str]) -> list[Message]:
        places = [found for each in messages for found in _PLACE.finditer(each["content"])]
        blanks = sum(found[1] is not None and held_by(self._parts[int(found[1])]) is None for found in places)
        tags = sum(found[1] is None for found in places)
        is_sure = plain_name(self._column or "") in _SURE_COLUMNS and not layout.is_named
        is_meant = self._column is not None and bool(is_sure or blanks or tags or self._column in layout.prompts)
        self._uses_column |= is_meant
        listed = listed_pictures(_parsed(self._cell, self._column or "", any_list=True)) if is_meant else []
        # A typed tag is only text where parts say where the pictures go, or where nothing shows that one is lost.
        is_lost = is_meant and len(places) == tags and any(map(has_tag, messages))
        takes_tags = (bool(listed) or is_lost) and not blanks
        wanted, waiting = tags if takes_tags else blanks, iter(listed)
        if wanted != len(listed) and wanted:
            has = f"{show(self._column)} has {len(listed)}" if self._column else 'there is no field "images"'
            raise RecordError(
                f"the messages have a place for {wanted} picture{'s' * (wanted > 1)}, and {has}", "give one for each"
            )

        def mark(found: re.Match[str]) -> str:
            if found[1] is None:
                return picture_mark(add(next(waiting))) if takes_tags else found[0]
            part = self._parts[int(found[1])]
            return picture_mark(add(next(waiting) if held_by(part) is None else part))

        messages = [each | {"content": _PLACE.sub(mark, each["content"])} for each in messages]
        if listed and not wanted:  # as in trl, they open the first question
            first = next((each for each in messages if each["role"] == "user"), messages[0])
            placed = {digest for each in messages for digest in PICTURE.findall(each["content"])}
            marks = (picture_mark(digest) for digest in map(add, listed) if digest not in placed)
            first["content"] = "".join(marks) + first["content"]
        if any(each["role"] == "assistant" and PICTURE.search(each["content"]) for each in messages):
            raise RecordError("an answer holds a picture, and the model writes only text", "move it to the user's turn")
        return messages

    def _field(self, value: Any, key: str) -> Any:
        """One without pictures stays as it was typed."""
        numbered = self._numbered(parsed := _parsed(value, key))
        if numbered == parsed or plain_name(key) in ("tools", "functions"):
            return value
        is_content = isinstance(numbered, list) and not is_messages(numbered)  # a prompt that is a list of parts
        with suppress(RecordError):
            return text_of(numbered, show(key)) if is_content else numbered
        return numbered

    def _numbered(self, value: Any) -> Any:
        if isinstance(value, list):
            return [*map(self._numbered, value)]
        if not isinstance(value, dict):
            return value
        if is_picture(value):
            self._parts += [value] * (value not in self._parts)  # so that the two prompts of a pair stay alike
            return {"type": "text", "text": picture_mark(str(self._parts.index(value)))}
        if "role" in value and (own := listed_pictures(value.get("images"))):  # as Ollama has them
            content = value.get("content") or []
            parts = [
                *({"type": "image", "image": each} for each in own),
                *(content if isinstance(content, list) else [content]),
            ]
            value = {key: each for key, each in value.items() if key != "images"} | {"content": parts}
        return {key: each if key in _OF_CALLS else self._numbered(each) for key, each in value.items()}


def _parsed(value: Any, key: str, *, any_list: bool = False) -> Any:
    """A table's cells hold lists as text."""
    if isinstance(value, str) and (any_list or _PRINTED_OBJECTS.match(value)):
        with suppress(RecordError):
            return parse_list(value, key)
    return None if any_list and is_blank(value) else value
