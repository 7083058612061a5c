"""`tinsmith finetune`."""

import argparse
import contextlib
import importlib.util
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from tinsmith import objectives
from tinsmith.allocators import configure_allocators, granting
from tinsmith.checkpoint_models import start_model
from tinsmith.cli import images, options
from tinsmith.cli.options import FALLBACK_MODEL, SAMPLE, source_of, with_defaults
from tinsmith.cli.parsing import require_utf8
from tinsmith.data.sources import Source
from tinsmith.diffusion.pipeline import is_pipeline
from tinsmith.errors import Phrase, Setting, UsageError, missing_extra
from tinsmith.messages import note
from tinsmith.processes import join_processes
from tinsmith.runs.config import Options, options_of, settings_of, typed_options
from tinsmith.runs.locating import locate_model
from tinsmith.runs.resume import Run, open_run, save_settings
from tinsmith.runs.settings import DEFAULT_MODEL, IMAGE_OPTIONS, Settings
from tinsmith.training.signals import stay_awake

if TYPE_CHECKING:
    from tinsmith.training.task import Task

Loaded = TypeVar("Loaded")
add_arguments = options.add_run_options


def run(arguments: argparse.Namespace) -> int:
    given = options.given_options(arguments)
    with join_processes() as processes, open_run(given, with_defaults, start_model, processes) as opened, stay_awake():
        if opened.settings.tensorboard and importlib.util.find_spec("tensorboard") is None:
            raise missing_extra(Setting("tensorboard"), "tensorboard", "tensorboard")
        configure_allocators(opened.settings.memory_bytes())
        opened, load = _loader(opened, given)
        if "data" not in given and opened.settings.data == SAMPLE:
            note("no --data was given, so the run takes the demo's sample")

        from tinsmith import devices
        from tinsmith.planning.plan import explain_out_of_memory
        from tinsmith.training.run import run_training

        if opened.settings.resume and "device" not in given:
            try:
                devices.device(began_on := opened.settings.device)
            except UsageError:
                note(f"the run began on {began_on}, which this machine lacks; it goes on on {devices.device()}")
                opened = replace(opened, settings=replace(opened.settings, device=None))
        with granting(opened.settings.memory_bytes()), explain_out_of_memory():
            is_new = not (opened.checkpoint or opened.is_reopened)
            if "model" not in given and opened.settings.model == DEFAULT_MODEL and is_new:
                note(f"no --model was given, so the run takes {DEFAULT_MODEL}")
                opened, task = load_or_fall_back(opened, FALLBACK_MODEL, load)
            else:
                task = load(_for_this_process(opened))
            outcome = run_training(task, opened)
    if processes.is_main:
        print(outcome)
    return outcome.exit_status


def _loader(opened: Run, given: Options) -> tuple[Run, Callable[[Settings], "Task"]]:
    """Checks what can be checked without torch. Returns the run as its data settles it, and what loads the rest."""
    settings, resumed = opened.settings, opened.checkpoint.manifest if opened.checkpoint else None
    if is_pipeline(settings.model):
        for_text = filter(settings.is_given, ["eval_data", "held_out", "objective", "beta"])
        images.refuse_text_options(settings, [*for_text])
        require_utf8("a caption or a prompt", *settings.sample_prompt or ())
        examples, notes = images.examples_in(settings.data, settings, settings.data_options)
        images.silence_logging()

        from tinsmith.diffusion.task import load_diffusion_task

        revision = resumed.revision if resumed else None
        return opened, lambda chosen: load_diffusion_task(chosen, examples, notes, revision)
    images.refuse_for_language(settings)
    if not settings.from_scratch:
        locate_model(settings.model)
    # A run that began on preference data has its objective in its settings.
    source = source_of(replace(settings, objective=objectives.resolve(settings.objective)) if resumed else settings)
    images.refuse_image_options(settings, IMAGE_OPTIONS, Settings, has_pictures=bool(source.pictures))
    if settings.objective == "auto":
        opened = replace(opened, settings=_with_objective_of(source, settings, has_rate="lr" in given))
        if source.stats.judged:  # now, since the reference may take long to score
            opened.processes.on_main(lambda: save_settings(opened.folder, opened.settings))

    from tinsmith.language.task import load_language_task
    from tinsmith.models.opening import silence_logging

    silence_logging()
    return opened, lambda chosen: load_language_task(chosen, source, resumed=resumed)


def _with_objective_of(source: Source, settings: Settings, *, has_rate: bool) -> Settings:
    """With that objective's default rate, unless the user has chosen one, now or when the folder was made."""
    chosen, stats = replace(settings, objective=source.objective), source.stats
    if not stats.judged:
        return settings
    if not (stats.pairs or (stats.good and stats.poor)):
        cause = f"{source.path}: this is preference data, but every answer is marked {'good' if stats.good else 'bad'}"
        imitate = ", or remove the labels to have the answers imitated" * bool(stats.good)
        raise UsageError(cause, Phrase("add the other kind{}; to train on it as it is, give {objective:kto}", imitate))
    without_rate = typed_options(options_of(settings), "the run")
    del without_rate["lr"]
    if has_rate or (settings.resume and settings_of(without_rate).lr != settings.lr):
        return chosen
    return settings_of(without_rate | {"objective": source.objective})


def load_or_fall_back(opened: Run, fallback: str, load: Callable[[Settings], Loaded]) -> tuple[Run, Loaded]:
    """For a model that the user did not choose."""
    from tinsmith.models.opening import ModelUnavailableError

    try:
        return opened, load(_for_this_process(opened))
    except ModelUnavailableError:
        note(f"{opened.settings.model} is not available; trying {fallback}")
        opened = replace(opened, settings=replace(opened.settings, model=fallback))
        with contextlib.suppress(ModelUnavailableError):
            return opened, load(_for_this_process(opened))
        raise


def _for_this_process(opened: Run) -> Settings:
    from tinsmith.training.parallel import take_device

    settings, processes = opened.settings, opened.processes
    return replace(settings, device=str(take_device(settings, processes))) if processes.joined else settings
