"""Which rows, learning rate and random numbers each step gets. All follow from the step's number alone."""

import functools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tinsmith.runs.settings import Settings

_WARM_UP_SHARE = 0.05
_FINAL_RATE_SHARE = 0.1


@dataclass(frozen=True)
class Schedule:
    """Steps count from 1. Each epoch shows every row once, in a new order; its last step takes what is left."""

    settings: Settings
    row_count: int
    groups: tuple[int, ...] | None = None  # of each row; then no step mixes groups, and each has a last step

    @property
    def steps(self) -> int:
        return self.settings.steps or (self.settings.epochs or 1) * self._steps_per_epoch

    def epoch(self, step: int) -> int:
        return (step - 1) // self._steps_per_epoch + 1

    def batches(self, step: int) -> list[list[int]]:
        """The rows of each batch whose gradients the step adds up."""
        seed, epoch, place = self.settings.seed, self.epoch(step), (step - 1) % self._steps_per_epoch
        if self.groups is None:
            first = place * self._rows_per_step
            rows: list[int] = _shuffled(self.row_count, seed, epoch)[first : first + self._rows_per_step].tolist()
        else:
            rows = _grouped_steps(self.groups, self._rows_per_step, seed, epoch)[place]
        size = self.settings.batch_size
        return [rows[start : start + size] for start in range(0, len(rows), size)]

    def first_batches(self) -> Iterator[list[int]]:
        """Those in which the run takes a row for the first time."""
        for step in range(1, min(self.steps, self._steps_per_epoch) + 1):
            yield from self.batches(step)

    def learning_rate(self, step: int) -> float:
        """A straight rise to the full rate, and then a fall along half a cosine or a line, or none."""
        settings = self.settings
        warm_up = math.ceil(_WARM_UP_SHARE * self.steps) if settings.warmup_steps is None else settings.warmup_steps
        if step <= warm_up:
            return settings.lr * step / warm_up
        if settings.schedule == "constant":
            return settings.lr
        done = (step - warm_up) / (self.steps - warm_up)
        remaining = 1 - done if settings.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
        floor = _FINAL_RATE_SHARE if settings.min_lr is None else settings.min_lr / settings.lr
        return settings.lr * (floor + (1 - floor) * remaining)

    def seed(self, step: int, rank: int) -> int:
        """For the step's dropout and noise in one process. Devices' generators have no state in common to save."""
        return int(np.random.SeedSequence([self.settings.seed, step, rank, 1]).generate_state(1)[0])

    @property
    def _rows_per_step(self) -> int:
        return self.settings.batch_size * self.settings.grad_accum

    @functools.cached_property
    def _steps_per_epoch(self) -> int:
        sizes = [self.row_count] if self.groups is None else list(Counter(self.groups).values())
        return sum(-(-size // self._rows_per_step) for size in sizes)


@functools.lru_cache(maxsize=1)
def _shuffled(count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(count)


@functools.lru_cache(maxsize=1)
def _grouped_steps(groups: tuple[int, ...], rows_per_step: int, seed: int, epoch: int) -> list[list[int]]:
    generator = np.random.default_rng([seed, epoch])
    members: dict[int, list[int]] = {}
    for row in generator.permutation(len(groups)).tolist():
        members.setdefault(groups[row], []).append(row)
    steps = [rows[at : at + rows_per_step] for rows in members.values() for at in range(0, len(rows), rows_per_step)]
    return [steps[index] for index in generator.permutation(len(steps))]
