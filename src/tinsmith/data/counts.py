"""Counts of what was skipped, cut or read in some way, each with the first places where it happened."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from tinsmith.data.errors import extended, located
from tinsmith.errors import Phrase, UsageError

Place = tuple[int, int]  # which of a source's files, and the line in it
AddNote = Callable[[str, int], None]  # takes a sentence in which # stands for a count, and a line

_LISTED_PLACES = 8
_LISTED_ERRORS = 5


@dataclass(frozen=True)
class Origins:
    """Names places for the user. A file that is no text has rows in place of lines."""

    names: Sequence[str]
    units: Sequence[str]

    def name(self, place: Place) -> str:
        file, line = place
        return f"{self.names[file]}, {self.units[file]} {line}"

    def listed(self, places: Sequence[Place], count: int) -> str:
        more = count > len(places)
        if len(self.names) > 1:
            return "; ".join([*map(self.name, places), *["..."] * more])
        lines = ", ".join([*(str(line) for _, line in places), *["..."] * more])
        return f"{self.units[0]}{'s' * (count > 1)} {lines}"


@dataclass
class Count:
    total: int = 0
    places: list[Place] = field(default_factory=list)

    def add(self, place: Place) -> None:
        self.total += 1
        if self.total <= _LISTED_PLACES:
            self.places.append(place)

    def note(self, sentence: str, origins: Origins | None) -> str:
        """The first # in `sentence` stands for the total. The places follow, if there are `origins` to name them."""
        sentence = sentence.replace("#", f"{self.total:,}", 1)
        return f"{sentence} ({origins.listed(self.places, self.total)})" if origins else sentence


def notes_on(counts: Mapping[str, Count], origins: Origins) -> list[str]:
    return [count.note(sentence, origins) for sentence, count in counts.items() if count.total]


@dataclass
class BadRecords:
    """Counts them, and keeps the errors of the first few."""

    total: int = 0
    first: list[tuple[Place, UsageError]] = field(default_factory=list)

    def add(self, place: Place, error: UsageError) -> None:
        self.total += 1
        if self.total <= _LISTED_ERRORS:
            self.first.append((place, error))

    def notes(self, origins: Origins) -> list[str]:
        heading = f"skipped {self.total:,} bad record{'s' * (self.total > 1)}:"
        return [heading, *(f"  {each}" for each in self._located(origins))] if self.total else []

    def error(self, origins: Origins, *, has_good: bool, is_all: bool = True) -> UsageError:
        """The first record's cause and remedy, followed by the count and the other records."""
        first, *others = self._located(origins)
        count = "1 record is bad" if self.total == 1 else f"{'' if is_all else 'At least '}{self.total:,} are bad"
        if has_good:
            first = extended(first, Phrase(". {}; to go on with the others, add {skip_bad_records}", count))
        elif self.total > 1:
            first = extended(first, f". {count}, and none is good")
        return extended(first, Phrase("\n  {}" * len(others), *others))

    def _located(self, origins: Origins) -> list[UsageError]:
        """Equal errors become one."""
        alike: dict[str, tuple[UsageError, list[Place]]] = {}
        for place, error in self.first:
            alike.setdefault(str(error), (error, []))[1].append(place)
        return [
            extended(located(origins.name(first), error), f" (also {origins.listed(rest, len(rest))})" if rest else "")
            for error, (first, *rest) in alike.values()
        ]
