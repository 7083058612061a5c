"""Small files that are read whole, in any of the encodings and line endings that data may have."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tinsmith.data.errors import InputError, RecordError, located
from tinsmith.data.json_values import Cursor
from tinsmith.data.options import DataOptions
from tinsmith.data.readers.files import DataFile
from tinsmith.data.readers.json_files import json_values
from tinsmith.errors import UsageError


def read_text(path: Path) -> str:
    """The text of a file, with "\\n" for every line ending."""
    with _chunks_of(path) as chunks:
        return "".join(chunks)


def read_values(path: Path) -> list[tuple[int, Any]]:
    """Each JSON value with its line. An array stands for its items."""
    with _chunks_of(path) as chunks:
        values = list(json_values(Cursor(chunks)))
        for line, value in values:
            if isinstance(value, RecordError):
                raise InputError(value.line or line, value.cause, value.remedy)
    return values


@contextmanager
def _chunks_of(path: Path) -> Iterator[Iterator[str]]:
    try:
        yield DataFile(path, DataOptions()).chunks()
    except InputError as error:
        # No option names the encoding of these files.
        remedy = "save the file as UTF-8 text" if error.setting == "encoding" else error.remedy
        raise located(f"{path}, line {error.line}", UsageError(error.cause, remedy)) from None
