"""What can be wrong with a file or with one record of it, and the limits that hold for every format."""

import json
from typing import Any

from tinsmith.errors import Phrase, UsageError

MOST_RECORD_BYTES = 16 << 20
_SHOWN_CHARACTERS = 60


class RecordError(UsageError):
    """What is wrong with one record, which can be skipped. Whoever catches it knows where the record starts."""

    def __init__(self, cause: str | Phrase, remedy: str | Phrase = "", line: int | None = None) -> None:
        super().__init__(cause, remedy)
        self.line = line  # of the mistake, if that is known


class WrongKindError(RecordError):
    """The record is sound, but of a kind that is not trained on. Skipping it would misread the others."""


class HasPicturesError(Exception):
    """The record has to be read again, through records/pictures.py. So text never pays for the search."""


class InputError(UsageError):
    """A mistake past which a file cannot be read. Whoever catches it knows which file."""

    def __init__(self, line: int, cause: str | Phrase, remedy: str | Phrase = "") -> None:
        super().__init__(cause, remedy)
        self.line = line


class RecordTooLargeError(InputError):
    def __init__(self, line: int, remedy: str = "split it into several") -> None:
        super().__init__(line, f"the record is larger than the limit of {MOST_RECORD_BYTES >> 20} MiB", remedy)


def located(where: str | Phrase, error: UsageError) -> UsageError:
    return UsageError(Phrase("{}: {}", where, error.cause), error.remedy)


def extended(error: UsageError, more: str | Phrase) -> UsageError:
    """The error with `more` at its end, which is that of its remedy if it has one."""
    if error.remedy:
        return UsageError(error.cause, Phrase("{}{}", error.remedy, more))
    return UsageError(Phrase("{}{}", error.cause, more))


def is_too_large(text: str) -> bool:
    return len(text) > MOST_RECORD_BYTES // 4 and len(text.encode()) > MOST_RECORD_BYTES


def show(value: Any, characters: int = _SHOWN_CHARACTERS) -> str:
    shown = json.dumps(value, ensure_ascii=False, default=str)
    return shown if len(shown) <= characters else shown[:characters] + "..."
