"""JSON files, whose records may stand alone, in an array, or in a list inside one object."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from tinsmith.data.conversations import RecordError, show
from tinsmith.data.files import DataFile
from tinsmith.data.layouts import is_message, layouts_of, plain_name
from tinsmith.data.library import InputError, RecordTooLargeError
from tinsmith.data.scanning import Event, Format, scan

Events = Iterator[tuple[int, Event, Any]]


def json_events(file: DataFile) -> Events:
    first: list[Any] = []
    try:
        records = (value for _, event, value in scan(file.chunks(), Format.JSON) if event == Event.RECORD)
        first += islice(records, 2)
    except RecordTooLargeError as error:
        if first or not _opens_with_list_of_records(file):
            raise error from None
        return _unwrapped(file)
    if len(first) == 1 and _wraps_records(first[0], file):
        return _unwrapped(file)
    if split := file.options.data_split:
        raise InputError(1, f"the records are in no list named {show(split)}; leave out --data-split")
    return scan(file.chunks(), Format.JSON)


def _wraps_records(value: Any, file: DataFile) -> bool:
    if not isinstance(value, dict):
        return False
    try:
        layout = layouts_of(tuple(value), file.options)[0]
        members = [value[layout.answer]] if layout.kind == "messages" else []
    except RecordError:
        members = list(value.values())
    return any(isinstance(member, list) and member and _is_record(member[0]) for member in members)


def _opens_with_list_of_records(file: DataFile) -> bool:
    """Whether an object too large to be a record is a wrapper."""
    events = scan(file.chunks(), Format.WRAPPED_JSON)
    return _is_record(next((value for _, event, value in events if event == Event.RECORD), None))


def _is_record(item: Any) -> bool:
    return isinstance(item, dict) and not is_message(item)


def _unwrapped(file: DataFile) -> Events:
    split, chosen, current = file.options.data_split, None, None
    for line, event, value in scan(file.chunks(), Format.WRAPPED_JSON):
        if event == Event.LIST:
            current = value
            if split is not None and plain_name(value) != plain_name(split):
                yield line, Event.MEMBER, value
            elif chosen in (None, value):
                chosen = value
            else:
                raise InputError(line, f"both {show(chosen)} and {show(value)} list records; choose with --data-split")
        elif event != Event.RECORD or current == chosen:
            yield line, event, value
    if chosen is None:
        raise InputError(1, f"there is no list of records named {show(split)}; check --data-split")
