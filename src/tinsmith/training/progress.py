"""Where each step's record goes: metrics.jsonl, TensorBoard if asked, and the progress on stderr."""

import math
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from datetime import timedelta
from statistics import fmean, median
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from tinsmith.errors import Phrase
from tinsmith.messages import note
from tinsmith.processes import launched
from tinsmith.runs.resume import Run
from tinsmith.sizes import GIB, show_size
from tinsmith.training.loop import StepRecord

_SECONDS_BETWEEN_LINES = 10.0
_AVERAGED_STEPS = 20
_BAR_WIDTH = 16
_STRETCH_STEPS = 10
_STRETCH_SECONDS = 10.0
_SLOW_SHARE = 2 / 3
_SLOW_STRETCHES = 2
_NOTABLE_SWAP_BYTES = 256 << 20
_OF_PREFERENCES = ("margin", "accuracy", "held_out_margin", "held_out_accuracy")
_OPTIONAL = ("held_out_loss", "skipped_rows", *_OF_PREFERENCES)  # left out of a line where they are None


class Log:
    """Goes on from `step`, forgetting whatever a killed run logged after it. Only the main process writes."""

    def __init__(self, run: Run, step: int) -> None:
        self.losses: dict[int, float | None] = {}
        self.held_out_losses: dict[int, float | None] = {}
        self.others: dict[str, dict[int, float | None]] = {}  # the curves of preference data, by name
        self._folder = run.folder if run.processes.is_main else None
        self._board: Any = None
        if self._folder is None:
            return
        for values in self._folder.rewind_metrics(step):
            self._remember(values)
        if run.settings.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            with self._folder.writing():
                self._board = SummaryWriter(str(self._folder.tensorboard), purge_step=step + 1)

    def add(self, record: StepRecord) -> None:
        """If the disk does not take the line, nothing has been logged."""
        values = {key: each for key, each in asdict(record).items() if each is not None or key not in _OPTIONAL}
        if self._folder is not None:
            self._folder.append_metrics(values)
        self._remember(values)
        for name, value in values.items():
            if name != "step" and isinstance(value, int | float):
                self._show(name, value, record.step)

    def add_held_out(self, step: int, scores: Mapping[str, float | None]) -> None:
        """For the two ends of the run, which metrics.jsonl leaves to summary.json."""
        for name, value in scores.items():
            curve = self.held_out_losses if name == "loss" else self.others.setdefault(f"held_out_{name}", {})
            if value is not None and step not in curve and (step or not self.losses):
                self._show(f"held_out_{name}", value, step)
            curve[step] = value

    def _show(self, name: str, value: float, step: int) -> None:
        if self._board is not None:
            try:
                self._board.add_scalar(name, value, step)
            except OSError as error:  # its thread has ended, and the run is worth more than its charts
                note(f"warning: TensorBoard's log ends here ({error.strerror or error}); metrics.jsonl goes on")
                self._board = None

    def close(self) -> None:
        if self._board is not None:
            with suppress(OSError):
                self._board.close()

    def _remember(self, values: dict[str, Any]) -> None:
        self.losses[values["step"]] = values.get("loss")
        if "held_out_loss" in values:
            self.held_out_losses[values["step"]] = values["held_out_loss"]
        for name in filter(values.__contains__, _OF_PREFERENCES):
            self.others.setdefault(name, {})[values["step"]] = values[name]


class ProgressReport:
    """A live bar on a terminal, and a plain line now and then anywhere else."""

    def __init__(self, steps: int, swap_before: int) -> None:
        self._steps = steps
        self._recent: deque[StepRecord] = deque(maxlen=_AVERAGED_STEPS)
        self._last_line_time = -math.inf
        console = Console(stderr=True)
        self._live = console.is_interactive and launched().is_main
        self._watches = (SwapWatch(swap_before), SlowdownWatch())
        # Redrawn once a step: a thread that redraws by the clock would compete with the training for the GIL.
        self._bar = Progress(
            TextColumn("{task.description}", table_column=Column(no_wrap=True)),
            BarColumn(_BAR_WIDTH),
            console=console,
            auto_refresh=False,
            redirect_stdout=False,
        )
        self._line = self._bar.add_task("starting", total=steps)
        if self._live:
            self._bar.start()

    def close(self) -> None:
        if self._live:
            with suppress(OSError):
                self._bar.stop()

    def update(self, record: StepRecord) -> None:
        self._recent.append(record)
        if record.skipped:
            cause = "loss" if record.loss is None else "gradient"
            note(f"warning: step {record.step} was skipped, because its {cause} was not finite: {record.skipped_rows}")
        for watch in self._watches:
            if warning := watch.warning(record):
                note(warning)
        if record.held_out_loss is not None:
            agreement = _agreement(record.held_out_margin, record.held_out_accuracy)
            note(f"held-out loss after step {record.step}: {record.held_out_loss:.4f}{agreement}")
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
        if judged := [(each.margin, each.accuracy) for each in self._recent if each.margin is not None]:
            loss += _agreement(*map(fmean, zip(*judged, strict=True)))
        return (
            f"step {record.step}/{self._steps}  loss {loss}  {speed:,.0f} tokens/s  "
            f"memory {record.memory_bytes / GIB:.1f} GiB  {left} left"
        )


def _agreement(margin: float | None, accuracy: float | None) -> str:
    return "" if margin is None or accuracy is None else f"  margin {margin:.3f}  accuracy {accuracy:.0%}"


class SwapWatch:
    """Notices swapping, however fast or slow the run has been from its start."""

    def __init__(self, before: int) -> None:
        self._least, self._notable = before, _NOTABLE_SWAP_BYTES

    def warning(self, record: StepRecord) -> str | None:
        """Given again each time that the growth has doubled."""
        self._least = min(self._least, record.swap_bytes)
        if (grown := record.swap_bytes - self._least) < self._notable:
            return None
        self._notable = 2 * grown
        remedy = Phrase("close other programs, or stop the run and add {resume} with a lower {memory_limit}")
        return f"warning: swap has grown by {show_size(grown)}, which slows the run and wears the disk; {remedy}"


class SlowdownWatch:
    """Notices heat, say. It goes by the median speed of a stretch of steps, so a hiccup counts for nothing."""

    def __init__(self) -> None:
        self._stretch: list[StepRecord] = []
        self._seconds = 0.0
        self._best_speed = 0.0
        self._slow_stretches = 0

    def warning(self, record: StepRecord) -> str | None:
        """Given once for each slowdown."""
        if not record.skipped:
            self._stretch.append(record)
            self._seconds += record.seconds
        if len(self._stretch) < _STRETCH_STEPS or self._seconds < _STRETCH_SECONDS:
            return None
        speed = median(each.tokens_per_second for each in self._stretch)
        self._stretch, self._seconds = [], 0.0
        self._best_speed = max(self._best_speed, speed)
        self._slow_stretches = self._slow_stretches + 1 if speed < _SLOW_SHARE * self._best_speed else 0
        if self._slow_stretches != _SLOW_STRETCHES:
            return None
        cause = "look for other busy programs, heat, or a low-power mode"
        return f"warning: the run has slowed from {self._best_speed:,.0f} to {speed:,.0f} tokens/s: {cause}"
