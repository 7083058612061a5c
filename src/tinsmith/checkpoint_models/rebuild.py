"""The model in a checkpoint, written as its run would have written final/ at that step. It takes no data."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

from tinsmith import devices
from tinsmith.data.chat.encoder import ChatEncoder
from tinsmith.data.tokens.encoder import Encoder
from tinsmith.diffusion.pipeline import is_pipeline, open_pipeline
from tinsmith.errors import UsageError
from tinsmith.models import causal_lm
from tinsmith.models.adapters.token_rows import train_rows
from tinsmith.precision import Precision, choose_precision
from tinsmith.runs.checkpoint import Checkpoint
from tinsmith.runs.config import settings_of, typed_options
from tinsmith.runs.settings import Settings
from tinsmith.training.storage.identity import fingerprints_of_model
from tinsmith.training.storage.saving import prompting_of, restore_weights

Built = tuple[nn.Module, Callable[[Path], None]]  # the model as it was before the first step, and how to save it


def rebuild(checkpoint: Checkpoint, folder: Path) -> None:
    """Meanwhile the model is in the host's memory, since its run may still be using the GPU."""
    settings = settings_of(typed_options(checkpoint.manifest.options, checkpoint.path))
    # An adapter's random base can be drawn again only by the kind of device that drew it.
    device = devices.device(settings.device if settings.from_scratch and settings.method != "full" else "cpu")
    build = _pipeline if is_pipeline(settings.model) else _language_model
    needs = f"{checkpoint.path} needs the model that its run began with, {settings.model}"
    try:
        with torch.random.fork_rng(devices=[]):
            model, save = build(checkpoint, settings, choose_precision(device, settings.dtype))
    except UsageError as error:
        raise UsageError(f"{needs}; restore that. {error}") from None
    began, found = checkpoint.manifest.fingerprints, fingerprints_of_model(model, settings)
    if any(began[name] != found[name] for name in began.keys() & found.keys() - {"start"}):
        raise UsageError(f"{needs}, which has changed since; restore it")
    restore_weights(checkpoint, {name: each for name, each in model.named_parameters() if each.requires_grad})
    save(folder)


def _language_model(checkpoint: Checkpoint, settings: Settings, precision: Precision) -> Built:
    from tinsmith.language.model import build_model, open_files, save_trained

    causal_lm.silence_logging()
    files = open_files(settings)
    if prompting := prompting_of(checkpoint):
        files.tokenizer.chat_template, stop_ids = prompting["chat_template"], prompting["stop_ids"]
    else:
        encoder = ChatEncoder if files.tokenizer.chat_template else Encoder
        stop_ids = encoder(files.tokenizer, files.stop_ids).stop_ids
    model = build_model(settings, files, precision.dtype, precision.device)
    if tokens := prompting.get("trained_tokens"):
        train_rows(model, tokens)
    base = None if settings.from_scratch else files.base or files.location
    return model, lambda folder: save_trained(model, base, files.tokenizer, stop_ids, folder)


def _pipeline(checkpoint: Checkpoint, settings: Settings, precision: Precision) -> Built:
    pipeline = open_pipeline(settings.model)  # which says so if diffusers is missing

    from tinsmith.diffusion.components import silence_logging
    from tinsmith.diffusion.model import hold_for_training, loader_for

    silence_logging()
    held = hold_for_training(settings, loader_for(settings, pipeline, precision.device, precision.dtype))
    return held.models, held.save
