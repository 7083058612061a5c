"""`tinsmith finetune`."""

import argparse
import contextlib
import importlib.util
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from tinsmith.allocators import configure_allocators, granting
from tinsmith.checkpoint_models import start_model
from tinsmith.cli import images, options
from tinsmith.cli.options import FALLBACK_MODEL, SAMPLE, source_of, with_defaults
from tinsmith.cli.parsing import require_utf8
from tinsmith.diffusion.pipeline import is_pipeline
from tinsmith.errors import Setting, UsageError, missing_extra
from tinsmith.messages import note
from tinsmith.processes import join_processes
from tinsmith.runs.locating import locate_model
from tinsmith.runs.resume import Run, open_run
from tinsmith.runs.settings import DEFAULT_MODEL, Settings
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
        load = _loader(opened)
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
            if "model" not in given and opened.settings.model == DEFAULT_MODEL and not opened.checkpoint:
                note(f"no --model was given, so the run takes {DEFAULT_MODEL}")
                opened, task = load_or_fall_back(opened, FALLBACK_MODEL, load)
            else:
                task = load(_for_this_process(opened))
            outcome = run_training(task, opened)
    if processes.is_main:
        print(outcome)
    return outcome.exit_status


def _loader(opened: Run) -> Callable[[Settings], "Task"]:
    """Checks what can be checked without torch, and returns what loads the rest."""
    settings, resumed = opened.settings, opened.checkpoint.manifest if opened.checkpoint else None
    if is_pipeline(settings.model):
        images.refuse_text_options(settings, ["eval_data", "held_out", *filter(settings.is_given, ["objective"])])
        require_utf8("a caption or a prompt", settings.sample_prompt)
        examples, notes = images.examples_in(settings.data, settings.caption, settings.data_options)
        images.silence_logging()

        from tinsmith.diffusion.task import load_diffusion_task

        return lambda chosen: load_diffusion_task(chosen, examples, notes, resumed.revision if resumed else None)
    images.refuse_for_language(settings)
    if not settings.from_scratch:
        locate_model(settings.model)
    source = source_of(settings)

    from tinsmith.language.task import load_language_task
    from tinsmith.models.opening import silence_logging

    silence_logging()
    return lambda chosen: load_language_task(chosen, source, resumed=resumed)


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
