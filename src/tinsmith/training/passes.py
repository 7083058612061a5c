"""Splits a batch of long rows into as many forward passes as the memory needs. Their gradients add up to its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Passes:
    most_tokens: int | None = None  # in one process, padding included; None for no limit
    width_of: Callable[[int, bool], int] = lambda row, held_out: 1  # of a pass whose longest row is this one
    processes: int = 1

    def of(self, rows: Sequence[int], *, held_out: bool = False) -> list[Sequence[int]]:
        """Rows of like length share a pass."""
        if self.most_tokens is None:
            return [rows]
        widths = {row: self.width_of(row, held_out) for row in rows}
        rest, passes = sorted(rows, key=lambda row: -widths[row]), list[Sequence[int]]()
        while rest:
            count = max(self.most_tokens // widths[rest[0]], 1) * self.processes
            passes.append(rest[:count])
            rest = rest[count:]
        return passes if len(passes) > 1 else [rows]
