"""The model that a `--model` names, which may be a run's result or one of its checkpoints."""

import functools
import json
import os
import shlex
import tempfile
from contextlib import suppress
from pathlib import Path

from tinsmith.errors import UsageError
from tinsmith.integrations.messages import refuse_web_address
from tinsmith.training.notes import note
from tinsmith.training.storage.checkpoint import (
    Checkpoint,
    DamagedCheckpointError,
    checksums_of,
    is_checkpoint,
    newest_first,
    whole_checkpoint,
)
from tinsmith.training.storage.folder import RunFolder

_MODEL_FILES = ("config.json", "adapter_config.json", "model_index.json")
_ORIGIN = "checkpoint.txt"
_rebuilt: dict[str, tempfile.TemporaryDirectory[str]] = {}  # by checksums; each is removed when the process ends


def locate_model(name: str) -> str:
    """What to hand to transformers for a `--model`: a run's folder stands for its final model."""
    refuse_web_address(name, "the model")
    try:
        return _locate(name, Path(name).expanduser())
    except (OSError, RuntimeError) as error:  # RuntimeError: a ~name of no known user
        raise UsageError(f"cannot read {name} ({error}); check the path given to --model") from None


def locate_pipeline(name: str) -> str:
    """What to hand to `open_pipeline`, which has its own words for whatever is no pipeline."""
    return locate_model(name) if _needs_rebuilding(_path_of(name)) else name


def lasting_start(name: str, folder: RunFolder, *, has_begun: bool) -> str:
    """The model for the run in `folder`. One that is rebuilt from a checkpoint must outlast that, and this process."""
    path, origin = _path_of(name), folder.start / _ORIGIN
    address = os.fsencode(os.path.realpath(path))
    if origin.is_file() and origin.read_bytes() == address:
        return str(folder.start)
    if not _needs_rebuilding(path):
        return name
    if has_begun:
        raise UsageError(f"cannot resume {folder.path}: --model {name} is not what the run began with; leave it out")
    checkpoint = _whole(path)

    def write(partial: Path) -> None:
        _rebuild(checkpoint, partial)
        (partial / _ORIGIN).write_bytes(address)

    folder.write_folder(folder.start, write, "make room there, or change --out")
    return str(folder.start)


def start_of_run(model: Path) -> str | None:
    """The model that a run began from, given its final/ or its best/."""
    run = RunFolder(model.parent)
    try:
        summary = json.loads(run.summary.read_bytes())
        base = summary["base"] if "base" in summary else summary["settings"]["model"]  # as earlier runs have it
        return base if model in (run.final, run.best) and isinstance(base, str) else None
    except (OSError, ValueError, LookupError, TypeError):  # not a run's folder
        return None


def _locate(name: str, path: Path) -> str:
    if _is_model(path):
        return str(path)
    if is_checkpoint(path):
        return str(_rebuilt_for_now(path))
    run = RunFolder(path)
    if _is_model(run.final):
        _tell_of_others(run)
        return str(run.final)
    if run.holds_a_run():
        remedy = f"give --model {models}" if (models := _models_of(run)) else "give --model a run that has ended"
        raise UsageError(f"the run in {name} has saved no final/ model; {remedy}")
    for around in map(RunFolder, path.parents[:2]):
        if (path == around.best or path.is_relative_to(around.checkpoints)) and (models := _models_of(around)):
            raise UsageError(f"the run in {around.path} has no model in {name}; give --model {models}")
    if path.exists():
        raise UsageError(f"{name} is not a folder with a config.json; give --model a model's or a run's folder")
    if name.startswith((".", "/", "~")) or name.count("/") > 1:  # no name on the Hub looks like this
        raise UsageError(f"the folder {name} does not exist; check the path given to --model")
    return name


def _path_of(name: str) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib's raises on a ~name of no known user)


def _is_model(path: Path) -> bool:
    return any((path / file).is_file() for file in _MODEL_FILES)


def _needs_rebuilding(path: Path) -> bool:
    return is_checkpoint(path) and not _is_model(path)


def _models_of(run: RunFolder) -> str:
    newest = [path for _, path in newest_first(run.checkpoints)[:1]]
    return " or ".join(shlex.quote(str(path)) for path in (*newest, *filter(_is_model, (run.final, run.best))))


def _tell_of_others(run: RunFolder) -> None:
    with suppress(OSError, ValueError, LookupError, TypeError):
        summary = json.loads(run.summary.read_bytes())
        for saved, path in newest_first(run.checkpoints)[:1]:
            if (step := summary["steps"]) < saved:
                _note_once(f"warning: {run.final} is of step {step:,}, and the run has gone on since, to {path}")
        if summary["best"] and _is_model(run.best):
            _note_once(f"taking {run.final}; {run.best} has a lower held-out loss")


@functools.cache
def _note_once(text: str) -> None:
    note(text)


def _rebuilt_for_now(path: Path) -> Path:
    """As the final/ of a run in a temporary folder, so that looking at a run changes nothing in it."""
    key = ""
    with suppress(OSError, ValueError):  # then it is damaged, as `_whole` will say
        key = json.dumps(checksums_of(path))
    if key not in _rebuilt:
        checkpoint = _whole(path)
        run = RunFolder(Path((scratch := tempfile.TemporaryDirectory(prefix="tinsmith-")).name))
        options = checkpoint.manifest.options
        with run.writing("make room there, or set TMPDIR to a folder on another disk"):
            run.final.mkdir()
            _rebuild(checkpoint, run.final)
            run.summary.write_text(json.dumps({"base": None if options["from_scratch"] else options["model"]}))
        _rebuilt[key] = scratch
    return RunFolder(Path(_rebuilt[key].name)).final


def _whole(path: Path) -> Checkpoint:
    try:
        return whole_checkpoint(path)
    except DamagedCheckpointError as error:
        raise UsageError(f"{path} is damaged ({error}); give --model another checkpoint") from None


def _rebuild(checkpoint: Checkpoint, folder: Path) -> None:
    from tinsmith.training.storage.rebuilding import rebuild  # which imports torch

    note(f"making a model of {checkpoint.path}")
    rebuild(checkpoint, folder)
