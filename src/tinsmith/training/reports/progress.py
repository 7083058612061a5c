"""Progress on stderr: a live bar on a terminal, and a plain line now and then anywhere else."""

import math
import time
from collections import deque
from contextlib import suppress
from datetime import timedelta
from types import TracebackType
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from tinsmith.messages import note
from tinsmith.processes import launched
from tinsmith.sizes import GIB
from tinsmith.training.loop import StepRecord
from tinsmith.training.reports.slowdown import SlowdownWatch

_SECONDS_BETWEEN_LINES = 10.0
_AVERAGED_STEPS = 20
_BAR_WIDTH = 16


class ProgressReport:
    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._recent: deque[StepRecord] = deque(maxlen=_AVERAGED_STEPS)
        self._last_line_time = -math.inf
        console = Console(stderr=True)
        self._live = console.is_interactive and launched().is_main
        self._slowdown = SlowdownWatch()
        # Redrawn once a step: a thread that redraws by the clock would compete with the training for the GIL.
        self._bar = Progress(
            TextColumn("{task.description}", table_column=Column(no_wrap=True)),
            BarColumn(_BAR_WIDTH),
            console=console,
            auto_refresh=False,
            redirect_stdout=False,
        )
        self._line = self._bar.add_task("starting", total=steps)

    def __enter__(self) -> Self:
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._live:
            with suppress(OSError):
                self._bar.stop()

    def update(self, record: StepRecord) -> None:
        self._recent.append(record)
        if record.skipped:
            cause = "loss" if record.loss is None else "gradient"
            note(f"warning: step {record.step} was skipped, because its {cause} was not finite: {record.skipped_rows}")
        if warning := self._slowdown.warning(record):
            note(warning)
        if record.held_out_loss is not None:
            note(f"held-out loss after step {record.step}: {record.held_out_loss:.4f}")
        if self._live:
            with suppress(OSError):  # the terminal has been closed, and the run has yet to be saved
                self._bar.update(self._line, completed=record.step, description=self._describe(record), refresh=True)
        elif record.step == self._steps or time.monotonic() - self._last_line_time >= _SECONDS_BETWEEN_LINES:
            note(self._describe(record))
            self._last_line_time = time.monotonic()

    def _describe(self, record: StepRecord) -> str:
        seconds = sum(each.seconds for each in self._recent)
        speed = sum(each.tokens for each in self._recent) / seconds
        left = timedelta(seconds=round(seconds / len(self._recent) * (self._steps - record.step)))
        loss = "-" if record.loss is None else f"{record.loss:.3f}"
        return (
            f"step {record.step}/{self._steps}  loss {loss}  {speed:,.0f} tokens/s  "
            f"memory {record.memory_bytes / GIB:.1f} GiB  {left} left"
        )
