"""What can be wrong with a file or with one record of it, and the limits that hold for every format."""

import json
from typing import Any

from tinsmith.data.tally import Origins, Place
from tinsmith.errors import UsageError

MOST_RECORD_BYTES = 16 << 20
_SHOWN_CHARACTERS = 60
_NAMED_RECORDS = 5


class RecordError(ValueError):
    """What is wrong with one record, which can be skipped. Whoever catches it knows where the record starts."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line  # of the mistake, if that is known


class WrongKindError(RecordError):
    """The record is sound, but of a kind that is not trained on. Skipping it would misread the others."""


class InputError(ValueError):
    """A mistake past which a file cannot be read. Whoever catches it knows which file."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


class RecordTooLargeError(InputError):
    def __init__(self, line: int, remedy: str = "split it into several") -> None:
        super().__init__(line, f"the record is larger than the limit of {MOST_RECORD_BYTES >> 20} MiB; {remedy}")


def is_too_large(text: str) -> bool:
    return len(text) > MOST_RECORD_BYTES // 4 and len(text.encode()) > MOST_RECORD_BYTES


class BadRecords:
    """Counts them, and keeps the first few."""

    def __init__(self, count: int = 0, first: list[tuple[Place, str]] | None = None) -> None:
        self.count = count
        self.first = first or []

    def add(self, place: Place, error: RecordError) -> None:
        self.count += 1
        if len(self.first) < _NAMED_RECORDS:
            self.first.append((place, str(error)))

    def notes(self, origins: Origins) -> list[str]:
        heading = f"skipped {self.count:,} bad record{'s' * (self.count > 1)}:"
        return [heading, *(f"  {each}" for each in self._named(origins))] if self.count else []

    def refusal(self, origins: Origins, *, has_good: bool, is_all: bool = True) -> UsageError:
        count = "1 record is bad" if self.count == 1 else f"{'' if is_all else 'at least '}{self.count:,} are bad"
        remedy = "; to go on with the others, add --skip-bad-records" if has_good else ", and none is good"
        first, *others = self._named(origins)
        first += f". {count[0].upper()}{count[1:]}{remedy}" if has_good or self.count > 1 else ""
        return UsageError("\n  ".join([first, *others]))

    def _named(self, origins: Origins) -> list[str]:
        """A cause is spelt out once."""
        places: dict[str, list[Place]] = {}
        for place, cause in self.first:
            places.setdefault(cause, []).append(place)
        return [
            f"{origins.name(first)}: {cause}" + (f" (also {origins.listed(others, len(others))})" if others else "")
            for cause, (first, *others) in places.items()
        ]


def show(value: Any, characters: int = _SHOWN_CHARACTERS) -> str:
    shown = json.dumps(value, ensure_ascii=False, default=str)
    return shown if len(shown) <= characters else shown[:characters] + "..."
