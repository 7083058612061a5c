"""Small files that are read whole, in any of the encodings and line endings that data may have."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tinsmith.data.files import DataFile
from tinsmith.data.json_files import json_values
from tinsmith.data.json_values import Cursor
from tinsmith.data.mistakes import InputError, RecordError
from tinsmith.data.options import DataOptions
from tinsmith.errors import UsageError


def read_text(path: Path) -> str:
    with _chunks_of(path) as chunks:
        return "".join(chunks)


def read_values(path: Path) -> list[tuple[int, Any]]:
    """Each JSON value with its line. An array stands for its items."""
    with _chunks_of(path) as chunks:
        values = list(json_values(Cursor(chunks)))
        for line, value in values:
            if isinstance(value, RecordError):
                raise InputError(value.line or line, str(value))
    return values


@contextmanager
def _chunks_of(path: Path) -> Iterator[Iterator[str]]:
    try:
        yield DataFile(path, DataOptions()).chunks()
    except InputError as error:
        cause = str(error).partition(", or name its encoding")[0]  # only data has an option for that
        raise UsageError(f"{path}, line {error.line}: {cause}") from None
