"""Small files that are read whole, in any of the encodings and line endings that data may have."""

from pathlib import Path
from typing import Any

from tinsmith.data.files import DataFile
from tinsmith.data.library import InputError
from tinsmith.data.options import DataOptions
from tinsmith.data.scanning import Event, Format, scan
from tinsmith.errors import UsageError


def read_text(path: Path) -> str:
    """The file's text, without a byte-order mark, and with "\\n" for every line ending."""
    return "".join(piece for _, piece in read_values(path, Format.TEXT))


def read_values(path: Path, form: Format = Format.JSON) -> list[tuple[int, Any]]:
    """Each record with its line."""
    try:
        events = scan(DataFile(path, DataOptions()).chunks(), form)
        return [(line, value) for line, event, value in events if event == Event.RECORD]
    except InputError as error:
        cause = str(error).partition(", or name its encoding")[0]  # only data has an option for that
        raise UsageError(f"{path}, line {error.line}: {cause}") from None
