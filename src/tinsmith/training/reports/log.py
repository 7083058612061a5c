"""Where each step's record goes: metrics.jsonl, TensorBoard if asked, and the plot at the end."""

import importlib.util
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from tinsmith.errors import Setting, missing_extra
from tinsmith.messages import note
from tinsmith.runs.resume import Run

if TYPE_CHECKING:
    from tinsmith.training.loop import StepRecord

_ONLY_WHERE_KNOWN = ("held_out_loss", "skipped_rows")


def require_tensorboard() -> None:
    if importlib.util.find_spec("tensorboard") is None:
        raise missing_extra(Setting("tensorboard"), "tensorboard", "tensorboard")


class Log:
    """Goes on from `step`, forgetting whatever a killed run logged after it. Only the main process writes."""

    def __init__(self, run: Run, step: int) -> None:
        self.losses: dict[int, float | None] = {}
        self.held_out_losses: dict[int, float | None] = {}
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

    def add(self, record: "StepRecord") -> None:
        """If the disk does not take the line, nothing has been logged."""
        values = {
            name: each for name, each in asdict(record).items() if each is not None or name not in _ONLY_WHERE_KNOWN
        }
        if self._folder is not None:
            self._folder.append_metrics(values)
        self._remember(values)
        for name, value in values.items():
            if name != "step" and isinstance(value, int | float):
                self._show(name, value, record.step)

    def add_held_out(self, step: int, loss: float | None) -> None:
        """For the two ends of the run, which metrics.jsonl leaves to summary.json."""
        if loss is not None and step not in self.held_out_losses and (step or not self.losses):
            self._show("held_out_loss", loss, step)
        self.held_out_losses[step] = loss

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
