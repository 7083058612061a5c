"""Finding out before the first step whether the disk will hold the run."""

from collections.abc import Collection

from torch import nn

from tinsmith.sizes import disk_size
from tinsmith.training.notes import note
from tinsmith.training.optimizers import state_size
from tinsmith.training.storage.checkpoint import newest_first
from tinsmith.training.storage.resume import Run


def check_space_for_model(run: Run, parameters: Collection[nn.Parameter], remedy: str) -> None:
    run.folder.require_space(sum(parameter.nbytes for parameter in parameters), "the trained model", remedy)


def check_space(run: Run, parameters: Collection[nn.Parameter], steps: range) -> None:
    """`steps` are those still to take. How many checkpoints the clock will ask for cannot be known."""
    settings, folder = run.settings, run.folder
    if not settings.keep_checkpoints or not steps:
        check_space_for_model(run, parameters, "or give --out a folder on another disk")
        return
    model = sum(parameter.nbytes for parameter in parameters)
    size = model + state_size(parameters, settings)
    held = sum(file.stat().st_size for file in folder.checkpoints.glob("*/*"))

    def needed(saves: int) -> int:
        # The oldest goes only once the newest is whole.
        count, kept = len(newest_first(folder.checkpoints)) + saves, settings.keep_checkpoints
        return max(size, min(count, kept + 1) * size - held, min(count, kept) * size - held + model)

    certain = 1 + (len(steps[:-1]) // settings.save_every if settings.save_every else 0)
    folder.require_space(
        needed(certain),
        f"the trained model and checkpoints of {disk_size(size)} each",
        "lower --keep-checkpoints (0 writes none), or give --out a folder on another disk",
    )
    if (most := needed(settings.keep_checkpoints + 1)) > folder.free_space() and settings.save_minutes:
        note(
            f"warning: if the run outlasts --save-minutes it may need {disk_size(most)}, and {folder.path} has "
            f"{disk_size(folder.free_space())} free; make room, or lower --keep-checkpoints"
        )
