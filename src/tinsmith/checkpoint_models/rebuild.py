"""The model in a checkpoint, written as its run would have written final/ at that step. It takes no data."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

from tinsmith import devices
from tinsmith.checkpoint_models.streaming import tensor_reader
from tinsmith.data.chat.encoder import ChatEncoder
from tinsmith.data.tokens.encoder import Encoder
from tinsmith.diffusion.pipeline import is_pipeline, open_pipeline
from tinsmith.errors import Phrase, UsageError
from tinsmith.language.model import build_model, open_files, save_trained
from tinsmith.models import opening
from tinsmith.models.adapters.token_rows import train_rows
from tinsmith.models.loading import open_checked_weights
from tinsmith.models.saving import BaseFiles, save_model
from tinsmith.models.streaming import empty_model
from tinsmith.precision import Precision, choose_precision
from tinsmith.runs.checkpoint import Checkpoint
from tinsmith.runs.config import settings_of, typed_options
from tinsmith.runs.settings import Settings
from tinsmith.training.storage.identity import fingerprints_of_model
from tinsmith.training.storage.saving import prompting_of, restore_weights

# The model as it was before the first step, or None if saving reads the checkpoint itself; and how to save it.
Built = tuple[nn.Module | None, Callable[[Path], None]]


def rebuild(checkpoint: Checkpoint, folder: Path) -> None:
    """A full run of a language model is streamed. Others are built on the host, as the run may still use the GPU."""
    settings = settings_of(typed_options(checkpoint.manifest.options, checkpoint.path))
    # An adapter's random base can be sampled again only by the kind of device that sampled it.
    device = devices.device(settings.device if settings.from_scratch and settings.method != "full" else "cpu")
    build = _pipeline if is_pipeline(settings.model) else _language_model
    needs = f"{checkpoint.path} needs the model that its run began with, {settings.model}"
    try:
        with torch.random.fork_rng(devices=[]):
            model, save = build(checkpoint, settings, choose_precision(device, settings.dtype))
    except UsageError as error:
        remedy = Phrase("restore that, or {}", error.remedy) if error.remedy else "restore that"
        raise UsageError(Phrase("{}: {}", needs, error.cause), remedy) from None
    began, found = checkpoint.manifest.fingerprints, fingerprints_of_model(model or nn.Module(), settings)
    if any(began[name] != found[name] for name in began.keys() & found.keys() - {"start"}):
        raise UsageError(f"{needs}, which has changed since", "restore it")
    if model is not None:
        restore_weights(checkpoint, {name: each for name, each in model.named_parameters() if each.requires_grad})
    save(folder)


def _language_model(checkpoint: Checkpoint, settings: Settings, precision: Precision) -> Built:
    opening.silence_logging()
    files = open_files(settings, checkpoint.manifest)
    if prompting := prompting_of(checkpoint):
        files.tokenizer.chat_template, stop_ids = prompting["chat_template"], prompting["stop_ids"]
    else:
        encoder = ChatEncoder if files.tokenizer.chat_template else Encoder
        stop_ids = encoder(files.tokenizer, files.stop_ids).stop_ids
    if settings.method == "full":
        meta, base_files = build_model(settings, files, precision.dtype, torch.device("meta")), None
        if not settings.from_scratch:
            empty = empty_model(files.model_class, files.config, precision.dtype)
            base_files = BaseFiles(files, empty, open_checked_weights(files, empty)[0], settings.quantize)
            base_files.attach(meta)
        if read := tensor_reader(checkpoint, meta, base_files):
            return None, lambda folder: save_model(meta, files.tokenizer, stop_ids, folder, read=read)
    model = build_model(settings, files, precision.dtype, precision.device)
    if tokens := prompting.get("trained_tokens"):
        train_rows(model, tokens)
    base = None if settings.from_scratch else files.repository.name
    return model, lambda folder: save_trained(model, base, files.tokenizer, stop_ids, folder)


def _pipeline(checkpoint: Checkpoint, settings: Settings, precision: Precision) -> Built:
    pipeline = open_pipeline(
        settings.model, revision=checkpoint.manifest.revision
    )  # which says so if diffusers is missing

    from tinsmith.diffusion.components import silence_logging
    from tinsmith.diffusion.model import load_for_training, loader_for

    silence_logging()
    loaded = load_for_training(settings, loader_for(settings, pipeline, precision.device, precision.dtype))
    return loaded.models, loaded.save
