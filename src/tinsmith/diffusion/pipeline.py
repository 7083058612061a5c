"""Tells a pipeline from a language model, and opens it. Every command asks here first, so heavy imports wait."""

import os
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from tinsmith.errors import Phrase, UsageError, missing_extra
from tinsmith.models.files.folders import local_folder, read_json

if TYPE_CHECKING:
    from tinsmith.diffusion.families.base import Pipeline
    from tinsmith.models.adapters.folder import SavedAdapter

INDEX = "model_index.json"
LORA_FILE = "pytorch_lora_weights.safetensors"
LYCORIS_FILE = "lycoris.safetensors"


def is_pipeline(name: str) -> bool:
    """Whether a model's name is that of a diffusion pipeline, or of an adapter, a run or a checkpoint of one."""
    if (folder := local_folder(name)) is not None:
        with suppress(UsageError, LookupError, TypeError, RecursionError):
            if is_pipeline(read_json(folder / "checkpoint.json")["options"]["model"]):
                return True
        return any(os.path.isfile(folder / marker) for marker in (INDEX, LORA_FILE, LYCORIS_FILE))  # noqa: PTH113
    if not _could_be_on_the_hub(name):
        return False
    from tinsmith.diffusion.files import hub_has

    return hub_has(name, INDEX)


def why_no_pipeline(name: str) -> tuple[str, str | Phrase]:
    """The cause and the remedy, where the rest of a command calls for a pipeline and the model is none."""
    if os.path.isfile(name):  # noqa: PTH113
        return f"{name} is a single file", "make it a pipeline with diffusers' from_single_file and save_pretrained"
    if _could_be_on_the_hub(name):
        return f"the Hub shows no {INDEX} in {name}", "check the name and the network"
    return f"{name} is no diffusion pipeline", Phrase("give {model} a Hub name or a folder with a {}", INDEX)


def open_pipeline(name: str, base: str | None = None, revision: str | None = None) -> "Pipeline":
    """Read a pipeline's small files. An adapter stands for its base, or for `base`, with the adapter on it.

    `revision` is the commit that a run began from.
    """
    require_libraries()

    from tinsmith.diffusion.families import BY_CLASS
    from tinsmith.models.adapters.folder import find_adapter

    own, whole = local_folder(name), Phrase("give {model} a whole pipeline")
    adapter = None if own is None or (own / INDEX).is_file() else find_adapter(str(own), base)
    if adapter is not None:
        name, own = adapter.base, local_folder(adapter.base)
    elif own is not None and not (own / INDEX).is_file():
        raise UsageError(f"{name} has no {INDEX}, nor an adapter that names its base", whole)
    folder = own or _fetch_index(name, adapter, revision)
    index = read_json(folder / INDEX, whole)
    if (kind := str(index.get("_class_name"))) not in BY_CLASS:
        listed = ", ".join(f"{family.title} ({each})" for each, family in BY_CLASS.items())
        raise UsageError(f"{name} is a {kind}", Phrase("give {model} a text-to-image pipeline of {}", listed))
    pipeline = BY_CLASS[kind](str(own or name), folder, index)
    # It may have others, such as a safety checker, which are only ever copied.
    required = [*pipeline.models, *(each.tokenizer_name for each in pipeline.encoders.values()), "scheduler"]
    if missing := set(required) - set(pipeline.components):
        raise UsageError(f"{folder / INDEX} lists no {' and no '.join(sorted(missing))}", whole)
    if odd := [each for each in pipeline.components if not each.isidentifier()]:
        raise UsageError(f"{folder / INDEX} lists {odd[0]!r}, which is no component's name", "restore it from a copy")
    pipeline.fetch_small_files(required)
    if adapter is not None:
        found = {each: find_adapter(str(adapter.folder / each), base) for each in pipeline.encoders}
        pipeline.adapters.update({pipeline.denoiser: adapter} | {each: one for each, one in found.items() if one})
    return pipeline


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


def _could_be_on_the_hub(name: str) -> bool:
    return name.count("/") == 1 and not name.startswith((".", "/", "~")) and not os.path.lexists(name)
