"""Whether the disk will hold the run, and waiting for free space where giving up would lose the weights."""

import time
from collections.abc import Callable, Collection

from torch import nn

from tinsmith.errors import Phrase, Setting
from tinsmith.messages import note
from tinsmith.ops.quantization.trainable import as_stored
from tinsmith.processes import Processes
from tinsmith.runs.checkpoint import newest_first
from tinsmith.runs.folder import DiskFullError
from tinsmith.runs.optimizers import state_size
from tinsmith.runs.resume import Run
from tinsmith.sizes import disk_size
from tinsmith.training.signals import StopRequest

_ANOTHER_DISK = Phrase("or give {out} a folder on another disk")
_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 16.0  # under a quota each try may write gigabytes
_NAP_SECONDS = 0.05


class Space:
    """Only the main process asks."""

    def __init__(self, run: Run, parameters: Collection[nn.Parameter], *, model_in_checkpoints: bool) -> None:
        self._settings, self._folder = run.settings, run.folder
        self._model = sum(parameter.nbytes for parameter in parameters)
        weights = sum(as_stored(parameter).nbytes for parameter in parameters)
        self._checkpoint = weights + self._model * model_in_checkpoints + state_size(parameters, run.settings)

    def check_run(self, steps: range, *, keeps_best: bool) -> None:
        """`steps` are those still to take. How many checkpoints the clock will ask for cannot be known."""
        settings, folder = self._settings, self._folder
        if not settings.keep_checkpoints or not steps:
            certain, purpose, remedy = self._model, "the trained model", _ANOTHER_DISK
        else:
            certain = self._needed(1 + (len(steps[:-1]) // settings.save_every if settings.save_every else 0))
            purpose = f"the trained model and checkpoints of {disk_size(self._checkpoint)} each"
            remedy = Phrase("lower {keep_checkpoints} (0 writes none), {}", _ANOTHER_DISK)
        folder.require_space(certain, purpose, remedy)
        if settings.keep_checkpoints and steps and settings.save_minutes:
            self._warn(f"if the run outlasts {Setting('save_minutes')}", self._needed(settings.keep_checkpoints + 1))
        if keeps_best and not folder.best.exists():
            self._warn("to keep its best step as well", certain + self._model)

    def check_model(self) -> None:
        self._folder.require_space(self._model, "the trained model", Phrase("then add {resume}"))

    def check_best(self) -> None:
        """It must not take the space of the last checkpoint and of final/."""
        added = 0 if self._folder.best.exists() else self._model
        self._folder.require_space(self._needed(1) + added, "that and for the run's end")

    def _needed(self, saves: int) -> int:
        """For so many more checkpoints, and then the model. The oldest goes only once the newest is whole."""
        size, kept = self._checkpoint, self._settings.keep_checkpoints
        if not kept:
            return self._model
        found = newest_first(self._folder.checkpoints)
        held = sum(file.lstat().st_size for _, path in found for file in path.glob("*"))
        count = len(found) + saves
        return max(size, min(count, kept + 1) * size - held, min(count, kept) * size - held + self._model)

    def _warn(self, case: str, size: int) -> None:
        if size > (free := self._folder.free_space()):
            cause = f"{case} it may need {disk_size(size)}, and {self._folder.path} has {disk_size(free)} free"
            note(Phrase("warning: {}; make room, or lower {keep_checkpoints}", cause))


def wait_for_space(attempt: Callable[[], object], processes: Processes, stop: StopRequest) -> None:
    """Repeat `attempt`, which fails in all processes or in none, until it has room or the user gives up."""
    demands, pause, has_waited = stop.demands, _FIRST_PAUSE_SECONDS, False
    while True:
        try:
            attempt()
            break
        except DiskFullError as error:
            if processes.total(stop.demands > demands)[0]:
                raise
            if not has_waited:
                note(f"warning: {error.cause}. Waiting for room, with the weights in memory; Ctrl-C gives them up")
        deadline, has_waited = time.monotonic() + pause, True
        while time.monotonic() < deadline and stop.demands == demands:
            time.sleep(_NAP_SECONDS)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
    if has_waited:
        note("there is room again, and the run goes on")
