"""Counts of what was skipped, cut or read in some way, each with the first places where it happened."""

from collections.abc import Sequence
from dataclasses import dataclass, field

Place = tuple[int, int]  # which of a source's files, and the line in it

LISTED_PLACES = 8


@dataclass(frozen=True)
class Origins:
    """Names places for the user. A file that is no text has rows in place of lines."""

    names: Sequence[str]
    units: Sequence[str]

    def name(self, place: Place) -> str:
        file, line = place
        return f"{self.names[file]}, {self.units[file]} {line}"

    def followed_by(self, others: "Origins") -> "Origins":
        return Origins([*self.names, *others.names], [*self.units, *others.units])

    def listed(self, places: Sequence[Place], count: int) -> str:
        more = count > len(places)
        if len(self.names) > 1:
            return "; ".join([*map(self.name, places), *["..."] * more])
        lines = ", ".join([*(str(line) for _, line in places), *["..."] * more])
        return f"{self.units[0]}{'s' * (count > 1)} {lines}"


@dataclass
class Tally:
    """Its keys are sentences in which the first # stands for the count."""

    counts: dict[str, int] = field(default_factory=dict)
    places: dict[str, list[Place]] = field(default_factory=dict)

    def add(self, what: str, place: Place) -> None:
        count = self.counts[what] = self.counts.get(what, 0) + 1
        if count <= LISTED_PLACES:
            self.places.setdefault(what, []).append(place)

    def note(self, what: str, origins: Origins | None) -> str:
        sentence = what.replace("#", f"{self.counts[what]:,}", 1)
        return f"{sentence} ({origins.listed(self.places[what], self.counts[what])})" if origins else sentence

    def notes(self, origins: Origins) -> list[str]:
        return [self.note(what, origins) for what in self.counts]
