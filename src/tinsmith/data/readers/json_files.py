"""JSON files, whose records may stand alone, in an array, or in a list inside one object."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from tinsmith.data.counts import AddNote
from tinsmith.data.errors import InputError, RecordError, RecordTooLargeError, show
from tinsmith.data.json_values import Cursor
from tinsmith.data.readers.files import DataFile, Values
from tinsmith.data.records.layouts import is_message, layouts_of, plain_name
from tinsmith.errors import Phrase

_NEVER_CLOSED = (
    "not valid JSON: the bracket that opens here is never closed, so the file may be cut short",
    "fetch it again, or add the bracket",
)
_LIST_OF_OBJECTS = re.compile(r"\[(?>(?:\s|(?://|#).*|/\*(?s:.*?)\*/)*)\{")


def json_records(file: DataFile, add_note: AddNote, unused: Callable[[str], None]) -> Values:
    """`unused` is told the other names of an object that wraps the records."""
    if _is_wrapped(file):
        return _unwrapped(Cursor(file.chunks(), add_note), file.options.data_split, unused)
    if split := file.options.data_split:
        raise InputError(1, f"the records are in no list named {show(split)}", Phrase("leave out {data_split}"))
    return json_values(Cursor(file.chunks(), add_note))


def json_values(cursor: Cursor) -> Values:
    """An array stands for its items."""
    had_array = False
    while first := cursor.peek():
        line = cursor.line
        if first != "[":
            try:
                yield line, cursor.value()
            except RecordError as error:
                yield line, error
            continue
        cursor.take("[")
        # With a list on each line, its strings are more likely a prompt and its answer than texts of their own.
        if had_array and cursor.peek() == '"':
            remedy = 'write each list as {"prompt": "...", "completion": "..."}, or join all texts in one'
            raise InputError(line, "here is a second list of strings, which have no names", remedy)
        had_array = True
        yield from _items(cursor, line)


def _items(cursor: Cursor, opened: int) -> Values:
    while (first := cursor.peek()) != "]":
        if not first:
            raise InputError(opened, *_NEVER_CLOSED)
        try:
            yield cursor.line, cursor.value()
        except RecordError as error:
            yield cursor.line, error
    cursor.take("]")


def _is_wrapped(file: DataFile) -> bool:
    cursor = Cursor(file.chunks())
    if cursor.peek() != "{":
        return False
    try:
        value = cursor.value()
        return not cursor.peek() and _wraps_records(value, file)
    except (RecordTooLargeError, RecordError) as error:
        if isinstance(error, RecordError) and cursor.peek():
            return False
    # An object that is too large for a record, or that holds a bad one.
    with suppress(InputError):
        lists = _lists(Cursor(file.chunks()), lambda name: None)
        return any(_is_record(item) for _, items in islice(lists, 1) for _, item in islice(items, 2))
    return False


def _wraps_records(value: dict[str, Any], file: DataFile) -> bool:
    try:
        layout = layouts_of(tuple(value), file.options)[0]
        members = [value[layout.answer]] if layout.kind == "messages" else []
    except RecordError:
        members = list(value.values())
    return any(isinstance(member, list) and member and _is_record(member[0]) for member in members)


def _is_record(item: Any) -> bool:
    return isinstance(item, dict) and not is_message(item)


def _lists(cursor: Cursor, unused: Callable[[str], None]) -> Iterator[tuple[str, Values]]:
    """The lists of objects in a wrapper, by name. Each must be read to its end before the next."""
    while cursor.peek():
        opened = cursor.line
        if not cursor.take("{"):
            raise InputError(opened, "not valid JSON: more follows the object that holds the records")
        while not cursor.take("}"):
            if not cursor.peek():
                raise InputError(opened, *_NEVER_CLOSED)
            try:
                name = cursor.value()
                if not (isinstance(name, str) and cursor.take(":") and cursor.peek()):
                    raise RecordError("not valid JSON: a name in double quotes, a colon and a value must stand here")
                if cursor.sees(_LIST_OF_OBJECTS):
                    cursor.take("[")
                    yield name, _items(cursor, cursor.line)
                    continue
                cursor.value()
            except RecordError as error:
                raise InputError(error.line or cursor.line, error.cause, error.remedy) from None
            unused(name)


def _unwrapped(cursor: Cursor, split: str | None, unused: Callable[[str], None]) -> Values:
    chosen = None
    for name, items in _lists(cursor, unused):
        if split is not None and plain_name(name) != plain_name(split):
            unused(name)
            for _ in items:
                pass
        elif chosen in (None, name):
            chosen = name
            yield from items
        else:
            cause = f"both {show(chosen)} and {show(name)} list records"
            raise InputError(cursor.line, cause, Phrase("choose with {data_split}"))
    if chosen is None:
        raise InputError(1, f"there is no list of records named {show(split)}", Phrase("check {data_split}"))
