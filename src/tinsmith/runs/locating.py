"""The model that the user names, which may be a run's folder."""

import functools
import json
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

from tinsmith.errors import Phrase, UsageError
from tinsmith.messages import note, refuse_web_address
from tinsmith.runs.checkpoint import newest_first
from tinsmith.runs.config import read_config
from tinsmith.runs.folder import RunFolder

_MODEL_FILES = ("config.json", "adapter_config.json", "model_index.json")
_note_once = functools.cache(note)


def locate_model(name: str) -> str:
    """What to hand to transformers for a model's name: a run's folder stands for its final model."""
    refuse_web_address(name, "the model")
    try:
        return _locate(name, Path(name).expanduser())
    except (OSError, RuntimeError) as error:  # RuntimeError: a ~name of no known user
        raise UsageError(f"cannot read {name} ({error})", Phrase("check the path given to {model}")) from None


def start_of_run(model: Path) -> str | None:
    """The model that a run began from, given its final/ or its best/."""
    summary = _summary_of_run(model)
    try:
        base = summary["base"] if "base" in summary else summary["settings"]["model"]  # as earlier runs have it
    except (LookupError, TypeError):
        return None
    return base if isinstance(base, str) else None


def run_saw_pictures(model: Path) -> bool:
    """Whether a language model learned from any, given its run's final/ or best/."""
    return bool(_summary_of_run(model).get("saw_pictures"))


def _summary_of_run(model: Path) -> dict[str, Any]:
    run = RunFolder(model.parent)
    try:
        return dict(json.loads(run.summary.read_bytes())) if model in (run.final, run.best) else {}
    except (OSError, ValueError, TypeError):  # not a run's folder
        return {}


def resolution_of_run(model: Path) -> int | None:
    """The one that a run was given, from its final/ or its best/."""
    run = RunFolder(model.parent)
    is_its_own = model in (run.final, run.best) and run.settings.is_file()
    return read_config(run.settings).get("resolution") if is_its_own else None


def _locate(name: str, path: Path) -> str:
    if is_model(path):
        return str(path)
    run = RunFolder(path)
    if is_model(run.final):
        _tell_of_others(run)
        return str(run.final)
    if run.holds_a_run():
        remedy = Phrase("give {model} {}", _models_of(run) or "a run that has ended")
        raise UsageError(f"the run in {name} has saved no final/ model", remedy)
    for around in map(RunFolder, path.parents[:2]):
        if (path == around.best or path.is_relative_to(around.checkpoints)) and (models := _models_of(around)):
            raise UsageError(f"the run in {around.path} has no model in {name}", Phrase("give {model} {}", models))
    if path.exists():
        raise UsageError(f"{name} is not a folder with a config.json", Phrase("give {model} a model's or run's folder"))
    if name.startswith((".", "/", "~")) or name.count("/") > 1:  # no name on the Hub looks like this
        raise UsageError(f"the folder {name} does not exist", Phrase("check the path given to {model}"))
    return name


def is_model(path: Path) -> bool:
    return any((path / file).is_file() for file in _MODEL_FILES)


def _models_of(run: RunFolder) -> str:
    newest = [path for _, path in newest_first(run.checkpoints)[:1]]
    return " or ".join(shlex.quote(str(path)) for path in (*newest, *filter(is_model, (run.final, run.best))))


def _tell_of_others(run: RunFolder) -> None:
    with suppress(OSError, ValueError, LookupError, TypeError):
        summary = json.loads(run.summary.read_bytes())
        for saved, path in newest_first(run.checkpoints)[:1]:
            if (step := summary["steps"]) < saved:
                _note_once(f"warning: {run.final} is of step {step:,}, and the run has gone on since, to {path}")
        if summary["best"] and is_model(run.best):
            _note_once(f"taking {run.final}; {run.best} has a lower held-out loss")
