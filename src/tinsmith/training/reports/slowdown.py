"""Noticing that a run has become slower and stays so, as when a machine starts to swap or grows hot."""

from statistics import median

from tinsmith.sizes import GIB
from tinsmith.training.loop import StepRecord

_LEAST_STEPS = 10
_LEAST_SECONDS = 10.0
_SLOW_SHARE = 2 / 3
_SLOW_STRETCHES = 2
_NOTABLE_SWAP_BYTES = 256 << 20


class SlowdownWatch:
    """Compares the median speed of each stretch of steps with the best so far, so that a hiccup counts for nothing."""

    def __init__(self) -> None:
        self._stretch: list[StepRecord] = []
        self._seconds = 0.0
        self._best_speed = 0.0
        self._swap_then = 0
        self._slow_stretches = 0

    def warning(self, record: StepRecord) -> str | None:
        """Given once for each slowdown."""
        if not record.skipped:
            self._stretch.append(record)
            self._seconds += record.seconds
        if len(self._stretch) < _LEAST_STEPS or self._seconds < _LEAST_SECONDS:
            return None
        speed = median(each.tokens_per_second for each in self._stretch)
        self._stretch, self._seconds = [], 0.0
        if speed > self._best_speed:
            self._best_speed, self._swap_then = speed, record.swap_bytes
        self._slow_stretches = self._slow_stretches + 1 if speed < _SLOW_SHARE * self._best_speed else 0
        if self._slow_stretches != _SLOW_STRETCHES:
            return None
        swapped = record.swap_bytes - self._swap_then
        cause = (
            f"swap has grown by {swapped / GIB:.1f} GiB; close other programs, or see `tinsmith plan`"
            if swapped >= _NOTABLE_SWAP_BYTES
            else "look for other busy programs, heat, or a low-power mode"
        )
        return f"warning: the run has slowed from {self._best_speed:,.0f} to {speed:,.0f} tokens/s: {cause}"
