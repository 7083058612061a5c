"""What `finetune`, `plan`, `data` and `export` do with a folder of images or a diffusion pipeline."""

import argparse
import json
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from tinsmith.checkpoint_models import as_model
from tinsmith.data.options import DataOptions, flag
from tinsmith.diffusion.data.folder import Example, is_image_folder, read_examples
from tinsmith.diffusion.pipeline import (
    Pipeline,
    is_pipeline,
    open_pipeline,
    require_libraries,
    why_no_pipeline,
)
from tinsmith.errors import UsageError
from tinsmith.runs.settings import IMAGE_OPTIONS, Settings

if TYPE_CHECKING:
    from tinsmith.planning.planner import Workload
    from tinsmith.training.task import Task

# Without a model to say otherwise, `data` shows the buckets of SDXL and Flux.
_USUAL_RESOLUTION = 1024
_USUAL_MULTIPLE = 16


def refuse_images(model: str, data: Path, options: DataOptions) -> None:
    """For a model that is no pipeline."""
    if is_image_folder(data) and not options.data_format:
        cause, remedy = why_no_pipeline(model)
        raise UsageError(f"{data} is a folder of images, but {cause}; {remedy}")


def refuse_for_language(settings: Settings) -> None:
    refuse_images(settings.model, settings.data, settings.data_options)
    _refuse_options(
        settings.model, (name for name in IMAGE_OPTIONS if getattr(settings, name) != getattr(Settings, name))
    )


def refuse_image_options(arguments: argparse.Namespace, names: Iterable[str]) -> None:
    _refuse_options(arguments.model, (name for name in names if getattr(arguments, name) is not None))


def _refuse_options(model: str, given: Iterator[str]) -> None:
    if (name := next(given, None)) is not None:
        cause, remedy = why_no_pipeline(model)
        raise UsageError(f"{flag(name)} is only for diffusion models, and {cause}; leave it out, or {remedy}")


def examples_in(folder: Path, caption: str | None, options: DataOptions) -> tuple[list[Example], list[str]]:
    for name, value in vars(options).items():
        if name != "text_field" and value != getattr(DataOptions, name):
            raise UsageError(f"{flag(name)} has no meaning for a folder of images; leave it out")
    require_text(caption)
    return read_examples(folder, caption, options.text_field)


def refuse_text_options(arguments: argparse.Namespace | Settings, names: Iterable[str]) -> None:
    for name in names:
        if (value := getattr(arguments, name)) is not None and value is not False and value != []:
            raise UsageError(f"{flag(name)} is only for language models; leave it out")


def require_text(*texts: str | None) -> None:
    try:
        "".join(filter(None, texts)).encode()
    except UnicodeEncodeError:
        raise UsageError("a caption or a prompt holds bytes that are not UTF-8; convert the text") from None


def silence_logging() -> None:
    require_libraries()

    from tinsmith.diffusion import components

    components.silence_logging()


def open_quietly(name: str) -> Pipeline:
    silence_logging()
    return open_pipeline(as_model(name))


def task_loader(settings: Settings) -> Callable[[Settings], "Task"]:
    refuse_text_options(settings, ("eval_data", "held_out"))
    require_text(settings.sample_prompt)
    examples, notes = examples_in(settings.data, settings.caption, settings.data_options)
    silence_logging()

    from tinsmith.diffusion.task import load_diffusion_task

    return lambda chosen: load_diffusion_task(chosen, examples, notes)


def workload_of(settings: Settings, has_data: bool) -> "Workload":
    examples = examples_in(settings.data, settings.caption or "", settings.data_options)[0] if has_data else []
    silence_logging()

    from tinsmith.diffusion.task import diffusion_workload

    return diffusion_workload(settings, examples)[0]


def are_meant(path: Path, options: DataOptions, arguments: argparse.Namespace) -> bool:
    """By `tinsmith data`."""
    if arguments.model:
        return is_pipeline(arguments.model)
    asked = arguments.caption is not None or arguments.resolution is not None
    return asked or (not options.data_format and is_image_folder(path))


def describe(folder: Path, options: DataOptions, arguments: argparse.Namespace) -> tuple[list[str], Iterator[str]]:
    """Notes on what would be trained on, and a line of JSON for each image."""
    refuse_text_options(arguments, ("seq_len", "show", "eval_data", "held_out"))
    model, resolution = arguments.model, arguments.resolution
    if resolution is not None and resolution < 1:
        raise UsageError(f"--resolution must be at least 1, not {resolution}")
    examples, notes = examples_in(folder, arguments.caption, options)

    from tinsmith.diffusion.data.dataset import frame_examples, split

    multiple = _USUAL_MULTIPLE
    if model is not None:
        pipeline = open_quietly(model)

        from tinsmith.diffusion import latents, text

        geometry = latents.geometry_of(pipeline)
        resolution, multiple = resolution or geometry.resolution, geometry.multiple
        geometry.check((resolution, resolution))
        notes += text.describe_cuts(text.open_tokenizers(pipeline), (each.caption for each in examples), "captions")
    resolution = resolution or _USUAL_RESOLUTION
    rows = frame_examples(examples, resolution, multiple)
    records = (
        {
            "file_name": Path(os.path.relpath(row.example.path, folder)).as_posix(),
            "text": row.example.caption,
            "size": row.example.size,
            "bucket": row.framing.bucket,
        }
        for row in rows
    )
    return [*split(rows, resolution, None).notes, *notes], (json.dumps(record) + "\n" for record in records)
