"""A checkpoint in place of a model. One that holds only tensors is first made into a model's folder.

This module is light, since every command asks it first.
"""

import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from tinsmith.errors import Phrase, UsageError
from tinsmith.messages import note
from tinsmith.runs.checkpoint import Checkpoint, DamagedCheckpointError, checksums_of, is_checkpoint, whole_checkpoint
from tinsmith.runs.config import as_path, to_toml
from tinsmith.runs.folder import RunFolder
from tinsmith.runs.locating import is_model

_ORIGIN = "checkpoint.txt"
_rebuilt: dict[str, tempfile.TemporaryDirectory[str]] = {}  # by checksums; each is removed when the process ends


def as_model(name: str) -> str:
    """`name`, or for a bare checkpoint the final/ of a temporary run, so that looking at a run changes nothing."""
    if not _is_bare_checkpoint(path := as_path(name)):
        return name
    key = ""
    with suppress(OSError, ValueError):  # then it is damaged, as `_whole` will say
        key = json.dumps(checksums_of(path))
    if key not in _rebuilt:
        checkpoint = _whole(path)
        run = RunFolder(Path((scratch := tempfile.TemporaryDirectory(prefix="tinsmith-")).name))
        with run.writing("make room there, or set TMPDIR to a folder on another disk"):
            run.final.mkdir()
            _rebuild(checkpoint, run.final)
            _describe(checkpoint, run)
        _rebuilt[key] = scratch
    return str(RunFolder(Path(_rebuilt[key].name)).final)


def start_model(name: str, folder: RunFolder, has_begun: bool) -> str:
    """The model for the run in `folder`. One made from a checkpoint goes into start/, to outlast that checkpoint."""
    path, origin = as_path(name), folder.start / _ORIGIN
    address = os.fsencode(os.path.realpath(path))
    if origin.is_file() and origin.read_bytes() == address:
        return str(folder.start)
    if not _is_bare_checkpoint(path):
        return name
    if has_begun:
        cause = Phrase("cannot resume {}: {model} {} is not what the run began with", folder.path, name)
        raise UsageError(cause, "leave it out")
    checkpoint = _whole(path)

    def write(partial: Path) -> None:
        _rebuild(checkpoint, partial)
        (partial / _ORIGIN).write_bytes(address)

    folder.write_folder(folder.start, write, Phrase("make room there, or change {out}"))
    return str(folder.start)


def _describe(checkpoint: Checkpoint, run: RunFolder) -> None:
    """Writes what runs/locating.py reads of a run."""
    from tinsmith.training.storage.saving import prompting_of

    options = checkpoint.manifest.options
    base = None if options["from_scratch"] else options["model"]
    run.summary.write_text(json.dumps({"base": base, "saw_pictures": "processor" in prompting_of(checkpoint)}))
    if resolution := options.get("resolution"):
        run.settings.write_text(to_toml({"resolution": resolution}))


def _is_bare_checkpoint(path: Path) -> bool:
    return is_checkpoint(path) and not is_model(path)


def _whole(path: Path) -> Checkpoint:
    try:
        return whole_checkpoint(path)
    except DamagedCheckpointError as error:
        raise UsageError(f"{path} is damaged ({error})", Phrase("give {model} another checkpoint")) from None


def _rebuild(checkpoint: Checkpoint, folder: Path) -> None:
    from tinsmith.checkpoint_models.rebuild import rebuild  # which imports torch

    note(f"making a model of {checkpoint.path}")
    rebuild(checkpoint, folder)
