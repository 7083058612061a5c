"""Tells a pipeline from a language model, and opens it. Every command asks here first, so heavy imports wait."""

import os
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tinsmith.errors import Phrase, UsageError, missing_extra
from tinsmith.messages import note
from tinsmith.models.files.folders import local_folder, read_json

if TYPE_CHECKING:
    from tinsmith.diffusion.families.base import Pipeline
    from tinsmith.diffusion.single_files import SingleFile
    from tinsmith.models.adapters.folder import SavedAdapter

INDEX = "model_index.json"
LORA_FILE = "pytorch_lora_weights.safetensors"
LYCORIS_FILE = "lycoris.safetensors"
SINGLE_FILE_SUFFIX = ".safetensors"
RECORD, RECORD_FORMAT = (
    "tinsmith_images.json",
    1,
)  # beside an adapter: its trigger word, and its target if that was given
_PREDICTIONS = {"noise": "epsilon", "v": "v_prediction"}
_WHOLE = Phrase("give {model} a whole pipeline")


def is_pipeline(name: str) -> bool:
    """Whether a model's name is that of a pipeline or a single file, or of an adapter, a run or a checkpoint of one."""
    if (folder := local_folder(name)) is not None:
        with suppress(UsageError, LookupError, TypeError, RecursionError):
            if is_pipeline(read_json(folder / "checkpoint.json")["options"]["model"]):
                return True
        return any(os.path.isfile(folder / marker) for marker in (INDEX, LORA_FILE, LYCORIS_FILE))  # noqa: PTH113
    if is_single_file(name) or _is_missing_file(name):
        return True
    if not _could_be_on_the_hub(name):
        return False
    from tinsmith.diffusion.files import hub_has

    return hub_has(name, INDEX)


def why_no_pipeline(name: str) -> tuple[str, str | Phrase]:
    """The cause and the remedy, where the rest of a command calls for a pipeline and the model is none."""
    if os.path.isfile(name):  # noqa: PTH113
        return (
            f"{name} is no {SINGLE_FILE_SUFFIX} checkpoint",
            "Tinsmith never loads pickles (.ckpt), so take that form of it",
        )
    if _could_be_on_the_hub(name):
        return f"the Hub shows no {INDEX} in {name}", "check the name and the network"
    return f"{name} is no diffusion pipeline", Phrase("give {model} a Hub name or a folder with a {}", INDEX)


def open_pipeline(
    name: str, base: str | None = None, revision: str | None = None, prediction: str | None = None
) -> "Pipeline":
    """Read a pipeline's small files. An adapter stands for its base, or for `base`, with the adapter on it.

    `revision` is the commit that a run began from. `prediction` overrules what the model says of its target.
    """
    require_libraries()

    from tinsmith.models.adapters.folder import find_adapter

    own = local_folder(name)
    adapter = None if own is None or (own / INDEX).is_file() else find_adapter(str(own), base)
    if adapter is not None:
        name, own = adapter.base, local_folder(adapter.base)
    elif own is not None and not (own / INDEX).is_file():
        raise UsageError(f"{name} has no {INDEX}, nor an adapter that names its base", _WHOLE)
    if _is_missing_file(name):
        raise UsageError(f"there is no file {name}", "correct the path, or put the checkpoint back there")
    if own is None and is_single_file(name):
        pipeline = _open_single_file(Path(name).expanduser().absolute())
    else:
        pipeline = _open_folder(str(own or name), own or _fetch_index(name, adapter, revision))
    if adapter is not None:
        found = {each: find_adapter(str(adapter.folder / each), base) for each in pipeline.encoders}
        pipeline.adapters.update({pipeline.denoiser: adapter} | {each: one for each, one in found.items() if one})
        record = _read_record(adapter.folder / RECORD)
        pipeline, prediction = replace(pipeline, trigger=record.get("trigger")), prediction or record.get("prediction")
    return pipeline if prediction is None else _predicting(pipeline, prediction)


def is_single_file(name: str) -> bool:
    """Not for the weights in the folder of a model of transformers, or of its adapter."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111
    if path.suffix.lower() != SINGLE_FILE_SUFFIX or not os.path.isfile(path):  # noqa: PTH113
        return False
    marks = {"model": "config.json", "adapter_model": "adapter_config.json"}
    return not any(path.name.startswith(stem) and path.with_name(mark).is_file() for stem, mark in marks.items())


def _open_folder(name: str, folder: Path, single_file: "SingleFile | None" = None) -> "Pipeline":
    from tinsmith.diffusion.families import BY_CLASS

    index = read_json(folder / INDEX, _WHOLE)
    if (kind := str(index.get("_class_name"))) not in BY_CLASS:
        listed = ", ".join(f"{family.title} ({each})" for each, family in BY_CLASS.items())
        raise UsageError(f"{name} is a {kind}", Phrase("give {model} a text-to-image pipeline of {}", listed))
    pipeline = BY_CLASS[kind](name, folder, index, single_file=single_file)
    # It may have others, such as a safety checker, which are only ever copied.
    if missing := set(pipeline.required) - set(pipeline.components):
        raise UsageError(f"{folder / INDEX} lists no {' and no '.join(sorted(missing))}", _WHOLE)
    if odd := [each for each in pipeline.components if not each.isidentifier()]:
        raise UsageError(f"{folder / INDEX} lists {odd[0]!r}, which is no component's name", "restore it from a copy")
    pipeline.fetch_small_files(pipeline.required)
    return pipeline


def _open_single_file(path: Path) -> "Pipeline":
    from tinsmith.diffusion.single_files import ORIGIN_SUFFIX, SingleFile

    file = SingleFile(path)
    try:
        folder = local_folder(file.origin) or _fetch_index(file.origin, None, None)
        pipeline = _open_folder(str(path), folder, file).without_extras()
    except UsageError as error:
        cause = Phrase("{} needs the configurations and tokenizers of {}: {}", path, file.origin, error.cause)
        offline = f"put that pipeline in {path.with_suffix(ORIGIN_SUFFIX)}"
        raise UsageError(cause, Phrase("{}; or {}", error.remedy, offline) if error.remedy else offline) from None
    file.find_components(pipeline)
    if pipeline.prediction() is not None:
        pipeline.scheduler_changes.update(file.scheduler_changes())
    if absent := [each for each in pipeline.models if each not in file.views]:
        note(f"{path.name} has no {' and no '.join(absent)}; taking what {file.origin} has")
    return pipeline


def _predicting(pipeline: "Pipeline", prediction: str) -> "Pipeline":
    if pipeline.prediction() is None:
        raise UsageError(
            Phrase("{prediction} has no meaning for {}, which matches flows", pipeline.title), "leave it out"
        )
    changes: dict[str, object] = {"prediction_type": _PREDICTIONS[prediction]}
    if prediction == "noise" and pipeline.prediction() != "epsilon":  # where no signal is left, the noise tells nothing
        changes["rescale_betas_zero_snr"] = False
    return replace(pipeline, scheduler_changes=pipeline.scheduler_changes | changes, asked_prediction=prediction)


def _read_record(path: Path) -> dict[str, Any]:
    record = read_json(path) if path.exists() else {"format": RECORD_FORMAT}
    is_sound = record.get("prediction") in (None, *_PREDICTIONS) and isinstance(record.get("trigger") or "", str)
    if record.get("format") != RECORD_FORMAT or not is_sound:
        raise UsageError(f"{path} is damaged, or of a later version", "restore it, or upgrade Tinsmith")
    return record


def require_libraries() -> None:
    """Raise UsageError unless the `diffusion` extra is installed."""
    for module, package in (("diffusers", "diffusers"), ("PIL", "pillow")):
        if find_spec(module) is None:
            raise missing_extra("a diffusion model", package, "diffusion")


def _fetch_index(name: str, adapter: "SavedAdapter | None", revision: str | None) -> Path:
    """At the revision that was trained on. All other files then come from the same commit."""
    from tinsmith.diffusion.files import fetch_snapshot

    if revision := adapter.revision if adapter else revision:
        try:
            return fetch_snapshot(name, [INDEX], revision)
        except UsageError:
            if adapter and not adapter.fingerprint:  # with one, the latest revision will do if it has the same weights
                raise
    return fetch_snapshot(name, [INDEX], None)


def _is_missing_file(name: str) -> bool:
    """A repository's name may end like a file's, so OWNER/NAME is a path only if there is a folder OWNER."""
    path = os.path.expanduser(name)  # noqa: PTH111
    if not name.lower().endswith(SINGLE_FILE_SUFFIX) or os.path.exists(path):  # noqa: PTH110
        return False
    return not _could_be_on_the_hub(name) or os.path.isdir(Path(path).parent)  # noqa: PTH112


def _could_be_on_the_hub(name: str) -> bool:
    return name.count("/") == 1 and not name.startswith((".", "/", "~")) and not os.path.lexists(name)
