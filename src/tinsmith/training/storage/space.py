"""Whether the disk will hold the run. Only the main process asks."""

from collections.abc import Collection

from torch import nn

from tinsmith.errors import Phrase, Setting
from tinsmith.messages import note
from tinsmith.runs.checkpoint import newest_first
from tinsmith.runs.optimizers import state_size
from tinsmith.runs.resume import Run
from tinsmith.sizes import disk_size


class Space:
    def __init__(self, run: Run, parameters: Collection[nn.Parameter], *, model_in_checkpoints: bool) -> None:
        self._settings, self._folder = run.settings, run.folder
        self._model = sum(parameter.nbytes for parameter in parameters)
        self._checkpoint = self._model * (1 + model_in_checkpoints) + state_size(parameters, run.settings)

    def check_run(self, steps: range, *, keeps_best: bool) -> None:
        """`steps` are those still to take. How many checkpoints the clock will ask for cannot be known."""
        settings, folder = self._settings, self._folder
        if not settings.keep_checkpoints or not steps:
            certain = self._model
            folder.require_space(certain, "the trained model", Phrase("or give {out} a folder on another disk"))
        else:
            certain = self._needed(1 + (len(steps[:-1]) // settings.save_every if settings.save_every else 0))
            folder.require_space(
                certain,
                f"the trained model and checkpoints of {disk_size(self._checkpoint)} each",
                Phrase("lower {keep_checkpoints} (0 writes none), or give {out} a folder on another disk"),
            )
            if settings.save_minutes:
                self._warn(
                    f"if the run outlasts {Setting('save_minutes')}", self._needed(settings.keep_checkpoints + 1)
                )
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
            note(
                f"warning: {case} it may need {disk_size(size)}, and {self._folder.path} has {disk_size(free)} free; "
                f"make room, or lower {Setting('keep_checkpoints')}"
            )
