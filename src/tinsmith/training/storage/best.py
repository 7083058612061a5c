"""The lowest held-out loss so far, and best/, which holds the weights that had it."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tinsmith import durable
from tinsmith.errors import UsageError
from tinsmith.messages import note
from tinsmith.runs.folder import RunFolder
from tinsmith.runs.resume import Run
from tinsmith.runs.written import tell_of
from tinsmith.training.storage.space import Space
from tinsmith.training.task import Task

_SCORE = "held_out.json"


class Score(NamedTuple):
    """The lower is the better, and of two equal losses the earlier."""

    held_out_loss: float
    step: int


def score_of_best(folder: RunFolder, rows: str | None = None) -> Score | None:
    """`rows` is a task's fingerprint: a loss on other rows cannot be compared."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        values = json.loads((folder.best / _SCORE).read_bytes())
        if rows in (None, values["data"]):
            return Score(float(values["held_out_loss"]), int(values["step"]))
    return None


class Best:
    """All processes hold the same, and call each method together."""

    def __init__(self, run: Run, task: Task, space: Space, losses: Mapping[int, float | None]) -> None:
        """`losses` are those that the main process knows of, by step."""
        self._run, self._task, self._space = run, task, space
        self._found_best = run.folder.best.exists()  # the user has been told of it

        def known() -> tuple[Score | None, Score | None]:
            saved = score_of_best(run.folder, task.fingerprint)
            scores = [Score(loss, step) for step, loss in losses.items() if loss is not None]
            return saved, min([*scores, saved] if saved else scores, default=None)

        self.saved, self.lowest = (each and Score(*each) for each in run.processes.on_main(known))

    def add(self, step: int, loss: float | None) -> None:
        if loss is not None and (self.lowest is None or loss < self.lowest.held_out_loss):
            self.lowest = Score(loss, step)

    def evaluations_since(self, step: int, interval: int) -> int:
        return 0 if self.lowest is None else step // interval - self.lowest.step // interval

    def save_if_best(self, step: int) -> None:
        """The run goes on whether or not the disk takes the weights. Those of step 0 are the user's already."""
        folder, task, score = self._run.folder, self._task, self.lowest
        if score is None or not score.step == step > 0 or score == self.saved:
            return

        def write(partial: Path) -> None:
            task.save(partial)
            (partial / _SCORE).write_text(json.dumps({**score._asdict(), "data": task.fingerprint}, indent=2) + "\n")
            if any(folder.best.glob("*.safetensors")) and score_of_best(folder) is None:  # the user's own choice
                tell_of([durable.keep(folder.best)])

        try:
            self._run.processes.on_main(self._space.check_best)
            with task.gathered():
                self._run.processes.on_main(lambda: folder.write_folder(folder.best, write, "make room"))
        except UsageError as error:
            note(f"warning: step {score.step:,} is the best so far, but is not saved: {error}")
        else:
            self.saved = score

    def compare_with_final(self, step: int, loss: float | None) -> None:
        """best/ stays only if it is the better."""
        self.add(step, loss)
        if loss is not None and (self.saved is None or loss <= self.saved.held_out_loss):
            self.saved = None
            self._run.processes.on_main(self._remove)

    def _remove(self) -> None:
        if score_of_best(folder := self._run.folder) is not None:
            if self._found_best:
                note(f"{folder.best} is removed, since {folder.final} now has the lower held-out loss")
            with folder.writing():
                folder.written.remove_folder(folder.best)
