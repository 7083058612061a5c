"""What benchmarks report, and how its numbers are written."""

from dataclasses import dataclass, field
from decimal import Decimal

from tinsmith.sizes import GIB


@dataclass
class Row:
    name: str = ""
    milliseconds: float | None = None
    floor_milliseconds: float | None = None  # the bytes that must move, at this run's copy bandwidth
    extra_bytes: int | None = None
    note: str = ""
    figures: dict[str, float] = field(default_factory=dict)  # all others, by their units

    def cells(self) -> dict[str, str]:
        """Every figure by its unit. Counts are whole, and measurements have at most four digits."""
        values: dict[str, float] = {}
        if self.milliseconds is not None:
            values["ms"] = self.milliseconds
            if self.floor_milliseconds:
                values["x its copy floor"] = round(self.milliseconds / self.floor_milliseconds, 2)
        if self.extra_bytes is not None:
            values["GiB extra"] = gib(self.extra_bytes)
        return {
            unit: f"{Decimal(value if isinstance(value, int) else f'{value:.4g}'):,f}"
            for unit, value in (values | self.figures).items()
        }


@dataclass
class Table:
    title: str
    rows: list[Row]
    case: str = ""  # tells it from its benchmark's other tables
    note: str = ""


def gib(size: int) -> float:
    return round(size / GIB, 2)
