"""The model that a `--model` names, which may be a run's result."""

import functools
import json
import shlex
from contextlib import suppress
from pathlib import Path

from tinsmith.errors import UsageError
from tinsmith.integrations.messages import refuse_web_address
from tinsmith.training.notes import note
from tinsmith.training.storage.checkpoint import newest_first
from tinsmith.training.storage.folder import RunFolder

_MODEL_FILES = ("config.json", "adapter_config.json", "model_index.json")


def locate_model(name: str) -> str:
    """What to hand to transformers for a `--model`: a run's folder stands for its final model."""
    refuse_web_address(name, "the model")
    try:
        return _locate(name, Path(name).expanduser())
    except (OSError, RuntimeError) as error:  # RuntimeError: a ~name of no known user
        raise UsageError(f"cannot read {name} ({error}); check the path given to --model") from None


@functools.cache
def _note_once(text: str) -> None:
    note(text)


def _locate(name: str, path: Path) -> str:
    if any((path / file).is_file() for file in _MODEL_FILES):
        return str(path)
    run = RunFolder(path)
    saved = max((step for step, _ in newest_first(run.checkpoints)), default=0)
    ending = f"`tinsmith finetune --resume --out {shlex.quote(str(path))} --steps {saved}` ends it at its checkpoint"
    if run.final.is_dir():
        with suppress(OSError, ValueError, LookupError, TypeError):
            if (step := json.loads(run.summary.read_bytes())["steps"]) < saved:
                _note_once(f"warning: {run.final} is of step {step:,}, and the run has gone on since; {ending}")
        return str(run.final)
    if run.metrics.is_file():
        remedy = f"let it end; or if it has stopped, {ending}" if saved else "give --model a run that has ended"
        raise UsageError(f"the run in {name} has saved no final/ model; {remedy}")
    if path.exists():
        raise UsageError(f"{name} is not a folder with a config.json; give --model a model's or a run's folder")
    if name.startswith((".", "/", "~")) or name.count("/") > 1:  # no name on the Hub looks like this
        raise UsageError(f"the folder {name} does not exist; check the path given to --model")
    return name


def start_of_run(final: Path) -> str | None:
    """The model that a run began from, given its final/."""
    try:
        summary = json.loads(RunFolder(final.parent).summary.read_bytes())
        base = summary["base"] if "base" in summary else summary["settings"]["model"]  # as earlier runs have it
        return base if final.name == "final" and isinstance(base, str) else None
    except (OSError, ValueError, LookupError, TypeError):  # not a run's folder
        return None
